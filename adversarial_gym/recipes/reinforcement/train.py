"""Training a victim from pixels: play, learn, and now and then evaluate."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, fields
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from adversarial_gym.evaluation.evaluate import evaluate
from adversarial_gym.learning.loop import Metrics, RunOptions, Trainer, average, settle
from adversarial_gym.learning.replay import Replay
from adversarial_gym.playing.factories import open_envs
from adversarial_gym.recipes.reinforcement.drq_sac import DrQSAC
from adversarial_gym.recipes.reinforcement.guided import GuidedRainbow
from adversarial_gym.recipes.reinforcement.learner import Learner, OffPolicyConfig, Transitions
from adversarial_gym.recipes.reinforcement.rainbow import Rainbow
from adversarial_gym.recipes.storage import KIND, as_network_victim, save_victim
from adversarial_gym.runtime.arguments import build_settings, require_choice
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import check_writable, file_digest
from adversarial_gym.spaces.descriptions import EnvSpaces

ALGORITHMS: dict[str, type[Learner]] = {"drq-sac": DrQSAC, "rainbow": Rainbow}
_LONGEST_EVALUATION = 27_000  # Atari's 30 minutes; it also ends an env that never does


def train_victim(
    algorithm: str,
    make_env: Callable[[], gym.Env],
    settings: Mapping[str, Any],
    out: Path,
    options: RunOptions,
    *,
    device: str = "cpu",
    layout: str | None = None,
    key: str | None = None,
    teacher: Path | None = None,
) -> dict[str, Any]:
    """Saves the best network to `out`, and returns how it was trained, with its learning curve."""
    require_choice(ALGORITHMS, algorithm=algorithm)
    kind, seed = ALGORITHMS[algorithm], options.seed
    if teacher is not None and kind is not Rainbow:
        raise UsageError(f"Only rainbow learns from a teacher, and {algorithm} does not.")
    names = {each.name for each in fields(kind.Config)}
    begun = {name: x for name, x in settle(options.run_dir, algorithm).items() if name in names}
    config = build_settings(kind.Config, {**begun, **settings})
    _check_lengths(config)
    check_writable(out, KIND)
    with open_envs(make_env, config.envs) as envs, seeded_globals(derive_seed(seed, "network")):
        spaces = EnvSpaces.of(envs[0], layout, key)
        if spaces.codec.discrete != kind.discrete:
            (other,) = set(ALGORITHMS) - {algorithm}
            raise UsageError(f"{algorithm} cannot act in {envs[0].action_space}. Use {other}.")
        identity = {**asdict(config), "seed": seed, "interface": spaces.description}
        identity["env"] = envs[0].spec and envs[0].spec.id
        parts = spaces, config, resolve_device(device)
        learner = GuidedRainbow(*parts, teacher) if teacher else kind(*parts)
        identity["teacher"] = teacher and file_digest(teacher)
        with options.open(algorithm, identity) as folder:
            trainer = _Trainer(learner, make_env, envs, folder, seed)
            trainer.train(algorithm, options.progress)
    method = f"{algorithm}, distilled from a teacher" if teacher else algorithm
    training = {"method": method, "settings": asdict(config), "seed": seed, "curve": trainer.curve}
    save_victim(trainer.best, spaces, out, training)
    return training


def _check_lengths(config: OffPolicyConfig) -> None:
    if config.round_steps < config.return_steps:
        raise UsageError("round_steps must be at least return_steps.")
    if config.env_steps < (least := config.random_steps + config.envs * config.round_steps):
        raise UsageError(f"env_steps must be at least {least}, or nothing would be learnt.")


class _Trainer(Trainer):
    replay: Replay
    counter = "steps"

    def __init__(
        self,
        learner: Learner,
        make_env: Callable[[], gym.Env],
        envs: list[gym.Env],
        folder: RunDirectory,
        seed: int,
    ) -> None:
        self.networks, self._config = learner, learner.config
        self._make_env, self._envs = make_env, envs
        self.stride = self._config.envs * self._config.round_steps
        super().__init__(folder, seed, self._config.env_steps // self.stride * self.stride)
        self.replay = Replay(self._config.replay_steps, folder, learner.prioritised)
        self.best, self.curve = learner.export(), list[dict[str, Any]]()

    @cached_property
    def _transitions(self) -> Transitions:
        seeds = [derive_seed(self.seed, "env", row, self.done) for row in range(len(self._envs))]
        return Transitions(self._envs, seeds, self.networks.spaces, self._config)

    def train_round(self) -> Metrics:
        config, learner, steps = self._config, self.networks, self.done + self.stride
        policy = self._act_at_random if self.done < config.random_steps else learner.explore
        rows = self._transitions.play(policy, config.round_steps)
        self.replay.extend(rows)
        if self.done == 0:
            learner.calibrate(rows["image"])
        is_learning = steps >= config.random_steps
        updates = math.ceil(self.stride * config.updates_per_step) if is_learning else 0
        results = [learner.update(self.replay, self.done / self.total) for _ in range(updates)]
        metrics = average({name: x.item() for name, x in each.items()} for each in results)
        if self._transitions.returns:
            metrics["return"] = fmean(self._transitions.returns.values())
        if steps * config.evaluations // self.total > len(self.curve):
            metrics["evaluation"] = self._evaluate(steps)
        return {"env_steps": steps, **metrics}

    def save(self, **more: Any) -> None:
        super().save(best=self.best.state_dict(), curve=self.curve)

    def restore(self, state: dict[str, Any]) -> None:
        super().restore(state)
        self.best.load_state_dict(state["best"])
        self.curve = state["curve"]

    def _act_at_random(self, planes: Tensor) -> Tensor:
        return 2 * torch.rand(len(planes), self.networks.spaces.codec.size) - 1

    def _evaluate(self, steps: int) -> float:
        """On seeds that give no training data."""
        network, episodes = self.networks.export(), self._config.evaluation_episodes
        victim = as_network_victim(network, self.networks.spaces, "the agent")
        returns = evaluate(
            self._make_env,
            victim,
            episodes=episodes,
            max_steps=_LONGEST_EVALUATION,
            seed=derive_seed(self.seed, "evaluation"),
            batch=1,
            workers=0,
        ).returns
        if all(fmean(returns) >= fmean(point["returns"]) for point in self.curve):
            self.best = network
        self.curve.append({"env_steps": steps, "returns": returns})
        return fmean(returns)
