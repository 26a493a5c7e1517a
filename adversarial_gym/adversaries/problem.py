"""An env and a victim as an attacker sees them: planes, a vector of extras, flat actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.core.actions import ActionCodec
from adversarial_gym.core.batches import stack, take
from adversarial_gym.core.counting import CountedVictim
from adversarial_gym.core.target import EncodedTarget, Target
from adversarial_gym.core.threat import Threat
from adversarial_gym.learning.replay import Batch
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import seeded_globals

_NO_IMAGE = np.zeros(1)
_FRAMES, _REPEATS = 16, 4
_TOLERANCE = 0.01  # another CPU or device rounds differently


class AttackProblem:
    def __init__(self, threat: Threat, counted: CountedVictim) -> None:
        self.threat, self.layout, self.counted = threat, threat.layout, counted
        self.codec = ActionCodec(counted.action_space)
        self._extras_space = _without_image(self.layout.observation_space, self.layout.path)
        try:
            self.extras_size = spaces.flatdim(self._extras_space)
        except (NotImplementedError, ValueError) as error:
            raise UsageError(
                f"Training stores observations as arrays, and {self.layout.observation_space} "
                "cannot be flattened. Drop such entries with gymnasium.wrappers.FilterObservation."
            ) from error

    def describe(self) -> dict[str, Any]:
        """What a checkpoint records, and a resumed run must match."""
        return {
            "epsilon": self.threat.epsilon,
            "observation_space": str(self.layout.observation_space),
            "action_space": str(self.codec.space),
            "layout": self.layout.axes,
            "key": self.layout.path,
        }

    def extras(self, observation: Any) -> np.ndarray:
        """Everything in the observation but the attacked image."""
        rest = self.layout.replace(observation, _NO_IMAGE)
        return np.asarray(spaces.flatten(self._extras_space, rest), np.float64)

    def observations(self, planes: Tensor, extras: Tensor) -> Any:
        """The batch in the env's own form, as the victim takes it."""
        pixels = self.layout.from_planes(planes).cpu().numpy().copy()
        if not self.layout.path:
            return pixels
        rest = [spaces.unflatten(self._extras_space, row) for row in extras.cpu().numpy()]
        return self.layout.replace(stack(rest), pixels)

    def sample_images(self, rows: Mapping[str, Tensor]) -> Tensor:
        """About 256 of a rollout's clean images, evenly spaced."""
        return self.layout.to_images(rows["clean"][:: max(1, len(rows["clean"]) // 256)])

    def deliver(self, clean: Tensor, changes: Tensor) -> Tensor:
        """Planes with `changes`, in units of ε, applied."""
        return self.threat.project(clean, self._propose(clean, changes))

    def probes(self, clean: Tensor, changes: Tensor, noise: Tensor, size: float) -> Tensor:
        """`(2, B, C, H, W)` planes, with noise added and subtracted. They pass the budget."""
        centre, step = self._propose(clean, changes), size * self.threat.reach
        return torch.stack(
            [self.layout.quantise(centre.add(noise, alpha=s)) for s in (step, -step)]
        )

    def ask(self, planes: Tensor, extras: Tensor, states: Sequence[Any] | None = None) -> Tensor:
        """The victim's encoded actions, as queries that leave its state as it was."""
        actions = self.counted.actions(self.observations(planes, extras), len(planes), states)
        return self.codec.encode(actions).to(planes.device)

    def decide(self, planes: Tensor, extras: Tensor) -> Tensor:
        """The victim's real decision on one observation."""
        action = self.counted.act(take(self.observations(planes[None], extras[None]), 0))
        return self.codec.encode(torch.as_tensor(action)[None])[0]

    def _propose(self, clean: Tensor, changes: Tensor) -> Tensor:
        return self.layout.to_images(clean).add_(changes.to(clean.device), alpha=self.threat.reach)


def _without_image(space: Any, path: tuple[str, ...]) -> spaces.Space:
    if not path:
        return spaces.Box(0, 1, _NO_IMAGE.shape, np.float64)
    return spaces.Dict({**space.spaces, path[0]: _without_image(space[path[0]], path[1:])})


def take_fingerprint(problem: AttackProblem, rows: Batch) -> Batch:
    """A few frames with the victim's answers, by which a resumed run knows it again."""
    if problem.counted.counter.remaining < _FRAMES or not problem.counted.victim.access(
        problem.codec.discrete
    ):
        return {}
    chosen = torch.linspace(0, len(rows["clean"]) - 1, _FRAMES).long()
    clean = rows["clean"][chosen]
    # Two good agents may well agree on clean frames, but hardly on noisy ones too.
    noise = torch.randn(clean.shape) * (torch.arange(_FRAMES) % 2)[:, None, None, None]
    frames = {"attacked": problem.deliver(clean, noise), "extras": rows["extras"][chosen]}
    return {**frames, "action": _answers(problem, frames)}


def matches_fingerprint(problem: AttackProblem, fingerprint: Batch) -> bool:
    """Whether the victim answers those frames as it did, allowing for a stochastic one."""
    if problem.counted.counter.remaining < _FRAMES * _REPEATS:
        return True  # nothing is left to learn from this victim either
    stored, first = fingerprint["action"], _answers(problem, fingerprint)
    if (first - stored).abs().max() <= _TOLERANCE:
        return True
    answers = torch.stack([first, *(_answers(problem, fingerprint) for _ in range(_REPEATS - 1))])
    spread = answers.std(0)
    if spread.max() <= _TOLERANCE:
        return False
    # It samples from a generator of its own, so most answers can only be plausible, not equal.
    plausible = ((stored - answers.mean(0)).abs() <= 5 * spread + _TOLERANCE).all(1)
    return bool(plausible.float().mean() >= 0.4)


def _answers(problem: AttackProblem, frames: Batch) -> torch.Tensor:
    with seeded_globals(0):
        problem.counted.victim.reset()
        return problem.ask(frames["attacked"], frames["extras"])


class _PayForMisses(gym.Wrapper):
    def __init__(self, env: gym.Env, target: EncodedTarget) -> None:
        super().__init__(env)
        self._target = target

    def step(self, action: Any) -> tuple[Any, float, bool, bool, dict[str, Any]]:
        observation, _, terminated, truncated, info = self.env.step(action)
        return observation, float(not self._target.hit_by(action)), terminated, truncated, info


def pay_for_misses(env: gym.Env, target: Target | None) -> gym.Env:
    """With a target, pay 1 for each action that misses it, so that a lower return achieves it."""
    return _PayForMisses(env, EncodedTarget(target, env.action_space)) if target else env
