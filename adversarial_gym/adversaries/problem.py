"""An env and a victim as an attacker sees them: planes, a vector of extras, flat actions."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack, take, to_numpy
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.image_search import leaves
from adversarial_gym.spaces.layout import replace_entry
from adversarial_gym.spaces.target import EncodedTarget, Target
from adversarial_gym.threats.camera import Camera
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.registry import THREATS
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.policy import Policy

_LETTERS = 128


class AttackProblem:
    def __init__(self, threat: Threat, epsilon: float, policy: Policy) -> None:
        self.threat, self.layout, self.policy = threat, threat.layout, policy
        self.epsilon, self.reach = epsilon, threat.reach(epsilon)
        self.codec, self.history, self._ball = policy.codec, History(), Linf(threat.layout)
        attacked = [image.path for image in self.layout.images]
        self._others = {
            path: space
            for path, space in leaves(self.layout.observation_space).items()
            if path not in attacked
        }
        try:
            self._sizes = [spaces.flatdim(space) for space in self._others.values()]
        except (NotImplementedError, ValueError) as error:
            raise UsageError(
                f"Training stores observations as arrays, and {self.layout.observation_space} "
                "cannot be flattened. Drop such entries with gymnasium.wrappers.FilterObservation."
            ) from error
        self.extras_size = sum(self._sizes) + len(attacked)
        self._example: Any = None
        self.sources: Tensor | None = None
        """Under a camera, the plane of the newest frame that each plane once was."""

    def describe(self) -> dict[str, Any]:
        """What a checkpoint records, and a resumed run must match."""
        return {
            "epsilon": self.epsilon,
            "observation_space": str(self.layout.observation_space),
            "action_space": str(self.codec.space),
            "layout": self.layout.axes,
            "key": self.layout.path or [image.path for image in self.layout.images if image.path],
            "pixel_range": [float(self.layout.low.min()), float(self.layout.high.max())],
            "threat": next(name for name, kind in THREATS.items() if type(self.threat) is kind),
        }

    def extras(self, observation: Any) -> np.ndarray:
        """Everything in the observation but the attacked images, which each leave a zero."""
        self._example = observation
        return np.concatenate(
            [
                _flatten(space, reduce(getitem, path, observation)) if path in self._others else [0]
                for path, space in leaves(self.layout.observation_space).items()
            ]
        ).astype(np.float64)

    def observations(self, planes: Tensor, extras: Tensor) -> Any:
        """The batch in the env's own form, as the victim takes it. `extras` has seen that form."""
        batch, start = take(stack([self._example]), np.zeros(len(planes), int)), 0
        for path, space in leaves(self.layout.observation_space).items():
            size = spaces.flatdim(space) if path in self._others else 1
            columns = extras[:, start : (start := start + size)].cpu().numpy()
            if path in self._others:
                batch = replace_entry(batch, path, stack([_unflatten(space, x) for x in columns]))
        return self.layout.write(batch, planes)

    def start_episode(self) -> None:
        """Clear what the victim and a camera remember."""
        self.history = History(state=self.policy.initial_state())

    def show(self, clean: Tensor, attacked: Tensor) -> Tensor:
        """One step's attacked planes, as far as the episode so far leaves them free to change."""
        history, layout = self.history, self.layout
        if type(self.threat) is not Linf:
            region = self.threat.region(clean[None], [self.epsilon], [history])
            attacked = region.project(layout, layout.to_images(attacked[None]))[0]
        if isinstance(self.threat, Camera) and history.delivered is not None:
            self.sources = self.threat.newest_planes(history)
        history.delivered = attacked
        return attacked

    def sample_images(self, rows: Mapping[str, Tensor]) -> Tensor:
        """About 256 of a rollout's clean images, evenly spaced."""
        return self.layout.to_images(rows["clean"][:: max(1, len(rows["clean"]) // 256)])

    def deliver(self, clean: Tensor, changes: Tensor) -> Tensor:
        """Planes with `changes`, in units of ε, applied."""
        region = self._ball.region(clean, [self.epsilon], ())
        return region.project(self.layout, self._propose(clean, changes))

    def probes(self, clean: Tensor, changes: Tensor, noise: Tensor, size: float) -> Tensor:
        """`(2, B, C, H, W)` planes, with noise added and subtracted. They pass the budget."""
        centre, step = self._propose(clean, changes), size * self.reach
        return torch.stack(
            [self.layout.quantise(centre.add(noise, alpha=s)) for s in (step, -step)]
        )

    def ask(self, planes: Tensor, extras: Tensor, states: Sequence[Any] | None = None) -> Tensor:
        """The victim's encoded actions, as queries that leave its state as it was."""
        rows = [History(state=each) for each in states or [self.history.state] * len(planes)]
        actions = self.policy.actions(self.observations(planes, extras), rows)
        return self.codec.encode(actions).to(planes.device)

    def decide(self, planes: Tensor, extras: Tensor) -> Tensor:
        """The victim's real decision on one observation."""
        actions = self.policy.act(self.observations(planes[None], extras[None]), [self.history])
        self.history.step += 1
        return self.codec.encode(actions)[0]

    def _propose(self, clean: Tensor, changes: Tensor) -> Tensor:
        return self.layout.to_images(clean).add_(changes.to(clean.device), alpha=self.reach)


def _flatten(space: Any, entry: Any) -> np.ndarray:
    if isinstance(space, spaces.Text):  # Gymnasium's own refuses a space, unless it is declared
        codes = np.array([ord(letter) for letter in entry[: space.max_length]]) / _LETTERS
        return np.pad(codes, (0, space.max_length - len(codes)))
    return np.asarray(spaces.flatten(space, to_numpy(entry)))


def _unflatten(space: Any, row: np.ndarray) -> Any:
    if isinstance(space, spaces.Text):
        return "".join(chr(round(code * _LETTERS)) for code in row if code)
    return spaces.unflatten(space, row)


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
