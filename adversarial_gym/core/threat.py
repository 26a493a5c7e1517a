"""What an attacker may change, enforced on the pixels that are delivered."""

import math
from abc import ABC, abstractmethod
from numbers import Real

import torch
from torch import Tensor

from adversarial_gym.core.layout import ImageLayout
from adversarial_gym.runtime.errors import UsageError

DEFAULT_EPSILON = 8 / 255


class Threat(ABC):
    """The images that an attacker may show in place of a clean one."""

    layout: ImageLayout
    epsilon: float
    reach: float
    """The largest change that can be delivered: `epsilon`, rounded down to whole levels."""

    @abstractmethod
    def project(self, clean: Tensor, proposal: Tensor) -> Tensor:
        """Turn a proposal in [0, 1] into planes in the env's dtype, within reach of `clean`."""


class LinfBall(Threat):
    """The images within `epsilon` of a clean one that the env's space and dtype can hold."""

    def __init__(self, layout: ImageLayout, epsilon: float) -> None:
        self.layout = layout
        self.epsilon = _check_fraction(epsilon)
        self._radius = self.epsilon * (layout.high - layout.low)
        self.reach = self.epsilon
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
        layout, radius = self.layout, self._radius.to(clean.device)
        low, high = layout.low.to(clean.device), layout.high.to(clean.device)
        centre = clean.to(low.dtype)
        wanted = layout.to_units(proposal.detach().to(low.dtype))
        if not layout.dtype.is_floating_point:
            change = wanted.round_().sub_(centre).clamp_(-radius, radius)
            return change.add_(centre).clamp_(low, high).to(layout.dtype)
        rounded = wanted.clamp_(centre - radius, centre + radius).clamp_(low, high).to(layout.dtype)
        rounded_outwards = (rounded - centre).abs() > radius
        return torch.where(rounded_outwards, rounded.nextafter(clean), rounded)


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
