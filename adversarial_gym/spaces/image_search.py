"""Which entries of an observation space are images, and what their axes mean."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from adversarial_gym.runtime.errors import UsageError

LAYOUTS = ("HW", "CHW", "HWC", "KHW", "HWK", "KHWC", "KCHW")
Path = tuple[str | int, ...]
ImageKey = str | int | Sequence[Any] | None
"""An entry's name, a tuple that leads to a nested one, or a list of either."""
PixelRange = Sequence[float] | None
_USUAL_CHANNELS = (1, 3, 4, 6, 9, 12)
SMALLEST_SIDE = 8  # below this, a 2-D observation is more likely a stack of state vectors
MOST_CODES = 15
"""Whole numbers that stay below this name things, and are no shades of a picture."""
_NEEDS_PIXELS = (
    "Attacks need images: observe the rendered frame, for instance with "
    "gymnasium.wrappers.AddRenderObservation."
)


def leaves(space: spaces.Space, path: Path = ()) -> Mapping[Path, Any]:
    """The spaces inside `Dict`s and `Tuple`s, by their paths."""
    if not isinstance(space, spaces.Dict | spaces.Tuple):
        return {path: space}
    children = space.items() if isinstance(space, spaces.Dict) else enumerate(space)
    return {
        where: leaf
        for name, child in children
        for where, leaf in leaves(child, (*path, name)).items()
    }


def image_paths(space: spaces.Space, key: ImageKey = None) -> list[Path]:
    """Those that `key` names, or else all, with depth and masks."""
    entries = leaves(space)
    if key is None:
        return [path for path, leaf in entries.items() if _looks_like_image(path, leaf)]
    by_name: dict[Any, Path] = {path_name(path): path for path in entries}
    by_name |= {path: path for path in entries} | {p[0]: p for p in entries if len(p) == 1}
    several = isinstance(key, list) and tuple(map(str, key)) not in by_name
    given: Any = key if several else [key]
    names = [tuple(each) if isinstance(each, list) else each for each in given]
    if not names or any(name not in by_name for name in names):
        raise UsageError(
            f"key={key!r} is not an entry of the observation space, which has "
            f"{', '.join(map(path_name, entries))}."
        )
    return [path for path in entries if path in map(by_name.get, names)]


def path_name(path: Path) -> str:
    """As reports and the command line write it."""
    return "/".join(map(str, path)) or "the image"


def sole_entry(space: spaces.Space) -> Path:
    """Where nothing looks like an image, a lone entry may yet be one."""
    if len(entries := leaves(space)) == 1:
        return next(iter(entries))
    for path, leaf in entries.items():
        if holds_symbols(leaf) or (len(leaf.shape or ()) > 2 and leaf.dtype.kind in "iu"):
            raise grid_error(path, leaf)
    raise UsageError(f"The observation space {space} holds no image. {_NEEDS_PIXELS}")


def image_space(space: spaces.Space, path: Path, pixel_range: PixelRange) -> spaces.Box:
    """The entry at `path`, with its true bounds, if it can be attacked."""
    box = leaves(space)[path]
    if not isinstance(box, spaces.Box) or box.dtype == np.bool_ or len(box.shape) > 4:
        if holds_symbols(box):
            raise grid_error(path, box)
        raise UsageError(
            f"The observation space {box} is not a numeric Box of 2 to 4 dimensions, or a Dict "
            f"or Tuple that holds one. {_NEEDS_PIXELS}"
        )
    if len(box.shape) < 2:
        raise UsageError(f"The env observes a state vector of shape {box.shape}. {_NEEDS_PIXELS}")
    if pixel_range is None:
        return box
    try:
        low, high = pixel_range
        return spaces.Box(low, high, box.shape, box.dtype.type)
    except (TypeError, ValueError) as error:
        raise UsageError(
            f"pixel_range must be the lowest and the highest {box.dtype} pixel, such as "
            f"(0, 1), not {pixel_range!r}."
        ) from error


def holds_symbols(space: Any) -> bool:
    """Whether it is a grid of whole numbers, with too few values for a picture."""
    if len(space.shape or ()) < 2 or space.dtype.kind == "f":
        return False
    return not isinstance(space, spaces.Box) or int(space.high.max()) < MOST_CODES


def grid_error(path: Path, space: Any) -> UsageError:
    """For an entry that was asked for as an image, and holds codes."""
    return UsageError(
        f"{_describe(path, space)} looks like a grid of symbols, where a small change makes one "
        f"thing another. {_NEEDS_PIXELS} If it is a picture after all, pass its layout=, such as "
        "'HWC'."
    )


def unbounded_error(path: Path, space: spaces.Box) -> UsageError:
    """For an image whose range is needed."""
    return UsageError(
        f"{_describe(path, space)} is unbounded, and epsilon is a fraction of its range. If it is "
        "an image, pass pixel_range=(low, high), attack before normalising, or leave it out with "
        f"key=. If it is a stack of state vectors: {_NEEDS_PIXELS}"
    )


def _describe(path: Path, space: Any) -> str:
    return f"The observation {repr(path_name(path)) if path else 'space'} of shape {space.shape}"


def _looks_like_image(path: Path, space: spaces.Space) -> bool:
    of_actions = re.search(r"action.?mask", path_name(path).lower())  # a board's legal moves
    is_array = isinstance(space, spaces.Box | spaces.MultiBinary)
    return is_array and _has_two_sides(space) and not of_actions


def _has_two_sides(space: Any) -> bool:
    return sum(side >= SMALLEST_SIDE for side in space.shape) >= 2


def check_axes(layout: str, space: spaces.Box) -> str:
    """A user's `layout=`, if it fits the space."""
    fitting = [axes for axes in LAYOUTS if len(axes) == len(space.shape)]
    if str(layout).upper() not in fitting:
        raise UsageError(f"layout={layout!r} does not fit shape {space.shape}: use {fitting}.")
    return layout.upper()


def infer_axes(space: spaces.Box) -> str:
    """From the shape alone, which may be ambiguous."""
    if len(space.shape) == 2:
        if not _has_two_sides(space):
            raise UsageError(
                f"Shape {space.shape} looks like a stack of state vectors. {_NEEDS_PIXELS} "
                "If it is a greyscale image, pass layout='HW'."
            )
        return "HW"
    stack = "K" * (len(space.shape) - 3)
    first, middle, last = space.shape[-3:]
    if _is_channel_axis(first, middle, last):
        return stack + "CHW"
    if _is_channel_axis(last, middle, first):
        return stack + "HWC"
    raise UsageError(
        f"Shape {space.shape} is ambiguous: its channels could come first or last. "
        f"Pass layout='{stack}CHW' or layout='{stack}HWC'."
    )


def _is_channel_axis(end: int, middle: int, other_end: int) -> bool:
    return end < min(middle, other_end) and (
        other_end == middle or other_end not in _USUAL_CHANNELS
    )
