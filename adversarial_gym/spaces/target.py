"""What a targeted attack wants the agent to do."""

from dataclasses import astuple, dataclass
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import action_codec


@dataclass(frozen=True, kw_only=True)
class Target:
    """A discrete `action`, or an interval for one `dimension` of a continuous action.

    Dimensions count from 0, and the interval is in the env's own units.

    >>> Target(dimension=3, low=0.3, high=0.5), Target(action=2)  # doctest: +ELLIPSIS
    (Target(action=None, dimension=3, low=0.3, high=0.5), Target(action=2, ...))
    """

    action: int | None = None
    dimension: int | None = None
    low: float | None = None
    high: float | None = None

    def __post_init__(self) -> None:
        given = [part is not None for part in (self.dimension, self.low, self.high)]
        if given != [self.action is None] * 3:
            raise UsageError("A Target takes either action=, or dimension=, low= and high=.")
        if self.low is not None and self.high is not None and not self.low < self.high:
            raise UsageError(f"A Target's low must be below its high, unlike {self}.")


class EncodedTarget:
    """A target in the terms of `ActionCodec`, checked against an action space."""

    def __init__(self, target: Target, space: spaces.Space) -> None:
        if not isinstance(target, Target):
            raise UsageError(f"target must be an adversarial_gym.Target, not {target!r}.")
        if not isinstance(space, spaces.Discrete | spaces.Box):
            raise UsageError(f"A target needs Discrete or Box actions, not {space}.")
        self._codec = codec = action_codec(space)
        self.discrete = codec.discrete
        if codec.discrete:
            if target.action is None or not space.contains(target.action):
                raise UsageError(f"The target must name an action of {space}, unlike {target}.")
            self.index = target.action - int(codec.space.start)
            return
        if target.dimension not in range(codec.size):
            raise UsageError(
                f"The target must name a dimension from 0 to {codec.size - 1} of {space}, "
                f"unlike {target}."
            )
        dimension, low, high = astuple(target)[1:]
        self.index = int(dimension)
        least, most = codec.space.low.flat[self.index], codec.space.high.flat[self.index]
        low, high = max(low, least), min(high, most)
        if low > high:
            raise UsageError(f"{target} lies outside that dimension's range, {least} to {most}.")
        ends = torch.tensor([[float(low)], [float(high)]]).expand(2, codec.size)
        self._low, self._high = codec.encode(ends)[:, self.index].tolist()

    def hits(self, outputs: Tensor) -> Tensor:
        """Which rows of the victim's outputs are on target."""
        if self.discrete:
            return outputs.argmax(1) == self.index
        return (outputs[:, self.index] >= self._low) & (outputs[:, self.index] <= self._high)

    def hit_by(self, action: Any) -> bool:
        """For one action as the env takes it."""
        return bool(self.hits(self._codec.encode(torch.as_tensor(action)[None])))

    def error(self, outputs: Tensor) -> Tensor:
        """The signed distance from the interval's middle, or the best rival's lead in score."""
        if not self.discrete:
            return outputs[:, self.index] - (self._low + self._high) / 2
        rivals = outputs.index_fill(1, torch.tensor(self.index, device=outputs.device), -torch.inf)
        return rivals.amax(1) - outputs[:, self.index]

    def away(self, actions: Tensor) -> Tensor:
        """The direction that leads from the target. Discrete actions come as probabilities."""
        direction = torch.zeros_like(actions)
        direction[:, self.index] = -1 if self.discrete else self.error(actions)
        return direction
