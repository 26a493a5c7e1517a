"""The resumable loop that trains a victim from pixels: play, learn, and now and then evaluate."""

import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Any

import gymnasium as gym
import torch
from torch import Tensor

from adversarial_gym.agents.replay import Replay
from adversarial_gym.agents.victims.reinforcement.drq_sac import DrQSAC
from adversarial_gym.agents.victims.reinforcement.experience import Player, play
from adversarial_gym.agents.victims.reinforcement.guided import GuidedRainbow
from adversarial_gym.agents.victims.reinforcement.learner import Learner, OffPolicyConfig
from adversarial_gym.agents.victims.reinforcement.rainbow import Rainbow
from adversarial_gym.agents.victims.storage import KIND, as_network_victim, save_victim
from adversarial_gym.core.checkpoint import check_writable, file_digest
from adversarial_gym.core.devices import resolve_device
from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.interface import Interface
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.seeding import derive_seed, seeded_globals
from adversarial_gym.core.settings import build_settings

ALGORITHMS: dict[str, type[Learner]] = {"drq-sac": DrQSAC, "rainbow": Rainbow}
_LONGEST_EVALUATION = 27_000  # Atari's 30 minutes; it also ends an env that never does


def train_victim(
    algorithm: str,
    make_env: Callable[[], gym.Env],
    settings: Mapping[str, Any],
    out: Path,
    *,
    run_dir: Path | None = None,
    seed: int = 0,
    device: str = "cpu",
    layout: str | None = None,
    key: str | None = None,
    teacher: Path | None = None,
) -> dict[str, Any]:
    """Saves the best network to `out`, and returns how it was trained, with its learning curve."""
    if algorithm not in ALGORITHMS:
        raise UsageError(f"algorithm must be one of {list(ALGORITHMS)}, not {algorithm!r}.")
    kind = ALGORITHMS[algorithm]
    if teacher is not None and kind is not Rainbow:
        raise UsageError(f"Only rainbow learns from a teacher, and {algorithm} does not.")
    config = build_settings(kind.Config, settings)
    _check_lengths(config)
    check_writable(out, KIND)
    with ExitStack() as stack:
        judge, *envs = (
            stack.enter_context(closing(build_env(make_env))) for _ in range(config.envs + 1)
        )
        interface = Interface.of(judge, layout, key)
        if interface.codec.discrete != kind.discrete:
            (other,) = set(ALGORITHMS) - {algorithm}
            raise UsageError(f"{algorithm} cannot act in {judge.action_space}. Use {other}.")
        identity = {**asdict(config), "seed": seed, "interface": interface.description}
        identity["env"] = judge.spec and judge.spec.id
        stack.enter_context(seeded_globals(derive_seed(seed, "network")))
        parts = interface, config, resolve_device(device)
        learner = GuidedRainbow(*parts, teacher) if teacher else kind(*parts)
        identity["teacher"] = teacher and file_digest(teacher)
        run = stack.enter_context(RunDirectory(run_dir, f"{algorithm}-run", identity))
        loop = _Loop(learner, run, seed)
        loop.train(envs, judge, stack.enter_context(progress_bar(algorithm, config.env_steps)))
    method = f"{algorithm}, distilled from a teacher" if teacher else algorithm
    training = {"method": method, "settings": asdict(config), "seed": seed, "curve": loop.curve}
    save_victim(loop.best, interface, out, training)
    return training


def _check_lengths(config: OffPolicyConfig) -> None:
    if config.round_steps < config.return_steps:
        raise UsageError("round_steps must be at least return_steps.")
    if config.env_steps < (least := config.random_steps + config.envs * config.round_steps):
        raise UsageError(f"env_steps must be at least {least}, or nothing would be learnt.")


class _Loop:
    def __init__(self, learner: Learner, run: RunDirectory, seed: int) -> None:
        self._learner, self._run, self._seed = learner, run, seed
        self._config: OffPolicyConfig = learner.config
        self._replay = Replay(self._config.replay_steps, run, learner.prioritised)
        self._steps = 0
        self.best = learner.export()
        self.curve: list[dict[str, Any]] = []

    def train(
        self, envs: list[gym.Env], judge: gym.Env, report: Callable[[float, str], None]
    ) -> None:
        config, interface = self._config, self._learner.interface
        if self._run.has("state"):
            self._restore()
        players = [
            Player(env, interface, config, derive_seed(self._seed, "env", index, self._steps))
            for index, env in enumerate(envs)
        ]
        stride = config.envs * config.round_steps
        last = config.env_steps // stride * stride
        while self._steps < last:
            with seeded_globals(derive_seed(self._seed, "round", self._steps)):
                metrics = self._round(players, self._steps / last)
            self._steps += stride
            if self._steps * config.evaluations // last > len(self.curve):
                metrics["evaluation"] = self._evaluate(judge)
            self._save()
            self._run.log({"env_steps": self._steps, **metrics})
            report(self._steps, " ".join(f"{key} {value:.3g}" for key, value in metrics.items()))

    def _round(self, players: list[Player], progress: float) -> dict[str, float]:
        config, learner = self._config, self._learner
        policy = self._act_at_random if self._steps < config.random_steps else learner.explore
        rows = play(players, policy, config.round_steps)
        self._replay.extend(rows)
        if self._steps == 0:
            learner.calibrate(rows["image"])
        metrics, steps = {}, config.envs * config.round_steps
        if self._steps + steps >= config.random_steps:
            updates = math.ceil(steps * config.updates_per_step)
            losses = [learner.update(self._replay, progress) for _ in range(updates)]
            metrics = {key: fmean(loss[key] for loss in losses) for key in losses[0]}
        if returns := [total for player in players for total in player.returns[-1:]]:
            metrics["return"] = fmean(returns)
        return metrics

    def _act_at_random(self, planes: Tensor) -> Tensor:
        return 2 * torch.rand(len(planes), self._learner.interface.codec.size) - 1

    def _evaluate(self, env: gym.Env) -> float:
        """On seeds that give no training data."""
        network = self._learner.export()
        victim, returns = as_network_victim(network, self._learner.interface, "the agent"), []
        for episode in range(self._config.evaluation_episodes):
            observation, _ = env.reset(seed=derive_seed(self._seed, "evaluation", episode))
            returns.append(0.0)
            for _ in range(_LONGEST_EVALUATION):
                observation, reward, terminated, truncated, _ = env.step(victim(observation))
                returns[-1] += float(reward)
                if terminated or truncated:
                    break
        if all(fmean(returns) >= fmean(point["returns"]) for point in self.curve):
            self.best = network
        self.curve.append({"env_steps": self._steps, "returns": returns})
        return fmean(returns)

    def _save(self) -> None:
        state = {
            "networks": self._learner.state_dict(),
            "optimiser": self._learner.optimiser.state_dict(),
            "best": self.best.state_dict(),
            "replay": self._replay.chunks,
        }
        self._run.save("state", {**state, "steps": self._steps, "curve": self.curve})
        self._replay.prune_files()

    def _restore(self) -> None:
        state = self._run.load("state")
        self._learner.load_state_dict(state["networks"])
        self._learner.optimiser.load_state_dict(state["optimiser"])
        self.best.load_state_dict(state["best"])
        self._replay.restore(state["replay"])
        self._steps, self.curve = state["steps"], state["curve"]
