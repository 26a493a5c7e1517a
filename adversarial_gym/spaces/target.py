"""What a targeted attack wants the agent to do."""

from dataclasses import astuple, dataclass
from typing import Any

import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import action_codec


@dataclass(frozen=True, kw_only=True)
class Target:
    """A discrete `action`, or an interval for one `dimension` of a continuous action.

    Dimensions count from 0, and the interval is in the env's own units.

    Examples:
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
    """A target in the terms of `ActionCodec`, checked against an action space.

    Outputs may hold a chunk of actions, and the target is then meant for each of them.
    """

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

    @property
    def columns(self) -> slice:
        """Those of the outputs that it is about."""
        return slice(self.index, None, self._codec.size)

    def hits(self, outputs: Tensor) -> Tensor:
        """Which rows of the victim's outputs are on target."""
        return self.share(outputs) == 1

    def share(self, outputs: Tensor) -> Tensor:
        """The share of each row's actions that are."""
        actions = self._actions(outputs)
        if self.discrete:
            return (actions.argmax(2) == self.index).float().mean(1)
        aimed = actions[..., self.index]
        return ((aimed >= self._low) & (aimed <= self._high)).float().mean(1)

    def hit_by(self, action: Any) -> bool:
        """For one action as the env takes it."""
        return bool(self.hits(self._codec.encode(torch.as_tensor(action)[None])))

    def error(self, outputs: Tensor) -> Tensor:
        """The signed distance from the interval's middle, or the best rival's lead in score.

        In a chunk, it is the mean of what is still missing, so that no two errors cancel.
        """
        errors = self._errors(self._actions(outputs))
        if errors.shape[1] > 1:
            errors = F.leaky_relu(errors) if self.discrete else errors.abs()
        return errors.mean(1)

    def away(self, actions: Tensor) -> Tensor:
        """The direction that leads from the target. Discrete actions come as probabilities."""
        direction = torch.zeros_like(each := self._actions(actions))
        direction[..., self.index] = -1 if self.discrete else self._errors(each)
        return direction.flatten(1)

    def _actions(self, outputs: Tensor) -> Tensor:
        return outputs.unflatten(1, (-1, self._codec.size))

    def _errors(self, actions: Tensor) -> Tensor:
        if not self.discrete:
            return actions[..., self.index] - (self._low + self._high) / 2
        rivals = actions.index_fill(2, torch.tensor(self.index, device=actions.device), -torch.inf)
        return rivals.amax(2) - actions[..., self.index]
