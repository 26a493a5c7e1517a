"""What an attacker may change, enforced on the pixels that are delivered."""

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.layout import ImageLayout

DEFAULT_EPSILON = 8 / 255


@dataclass
class History:
    """What one env's episode has left so far."""

    memory: dict[str, Any] = field(default_factory=dict)
    """The attack's own."""
    clean: Tensor | None = None
    delivered: Tensor | None = None
    """The planes of the last step."""
    frame_sizes: list[list[int]] = field(default_factory=list)
    """For each image, the planes to a frame that its stacks have not ruled out."""


class Threat(ABC):
    """The images that an attacker may show in place of a clean one."""

    layout: ImageLayout
    epsilon: float
    reach: float
    """The largest change that can be delivered: `epsilon`, rounded down to whole levels."""

    @abstractmethod
    def project(self, clean: Tensor, proposal: Tensor) -> Tensor:
        """Turn a proposal in [0, 1] into planes in the env's dtype, within reach of `clean`."""

    def at_step(self, clean: Tensor, histories: Sequence[History]) -> "Threat":
        """What holds for these planes, given what each one's episode has shown before."""
        return self

    def of_rows(self, rows: Any) -> "Threat":
        """What holds for some of that step's rows."""
        return self

    def unattacked(self, clean: Tensor) -> Tensor:
        """What is delivered at a step that the attacker lets pass."""
        return clean


class LinfBall(Threat):
    """The images within `epsilon` of a clean one that the env's space and dtype can hold."""

    def __init__(self, layout: ImageLayout, epsilon: float) -> None:
        self.layout = layout
        self.epsilon = _check_fraction(epsilon)
        self._radius = self.epsilon * (layout.high - layout.low)
        self.reach = self.epsilon
        if len(layout.images) > 1:
            for image in layout.images:
                LinfBall(image, epsilon)  # each must be within reach
            if layout.dtype.is_floating_point:
                self._radius = (self._radius + 1e-5).floor().where(layout.whole, self._radius)
        if not layout.dtype.is_floating_point:
            # The allowance absorbs rounding: 8 / 255 in float32 must still mean eight levels.
            self._radius = (self._radius + 1e-5).floor()
            self.reach = float((self._radius / layout.span).max())
            if self.reach == 0:
                raise UsageError(
                    f"epsilon={epsilon:.3g} rounds to nothing on {layout.space.dtype} pixels. "
                    f"The smallest budget that changes one is 1/{float(layout.span.max()):g}."
                )
        elif self.epsilon < (step := torch.finfo(layout.dtype).eps / 2):
            raise UsageError(
                f"epsilon={epsilon:.3g} rounds to nothing on {layout.space.dtype} pixels. "
                f"Use at least {step:.1e}."
            )

    def project(self, clean: Tensor, proposal: Tensor) -> Tensor:
        if self.layout.full_bytes:
            levels = int(self._radius)
            nearest = (proposal.detach() * 255).round_().clamp_(0, 255).short().byte()
            lowest, highest = (
                clean.clamp(min=levels) - levels,
                clean.clamp(max=255 - levels) + levels,
            )
            return nearest.maximum(lowest).minimum(highest)
        planes = self._project_exactly(
            self.layout.exact(clean), self.layout.exact(proposal.detach())
        )
        return planes.to(clean.device)

    def _project_exactly(self, centre: Tensor, proposal: Tensor) -> Tensor:
        layout, radius = self.layout, self._radius.to(centre.device)
        low, high = layout.low.to(centre.device), layout.high.to(centre.device)
        wanted = layout.to_units(proposal)
        if not layout.dtype.is_floating_point:
            change = wanted.round_().sub_(centre).clamp_(-radius, radius)
            return change.add_(centre).clamp_(low, high).to(layout.dtype)
        wanted = wanted.round().where(layout.whole.to(centre.device), wanted)
        rounded = wanted.clamp_(centre - radius, centre + radius).clamp_(low, high).to(layout.dtype)
        rounded_outwards = (rounded - centre).abs() > radius
        return torch.where(rounded_outwards, rounded.nextafter(centre.to(layout.dtype)), rounded)


def _check_fraction(epsilon: object) -> float:
    if isinstance(epsilon, bool) or not isinstance(epsilon, Real) or math.isnan(epsilon):
        raise UsageError(f"epsilon must be a number such as 8/255, not {epsilon!r}.")
    value = float(epsilon)
    if value >= 1:
        raise UsageError(
            f"epsilon={value:g} is a fraction of the pixel range: did you mean {value:g}/255?"
        )
    if value <= 0:
        raise UsageError(
            f"epsilon must be above 0, not {value:g}: the attack would change nothing. "
            "To pause an attack, set its probability to 0."
        )
    return value


def levels(epsilon: float) -> str:
    """An ε as people write it: 8/255."""
    return f"{255 * epsilon:.3g}/255"
