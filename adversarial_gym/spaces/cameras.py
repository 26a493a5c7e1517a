"""Which images hold colours and which depth or labels, which are attacked, and their cameras."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from gymnasium import spaces

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.image_search import (
    ImageKey,
    Path,
    check_axes,
    holds_symbols,
    image_paths,
    infer_axes,
    leaves,
    sole_entry,
)
from adversarial_gym.spaces.planes import ImageEntry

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


def measurements(space: spaces.Space) -> list[Path]:
    """The images that hold depth, labels or the like.

    Their names say so, or they lie beside a picture of their size, in a range that no picture has.
    """
    entries = leaves(space)
    images = {path: entries[path] for path in image_paths(space)}
    named = {path: _by_name(path, image) for path, image in images.items()}
    pictures = [x for path, x in images.items() if not named[path] and _has_usual_range(x)]
    return [
        path
        for path, image in images.items()
        if named[path] or (named[path] is None and _by_range(image, pictures))
    ]


def chosen_paths(space: spaces.Space, key: ImageKey) -> list[Path]:
    """Depth and masks are chosen by name, or where there is nothing else."""
    if key is not None:
        return image_paths(space, key)
    measured = measurements(space)
    return _colour_paths(space) or measured or [sole_entry(space)]


def find_companions(
    space: spaces.Space, images: Sequence[ImageEntry], layout: str | None, every: bool
) -> list[ImageEntry]:
    """Tell each image its camera, and return the others of those cameras, or of `every` one."""
    found: dict[Path, ImageEntry] = {image.path: image for image in images}
    chosen, colours, entries = list(found), _colour_paths(space), leaves(space)
    cameras = {path: _camera_of(path, colours) for path in (*colours, *measurements(space))}
    wanted = [cameras.get(path) for path in chosen]
    for path, camera in cameras.items():
        if path not in found and (every or camera in wanted):
            fits = layout is not None and len(layout) == len(entries[path].shape)
            with suppress(UsageError):  # its shape is no image's, as with a volume
                axes = check_axes(str(layout), entries[path]) if fits else infer_axes(entries[path])
                found[path] = ImageEntry(path, entries[path], axes)
    for path, image in found.items():
        image.camera = found.get(cameras.get(path, path), image)
    return [image for path, image in found.items() if path not in chosen]


def names_a_fourth_channel(path: Path) -> bool:
    """As `rgbd` and `rgba` do."""
    return not {"rgbd", "rgba", "bgra"}.isdisjoint(_words(path))


def _colour_paths(space: spaces.Space) -> list[Path]:
    entries, measured = leaves(space), measurements(space)
    others = (path for path in image_paths(space) if path not in measured)
    return [path for path in others if not holds_symbols(entries[path])]


def _camera_of(path: Path, colours: Sequence[Path]) -> Path:
    """The colour image whose name fits best, as `wrist_rgb` fits `wrist_depth`, or else its own."""
    fitting = [each for each in colours if _camera_words(path) <= _camera_words(each)]
    if path in colours or not fitting:
        return path
    return min(fitting, key=lambda each: len(_camera_words(each)))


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
