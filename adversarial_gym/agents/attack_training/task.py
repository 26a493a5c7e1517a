"""An env and a victim as an attacker sees them: planes, a vector of extras, flat actions."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.core.actions import ActionCodec
from adversarial_gym.core.batches import stack, take
from adversarial_gym.core.epsilon import EpsilonBox
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.probe import Probe

_NO_IMAGE = np.zeros(1)


class Task:
    def __init__(self, box: EpsilonBox, probe: Probe) -> None:
        self.box, self.layout, self.probe = box, box.layout, probe
        self.codec = ActionCodec(probe.action_space)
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
            "epsilon": self.box.epsilon,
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
        return self.layout.to_images(rows["clean"][:: max(1, len(rows["clean"]) // 256)])

    def deliver(self, clean: Tensor, changes: Tensor) -> Tensor:
        """Planes with `changes`, in units of ε, applied."""
        return self.box.project(clean, self._propose(clean, changes))

    def probes(self, clean: Tensor, changes: Tensor, noise: Tensor, size: float) -> Tensor:
        """`(2, B, C, H, W)` planes, with noise added and subtracted. They pass the budget."""
        centre, step = self._propose(clean, changes), size * self.box.reach
        return torch.stack(
            [self.layout.quantise(centre.add(noise, alpha=s)) for s in (step, -step)]
        )

    def ask(self, planes: Tensor, extras: Tensor, states: Sequence[Any] | None = None) -> Tensor:
        actions = self.probe.actions(self.observations(planes, extras), len(planes), states)
        return self.codec.encode(actions).to(planes.device)

    def decide(self, planes: Tensor, extras: Tensor) -> Tensor:
        """The victim's real decision on one observation."""
        action = self.probe.act(take(self.observations(planes[None], extras[None]), 0))
        return self.codec.encode(torch.as_tensor(action)[None])[0]

    def _propose(self, clean: Tensor, changes: Tensor) -> Tensor:
        return self.layout.to_images(clean).add_(changes.to(clean.device), alpha=self.box.reach)


def _without_image(space: Any, path: tuple[str, ...]) -> spaces.Space:
    if not path:
        return spaces.Box(0, 1, _NO_IMAGE.shape, np.float64)
    return spaces.Dict({**space.spaces, path[0]: _without_image(space[path[0]], path[1:])})
