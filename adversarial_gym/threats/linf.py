"""The papers' threat: every pixel of the whole stack may change by ε, anew at each step."""

import math
from collections.abc import Sequence
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.image_search import path_name
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.threat import Region, Threat

DEFAULT_EPSILON = 8 / 255
EPSILONS = (1 / 255, 2 / 255, 4 / 255, 8 / 255)
_ROUNDING = 1e-5  # 8 / 255 in float32 must still mean eight levels


class Linf(Threat):
    """The images within ε of a clean one that the env's space and dtype can hold."""

    summary = "each pixel of {images} may change by up to ε, anew at each step"
    phrase = "a change of up to {strength} to each pixel"
    column = ("Epsilon (/255)", 255)
    ceiling = 1
    usual = EPSILONS
    further = (16 / 255, 32 / 255)

    def check(self, strength: Any) -> float:
        epsilon = check_fraction(strength)
        if epsilon:
            _refuse_depth(self.layout)
            for image in self.layout.images:
                _refuse_nothing(image, epsilon)
        return epsilon

    def reach(self, strength: float) -> float:
        if self.layout.full_bytes:
            return _whole_levels(strength) / 255
        if self.layout.dtype.is_floating_point:
            return strength
        return float((_radius(self.layout, strength) / self.layout.span).max())

    def region(self, clean: Tensor, strengths: Sequence[float], rows: Sequence[History]) -> Region:
        ball = self._ball(clean, strengths)
        if (spared := self.layout.spared(clean)) is None:
            return ball
        return Region(clean.where(spared, ball.low), clean.where(spared, ball.high))

    def _ball(self, clean: Tensor, strengths: Sequence[float]) -> Region:
        layout = self.layout
        if layout.full_bytes:
            radii = clean.new_tensor(list(map(_whole_levels, strengths))).view(-1, 1, 1, 1)
            return Region(clean.maximum(radii) - radii, clean.minimum(255 - radii) + radii)
        centre = layout.exact(clean)
        radii = _radius(layout, torch.tensor(strengths, dtype=centre.dtype).view(-1, 1, 1, 1))
        radii, low, high = (each.to(centre.device) for each in (radii, layout.low, layout.high))

        def end(way: int) -> Tensor:
            rounded = (centre + way * radii).clamp(low, high).to(layout.dtype)
            if rounded.is_floating_point():
                outside = (rounded - centre).abs() > radii
                rounded = rounded.nextafter(centre.to(layout.dtype)).where(outside, rounded)
            return rounded.to(clean.device)

        return Region(end(-1), end(1))

    @staticmethod
    def describe(strength: float) -> str:
        return levels(strength)


def levels(epsilon: float) -> str:
    """An ε as people write it: 8/255."""
    return f"{255 * epsilon:.3g}/255"


def check_fraction(epsilon: object) -> float:
    """An ε from 0 to below 1, as a float."""
    if isinstance(epsilon, bool) or not isinstance(epsilon, Real) or math.isnan(epsilon):
        raise UsageError(f"epsilon must be a number such as 8/255, not {epsilon!r}.")
    if (value := float(epsilon)) >= 1:
        raise UsageError(
            f"epsilon={value:g} is a fraction of the pixel range: did you mean {value:g}/255?"
        )
    if value < 0:
        raise UsageError(f"epsilon must be 0 or above, not {value:g}.")
    return value


def require_change(strength: Any) -> Any:
    """For what would learn nothing, or show nothing, without one."""
    if not strength:
        raise UsageError("epsilon must be above 0 here: the attack would change nothing.")
    return strength


def _whole_levels(epsilon: float) -> int:
    return int(255 * epsilon + _ROUNDING)


def _radius(layout: ImageLayout, epsilon: float | Tensor) -> Tensor:
    radius = epsilon * (layout.high - layout.low)
    return (radius + _ROUNDING).floor().where(layout.whole, radius)


def _refuse_depth(layout: ImageLayout) -> None:
    """Depth and masks are attacked only by name, and within a range."""
    if layout.by_default and not layout.images[0].colour:
        names = [path_name(image.path) for image in layout.images]
        raise UsageError(
            "The observation holds no colour image, and attacks leave depth and masks alone "
            f"unless they are named. Pass key={names[0] if len(names) == 1 else names!r}."
        )
    if layout.unbounded:
        raise UsageError(
            f"{path_name(layout.unbounded[0])!r} is unbounded, and epsilon is a fraction of its "
            "range. Pass pixel_range=(nearest, farthest): what lies beyond is left as it is."
        )


def _refuse_nothing(image: ImageLayout, epsilon: float) -> None:
    problem = f"epsilon={epsilon:.3g} rounds to nothing on {image.space.dtype} pixels."
    if image.dtype.is_floating_point:
        if epsilon < (step := torch.finfo(image.dtype).eps / 2):
            raise UsageError(f"{problem} Use at least {step:.1e}.")
    elif not _radius(image, epsilon).any():
        smallest = f"1/{float(image.span.max()):g}"
        raise UsageError(f"{problem} The smallest budget that changes one is {smallest}.")
