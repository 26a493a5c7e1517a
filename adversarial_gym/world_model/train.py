"""`train_world_model`: play, fit the tokenizer, fit the Transformer. Each part resumes."""

import copy
import math
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from itertools import pairwise
from typing import Any

import gymnasium as gym
import torch

from adversarial_gym.learning.loop import Metrics, RunOptions, Trainer
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.envs import FirstRow
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.spaces.descriptions import EnvSpaces
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.policy import Policy
from adversarial_gym.world_model.config import WorldModelConfig
from adversarial_gym.world_model.experience import Experience, frame_channels, play
from adversarial_gym.world_model.learner import WorldModelLearner
from adversarial_gym.world_model.model import KIND, WorldModel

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
        make_env: Builds the env, whose observation must be one image.
        policy: Any victim. With `None`, all actions are random.
        run_dir: Where the play, the state and `metrics.jsonl` go. The same call resumes from it.
        config: The model's size, and how long it trains.
    """
    require_count(MIN_ENV_STEPS, env_steps=env_steps)
    options = RunOptions(seed, run_dir, progress)
    config, torch_device = config or WorldModelConfig(), resolve_device(device)
    # The engine needs an agent even where none plays, and any callable will do.
    player = copy.copy(as_victim(tuple if policy is None else policy))
    player.inspected = True  # it is never probed, so its memory is no concern
    with open_engine(make_env, player, layout=layout, batch=1, may_step=False) as engine:
        env = FirstRow(engine.envs)
        spaces = image_spaces(env, layout)
        counted = None if policy is None else Policy(engine.testbed.victim, env.action_space)
        record = {"env_steps": env_steps, "seed": seed, "policy": policy is not None}
        settings = {**record, "interface": spaces.description, **asdict(config)}
        with options.open(KIND, settings) as run:
            experience = _gather(env, spaces, counted, env_steps, run, options)
            with seeded_globals(derive_seed(seed, "networks")):
                model = WorldModel(spaces, experience.frames.shape[1], config)
                model.starts = experience.observations(torch.randperm(env_steps)[:_STARTS])
            _Trainer(model.to(torch_device), experience, run, seed).train("world model", progress)
    model.training_record = record
    model.cpu().requires_grad_(False).round_as_stored()
    return model


def image_spaces(env: Any, layout: str | None) -> EnvSpaces:
    """Those of an env or of `Envs`, which must hold one image and nothing else."""
    spaces = EnvSpaces.of(env, layout)
    if spaces.layout.observation_space != env.observation_space:
        raise UsageError(
            f"A world model imagines one image, and {env.observation_space} holds more. "
            "Drop the other entries with gymnasium.wrappers.FilterObservation."
        )
    return spaces


def _gather(
    env: gym.Env,
    spaces: EnvSpaces,
    counted: Policy | None,
    env_steps: int,
    run: RunDirectory,
    options: RunOptions,
) -> Experience:
    _check_size(env_steps * math.prod(spaces.layout.shape[1:]))
    parts: list[Experience] = []
    with progress_bar("play", env_steps, options.progress) as report:
        for index, first in enumerate(range(0, env_steps, _STEPS_BETWEEN_SAVES)):
            steps, name = min(_STEPS_BETWEEN_SAVES, env_steps - first), f"replay/{index}"
            if run.has(name):
                parts.append(Experience(**run.load(name)))
                continue
            with seeded_globals(own_seed := derive_seed(options.seed, "play", index)):
                rows = play(env, spaces, counted, steps, own_seed, explore=True)
            channels = parts[0].frames.shape[1] if parts else frame_channels(rows)
            parts.append(Experience.of(rows, spaces.layout, channels))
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


class _Trainer(Trainer):
    def __init__(
        self, model: WorldModel, experience: Experience, folder: RunDirectory, seed: int
    ) -> None:
        self.networks = learner = WorldModelLearner(model)
        self._rounds = [
            partial(fit, experience, last - first, (first / total, last / total))
            for fit, total in (
                (learner.fit_tokenizer, model.config.tokenizer_updates),
                (learner.fit_dynamics, model.config.transformer_updates),
            )
            for first, last in pairwise([*range(0, total, _UPDATES_BETWEEN_SAVES), total])
        ]
        super().__init__(folder, seed, len(self._rounds))

    def train_round(self) -> Metrics:
        return {"round": self.done, **self._rounds[self.done]()}
