"""Real experience: the victim acting under attack, gathered by a torchrl collector."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from tensordict.nn import TensorDictModule
from torch import Tensor
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.learning.replay import Batch
from adversarial_gym.playing.rollout import finite_reward

_PIECE = 8  # steps
Perturb = Callable[[Tensor, Tensor], Tensor]
"""A batch of clean planes, and its extras, to the planes that are delivered."""


def unchanged(clean: Tensor, extras: Tensor) -> Tensor:
    """The `Perturb` of an unattacked rollout."""
    return clean


@dataclass(frozen=True)
class Rollout:
    rows: Batch
    """Consecutive steps: clean, attacked, extras, action, reward, terminated and done."""
    victim_states: list[Any]
    """A recurrent victim's state before each decision."""

    @property
    def holds_an_end(self) -> bool:
        """Whether an episode ends before its last step."""
        return bool(self.rows["done"][:-1].any())

    @property
    def first_payment(self) -> int | None:
        """The step of the first reward that is more than a fixed cost of a step."""
        paid = (self.rows["reward"] != self.rows["reward"][0].clamp(max=0)).nonzero()
        return int(paid[0]) if len(paid) else None

    def mean_return(self) -> float:
        """Over the episodes that end in it; if none does, the reward so far."""
        ends = self.rows["done"].nonzero()
        last = int(ends[-1]) + 1 if len(ends) else None
        return self.rows["reward"][:last].sum().item() / max(len(ends), 1)

    @classmethod
    def join(cls, parts: Sequence["Rollout"], consecutive: bool = False) -> "Rollout":
        """One after another, with `done` set at the end, and at each seam between episodes."""
        rows = {key: torch.cat([part.rows[key] for part in parts]) for key in parts[0].rows}
        lengths = torch.tensor([len(part.victim_states) for part in parts])
        rows["done"][-1 if consecutive else lengths.cumsum(0) - 1] = True
        return cls(rows, [state for part in parts for state in part.victim_states])


class _AttackerEnv(gym.Env):
    """Gives torchrl one fixed kind of spaces, whatever the user's env has."""

    def __init__(self, env: gym.Env, problem: AttackProblem) -> None:
        self._env, self._problem, self.next_seed = env, problem, 0
        image, shape = problem.layout.space, problem.layout.shape
        planes = gym.spaces.Box(image.low.min(), image.high.max(), shape, image.dtype.type)
        extras = gym.spaces.Box(-np.inf, np.inf, (problem.extras_size,), np.float64)
        self.observation_space = gym.spaces.Dict(clean=planes, extras=extras)
        self.action_space = gym.spaces.Box(-np.inf, np.inf, (problem.codec.size,), np.float32)

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        observation, _ = self._env.reset(seed=self.next_seed)
        self.next_seed += 1
        self._problem.start_episode()
        return self._split(observation), {}

    def step(self, action: np.ndarray) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        decoded = self._problem.codec.decode(torch.as_tensor(action))
        observation, reward, terminated, truncated, _ = self._env.step(decoded)
        ended = bool(terminated), bool(truncated)
        return self._split(observation), finite_reward(reward), *ended, {}

    def _split(self, observation: Any) -> dict[str, np.ndarray]:
        clean = self._problem.layout.read(observation)[0].cpu().numpy()
        return {"clean": clean, "extras": self._problem.extras(observation)}


class Player:
    """The victim acting under an attack, as the env and the policy that a collector takes."""

    def __init__(self, env: gym.Env, problem: AttackProblem, perturb: Perturb, seed: int) -> None:
        self._env, self._problem = _AttackerEnv(env, problem), problem
        self._states: list[Any] = []
        self.restart(perturb, seed)

    def restart(self, perturb: Perturb, seed: int) -> None:
        """The seed holds from the next reset."""
        self._perturb, self._env.next_seed = perturb, seed

    def collector_arguments(self) -> dict[str, Any]:
        """For torchrl's `Collector`."""
        # Without declared keys, torchrl calls a policy once to see what it returns: a query.
        policy = TensorDictModule(self._act, ["clean", "extras"], ["attacked", "action"])
        options = {"use_buffers": False, "auto_register_policy_transforms": False}
        return {"create_env_fn": GymWrapper(self._env), "policy": policy, **options}

    def rollout(self, data: Any) -> Rollout:
        """A collector's batch, with the victim's states since the last one."""
        rows = {key: data[key] for key in ("clean", "attacked", "extras", "action")}
        rows |= {key: data["next", key][:, 0] for key in ("reward", "terminated", "done")}
        states, self._states = self._states, []
        return Rollout(rows, states)

    def _act(self, clean: Tensor, extras: Tensor) -> tuple[Tensor, Tensor]:
        attacked = self._problem.show(clean, self._perturb(clean[None], extras[None])[0])
        self._states.append(self._problem.history.state)
        return attacked, self._problem.decide(attacked, extras)


def collect(
    env: gym.Env,
    problem: AttackProblem,
    perturb: Perturb,
    steps: int,
    seed: int,
    longest: int | None = None,
) -> Iterator[Rollout]:
    """At most `steps` env steps from a reset, in equal rollouts of up to `longest`."""
    if steps == 0:
        return
    parts, player = -(-steps // (longest or steps)), Player(env, problem, perturb, seed)
    collector = Collector(
        **player.collector_arguments(),
        frames_per_batch=steps // parts,
        total_frames=steps // parts * parts,
    )
    try:
        yield from map(player.rollout, collector)
    finally:
        collector.shutdown()


def collect_to_an_end(
    env: gym.Env,
    problem: AttackProblem,
    perturb: Perturb,
    steps: range,
    seed: int,
    longest: int,
) -> Iterator[Rollout]:
    """As `collect`, but for the first of `steps`, and on to an episode's end or their last."""
    player, pieces, taken = Player(env, problem, perturb, seed), list[Rollout](), 0
    size = math.gcd(_PIECE, steps.stop)
    collector = Collector(**player.collector_arguments(), frames_per_batch=size)
    try:
        for data in islice(collector, steps.stop // size):
            pieces.append(player.rollout(data.clone()))
            taken += size
            ends = taken >= steps.start and bool(pieces[-1].rows["done"].any())
            if ends or taken == steps.stop or len(pieces) * size >= longest:
                yield Rollout.join(pieces, consecutive=True)
                pieces = []
            if ends:
                return
    finally:
        collector.shutdown()
