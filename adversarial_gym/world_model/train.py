"""`train_world_model`: play, fit the tokenizer, fit the Transformer. Each part resumes."""

import math
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from typing import Any

import gymnasium as gym
import torch

from adversarial_gym.core.checkpoint import PathLike
from adversarial_gym.core.devices import resolve_device
from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.interface import Interface
from adversarial_gym.core.probe import Probe
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.core.queries import Counter
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.seeding import derive_seed, seeded_globals
from adversarial_gym.core.victim import as_victim
from adversarial_gym.world_model.config import WorldModelConfig
from adversarial_gym.world_model.experience import Experience, frame_channels
from adversarial_gym.world_model.learner import WorldModelLearner
from adversarial_gym.world_model.model import KIND, WorldModel
from adversarial_gym.world_model.play import play

MIN_ENV_STEPS, MAX_FRAME_GIGABYTES = 100, 32
_STEPS_BETWEEN_SAVES, _UPDATES_BETWEEN_SAVES = 2_000, 1_000
_STARTS = 48


def train_world_model(
    make_env: Callable[[], gym.Env],
    policy: Any = None,
    *,
    env_steps: int = 20_000,
    seed: int = 0,
    run_dir: PathLike | None = None,
    config: WorldModelConfig | None = None,
    layout: str | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> WorldModel:
    """Learn the env from `env_steps` of play by `policy`, with spells of random actions.

    Args:
        policy: Any victim. With `None`, all actions are random.
        run_dir: Where the play, the state and `metrics.jsonl` go. The same call resumes from it.
    """
    if not isinstance(env_steps, int) or env_steps < MIN_ENV_STEPS:
        raise UsageError(
            f"env_steps must be a whole number of at least {MIN_ENV_STEPS}, not {env_steps!r}."
        )
    config, torch_device = config or WorldModelConfig(), resolve_device(device)
    with closing(build_env(make_env)) as env:
        interface = image_interface(env, layout)
        record = {"env_steps": env_steps, "seed": seed, "policy": policy is not None}
        settings = {**record, "interface": interface.description, **asdict(config)}
        with RunDirectory(run_dir, f"{KIND}-run", settings) as run:
            experience = _gather(env, interface, policy, env_steps, seed, run, progress)
            with seeded_globals(derive_seed(seed, "networks")):
                model = WorldModel(interface, experience.frames.shape[1], config)
                model.starts = experience.observations(torch.randperm(env_steps)[:_STARTS])
            _fit(WorldModelLearner(model.to(torch_device)), experience, seed, run, progress)
    model.training_record = record
    model.cpu().requires_grad_(False).round_as_stored()
    return model


def image_interface(env: gym.Env, layout: str | None) -> Interface:
    interface = Interface.of(env, layout)
    if interface.layout.observation_space != env.observation_space:
        raise UsageError(
            f"A world model imagines one image, and {env.observation_space} holds more. "
            "Drop the other entries with gymnasium.wrappers.FilterObservation."
        )
    return interface


def _gather(
    env: gym.Env,
    interface: Interface,
    policy: Any,
    env_steps: int,
    seed: int,
    run: RunDirectory,
    progress: bool,
) -> Experience:
    probe = None if policy is None else Probe(as_victim(policy), env.action_space, Counter("calls"))
    _check_size(env_steps * math.prod(interface.layout.shape[1:]))
    parts: list[Experience] = []
    with progress_bar("play", env_steps, progress) as report:
        for index, first in enumerate(range(0, env_steps, _STEPS_BETWEEN_SAVES)):
            steps, name = min(_STEPS_BETWEEN_SAVES, env_steps - first), f"replay/{index}"
            if run.has(name):
                parts.append(Experience(**run.load(name)))
                continue
            with seeded_globals(own_seed := derive_seed(seed, "play", index)):
                rows = play(env, interface, probe, steps, own_seed, explore=True)
            channels = parts[0].frames.shape[1] if parts else frame_channels(rows)
            parts.append(Experience.of(rows, interface.layout, channels))
            _check_size(env_steps * parts[0].frames[0].numel())
            run.save(name, vars(parts[-1]))
            report(first + steps, "")
    return Experience.join(parts)


def _check_size(frame_bytes: int) -> None:
    if frame_bytes > MAX_FRAME_GIGABYTES * 1e9:
        raise UsageError(
            f"The frames would take over {MAX_FRAME_GIGABYTES} GB. Lower env_steps, or shrink "
            "them with gymnasium.wrappers.ResizeObservation."
        )


def _fit(
    learner: WorldModelLearner, experience: Experience, seed: int, run: RunDirectory, progress: bool
) -> None:
    config, finished = learner.model.config, 0
    if run.has("state"):
        state = run.load("state")
        learner.load_state_dict(state)
        finished = state["rounds"]
    rounds = [
        (fit, first, min(first + _UPDATES_BETWEEN_SAVES, total), total)
        for fit, total in (
            (learner.fit_tokenizer, config.tokenizer_updates),
            (learner.fit_dynamics, config.transformer_updates),
        )
        for first in range(0, total, _UPDATES_BETWEEN_SAVES)
    ]
    with progress_bar("world model", len(rounds), progress) as report:
        for index, (fit, first, last, total) in list(enumerate(rounds))[finished:]:
            with seeded_globals(derive_seed(seed, "round", index)):
                metrics = fit(experience, last - first, (first / total, last / total))
            run.save("state", {**learner.state_dict(), "rounds": index + 1})
            run.log({"round": index, **metrics})
            report(index + 1, " ".join(f"{name} {value:.3g}" for name, value in metrics.items()))
