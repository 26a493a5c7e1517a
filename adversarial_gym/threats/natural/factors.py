"""The table of factors. Each has a unit, a neutral value and ladders from mild to unfair."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.natural import looks, optics
from adversarial_gym.threats.natural.distractors import distractors

NATURAL = "natural"
"""As a `threat=`."""
_RESERVED = (
    *("env", "layout", "key", "pixel_range", "scene", "pictures", "factors"),
    *("epsilon", "area", "share", "least_return"),
)


@dataclass(frozen=True)
class Factor:
    """One way in which the real world differs.

    Args:
        name: Its argument in `NaturalShiftWrapper`.
        unit: What its strength counts.
        neutral: The strength that changes nothing.
        bounds: The least and the most that a wrapper takes.
        ladders: For each direction, the strengths that an audit tries, mildest first.
        change: From a float `(C, H, W)` frame in [0, 1], a strength and a NumPy generator to the
            changed frame. The generator repeats itself all episode, unless `noise` is set.
        geometric: Whether `change` only moves pixels. Depth and masks then move with them.
    """

    name: str
    unit: str
    neutral: Any
    bounds: tuple[float, float]
    ladders: Sequence[Sequence[Any]]
    change: Callable[[Tensor, Any, Any], Tensor] | None = None
    noise: bool = False
    whole: bool = False
    """Whether its strength is a whole number."""
    restyle: Callable[[Any, Any], None] | None = None
    """For a change to the scene: alters what MuJoCo is about to draw."""
    batched: bool = False
    """Whether `change` takes `(B, C, H, W)` frames, and no generator."""
    geometric: bool = False
    animated: bool = False
    """Whether `change` takes the episode's step too."""

    def check(self, strength: Any) -> Any:
        """The strength as plain numbers, if it is allowed."""
        low, high = self.bounds
        with suppress(TypeError, ValueError):
            values = np.asarray(strength, float)
            fits = values.shape == np.shape(self.neutral) and not isinstance(strength, str)
            is_whole_enough = not (self.whole and (values % 1).any())
            if fits and is_whole_enough and ((low <= values) & (values <= high)).all():
                plain = [int(x) if x.is_integer() else x for x in values.ravel().tolist()]
                return tuple(plain) if values.ndim else plain[0]
        number = "a whole number" if self.whole else "a number"
        kind = "a pair of numbers" if np.ndim(self.neutral) else number
        raise UsageError(
            f"{self.name} must be {kind} from {low:g} to {high:g} ({self.unit}), not {strength!r}."
        )

    def size(self, strength: Any) -> float:
        """How far it lies from the neutral value."""
        return float(np.linalg.norm(np.subtract(strength, self.neutral)))

    def direction(self, strength: Any) -> tuple[float, ...]:
        """Strengths on one ladder share it."""
        return tuple(np.sign(np.subtract(strength, self.neutral)).ravel().tolist())


def add_factor(factor: Factor) -> None:
    """Make a factor of your own known to the wrappers and to the audit."""
    if not (isinstance(factor, Factor) and callable(factor.change)):
        raise UsageError(f"add_factor takes a Factor with a change=, not {factor!r}.")
    if not factor.name.isidentifier() or factor.name in (*_RESERVED, *_BUILT_IN):
        raise UsageError(f"A factor needs a new name that can be an argument, not {factor.name!r}.")
    if not factor.ladders or not all(np.ndim(ladder) and len(ladder) for ladder in factor.ladders):
        raise UsageError("ladders holds a list of strengths for each direction: [[0.1, 0.2]].")
    for ladder in factor.ladders:
        list(map(factor.check, ladder))
    FACTORS[factor.name] = factor


def find_factor(name: str, factors: Mapping[str, Factor]) -> Factor:
    """An unknown name lists the known ones."""
    if name not in factors:
        raise UsageError(f"There is no factor {name!r}. The factors: {', '.join(factors)}.")
    return factors[name]


def showing(pictures: Sequence[np.ndarray]) -> dict[str, Factor]:
    """A copy of the table, whose distractors and textures show these pictures."""
    table = dict(FACTORS)
    if pictures:
        distract = partial(distractors, pictures=pictures)
        table["distractors"] = replace(table["distractors"], change=distract)
        for name, picture in (("floor_texture", pictures[0]), ("sky_texture", pictures[-1])):
            restyle = partial(getattr(looks, name), picture=picture)
            table[name] = replace(table[name], restyle=restyle)
    return table


def _of_scene(restyle: Any, unit: str, neutral: Any, bounds: Any, ladders: Any) -> Factor:
    """A factor that is named after its function in `looks`."""
    return Factor(restyle.__name__, unit, neutral, bounds, ladders, restyle=restyle)


def _of_frames(
    change: Any, unit: str, neutral: Any, bounds: Any, ladders: Any, **traits: Any
) -> Factor:
    """A factor that is named after its `change`."""
    return Factor(change.__name__, unit, neutral, bounds, ladders, change, **traits)


def _both_ways(*strengths: float) -> list[list[float]]:
    return [[sign * each for each in strengths] for sign in (1, -1)]


_LIGHTS = [[0.9, 0.75, 0.6, 0.4, 0.2], [1.15, 1.35, 1.6, 2]]
_OFFSETS = _both_ways(0.02, 0.05, 0.1, 0.2, 0.3)
_DISTANCES = _both_ways(0.02, 0.05, 0.1, 0.2, 0.4)
_TINTS = [[0.1, 0.2, 0.35, 0.6, 1]]
_ROTATIONS = _both_ways(0.5, 1, 2, 4, 8, 15)
_ZOOMS = [[1.02, 1.05, 1.1, 1.2, 1.35], [0.98, 0.95, 0.9, 0.82, 0.75]]
# Odd steps too, since a convolution's stride can hide a shift of 4 or 8.
_SHIFTS = [[(x * n, y * n) for n in (1, 2, 3, 5, 7)] for x, y in ((1, 0), (-1, 0), (0, 1), (0, -1))]
_AREAS = [[0.01, 0.02, 0.05, 0.1, 0.2, 0.3]]
_BLURS = [[0.4, 0.6, 0.9, 1.3, 2, 3]]
_EXPOSURES = [[0.9, 0.8, 0.7, 0.55, 0.4, 0.25], [1.1, 1.25, 1.5, 2, 3]]
_NOISES = [[round(n / 255, 4) for n in (1, 2, 4, 8, 16, 32)]]
_STOPS = _both_ways(0.1, 0.2, 0.35, 0.6, 1)
_CONTRASTS = [[0.9, 0.8, 0.65, 0.5, 0.3], [1.1, 1.25, 1.5, 2]]

_of_batches = partial(_of_frames, batched=True)
_motion = partial(_of_batches, geometric=True)
# In the order in which light meets them.
_TABLE = (
    _of_scene(looks.light, "times the lamps' power", 1, (0, 8), _LIGHTS),
    _of_scene(looks.camera_offset, "metres to the right", 0, (-5, 5), _OFFSETS),
    _of_scene(looks.camera_distance, "metres further back", 0, (-5, 5), _DISTANCES),
    _of_scene(looks.camera_tilt, "degrees upwards", 0, (-90, 90), _both_ways(0.5, 1, 2, 4, 8)),
    _of_scene(looks.camera_roll, "degrees clockwise", 0, (-180, 180), _both_ways(1, 2, 4, 8, 15)),
    _of_scene(looks.camera_fov, "degrees wider", 0, (-120, 120), _both_ways(1, 2, 4, 8, 15)),
    _of_scene(looks.floor_colour, "of the way to red", 0, (0, 1), _TINTS),
    _of_scene(looks.sky_colour, "of the way to orange", 0, (0, 1), _TINTS),
    _of_scene(looks.body_colour, "of the way to green", 0, (0, 1), _TINTS),
    _of_scene(looks.floor_texture, "of the way to a picture", 0, (0, 1), _TINTS),
    _of_scene(looks.sky_texture, "of the way to a picture", 0, (0, 1), _TINTS),
    _of_frames(
        distractors, "moving objects", 0, (0, 64), [[1, 2, 3, 5, 8]], whole=True, animated=True
    ),
    _motion(optics.rotation, "degrees clockwise", 0, (-180, 180), _ROTATIONS),
    _motion(optics.zoom, "times the size", 1, (0.25, 4), _ZOOMS),
    _motion(optics.shift, "pixels right and down", (0, 0), (-1024, 1024), _SHIFTS),
    _of_frames(optics.occlusion, "of the frame's area", 0, (0, 1), _AREAS),
    _of_batches(optics.blur, "pixels of standard deviation", 0, (0, 32), _BLURS),
    _of_batches(optics.exposure, "times the brightness", 1, (0, 16), _EXPOSURES),
    _of_frames(
        optics.sensor_noise, "of the range, as a standard deviation", 0, (0, 1), _NOISES, noise=True
    ),
    _of_batches(optics.white_balance, "stops of red over blue", 0, (-4, 4), _STOPS),
    _of_batches(optics.contrast, "times the contrast", 1, (0, 16), _CONTRASTS),
    _of_frames(optics.jpeg, "as a quality", 100, (1, 100), [[90, 75, 50, 30, 15, 5]], whole=True),
    Factor("delay", "steps", 0, (0, 1000), [[1, 2, 3, 4, 6, 8]], whole=True),
    Factor("dropped_frames", "as a chance", 0, (0, 1), [[0.05, 0.1, 0.2, 0.35, 0.5, 0.7]]),
)
FACTORS = {each.name: each for each in _TABLE}
_BUILT_IN = tuple(FACTORS)
