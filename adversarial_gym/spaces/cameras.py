"""Which images hold colours, which hold depth or labels, and which camera each comes from."""

import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.image_search import Path, infer_axes

_COLOUR = re.compile(r"rgb[ad]?|bgra?|colou?r|gr[ae]y(scale)?")
_MEASURED = re.compile(
    r"depth.*|.*depth|disparity|seg(map|mask|ids?)?|segment(s|ation.*)?|semantics?|panoptic|masks?"
    r"|labels?|instances?"
)
# A camera may be called "normal" or "long_distance", so these count only where pixels are no bytes.
_PERHAPS_MEASURED = re.compile(r"distance|normals?|position|xyz|flow|class")
_FILLER = re.compile(
    r"images?|img|pixels?|frames?|cam(era)?|obs(ervation)?|sensor|view|map|ids?|to|plane|fast"
)
_FLOAT_RANGES = ((0, 1), (-1, 1), (-0.5, 0.5))


def measurements(images: Mapping[Path, Any]) -> list[Path]:
    """The images that hold depth, labels or the like.

    Their names say so, or they lie beside a picture of their size, in a range that no picture has.
    """
    named = {path: _by_name(path, space) for path, space in images.items()}
    pictures = [x for path, x in images.items() if not named[path] and _has_usual_range(x)]
    return [
        path
        for path, space in images.items()
        if named[path] or (named[path] is None and _by_range(space, pictures))
    ]


def camera_of(path: Path, colours: Sequence[Path]) -> Path:
    """The colour image whose name fits best, as `wrist_rgb` fits `wrist_depth`, or else its own."""
    fitting = [each for each in colours if _camera_words(path) <= _camera_words(each)]
    if path in colours or not fitting:
        return path
    return min(fitting, key=lambda each: len(_camera_words(each)))


def names_a_fourth_channel(path: Path) -> bool:
    """As `rgbd` and `rgba` do."""
    return not {"rgbd", "rgba", "bgra"}.isdisjoint(_words(path))


def _words(path: Path) -> list[str]:
    name = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", "/".join(map(str, path))).lower()
    return re.findall(r"[a-z]+|\d+", re.sub(r"rgb[_-]?d(epth)?(?![a-z])", "rgbd", name))


def _camera_words(path: Path) -> set[str]:
    kinds = (_COLOUR, _MEASURED, _PERHAPS_MEASURED, _FILLER)
    words = _words(tuple(each for each in path if isinstance(each, str)))
    return {word for word in words if not any(kind.fullmatch(word) for kind in kinds)}


def _by_name(path: Path, space: Any) -> bool | None:
    """The last telling word decides, since `depth_camera/rgb` holds colours."""
    for word in reversed(_words(path)):
        if _COLOUR.fullmatch(word):
            return False
        if _MEASURED.fullmatch(word):
            return True
        if _PERHAPS_MEASURED.fullmatch(word) and not _has_usual_range(space):
            return True
    return None


def _by_range(space: Any, pictures: Sequence[Any]) -> bool:
    with suppress(UsageError):  # a shape that leaves doubt is named once it is attacked
        channels, size = _channels_and_size(space)
        beside = any(_channels_and_size(each)[1] == size for each in pictures)
        return beside and channels % 3 != 0 and not _has_usual_range(space)
    return False


def _channels_and_size(space: Any) -> tuple[int, tuple[int, int]]:
    sides = dict(zip(infer_axes(space), space.shape, strict=False))
    return sides.get("C", 1), (sides["H"], sides["W"])


def _has_usual_range(space: Any) -> bool:
    if not hasattr(space, "low"):
        return False
    bounds = space.low.flat[0], space.high.flat[0]
    is_float = np.issubdtype(space.dtype, np.floating)
    return bounds == (0, 255) or (is_float and bounds in _FLOAT_RANGES)
