"""The pictures that distractors are cut from, and that textures are blended with."""

import os
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.photos import looks_like_photo, read_with_alpha
from adversarial_gym.runtime.stored_files import PathLike

Pictures = PathLike | Sequence[PathLike] | None
_MOST_PICTURES = 1_000
_SIDE = 128  # pixels. An agent's camera shows no more of one

_SPOTS = np.random.default_rng(0).integers(256, size=(12, 12, 3), dtype=np.uint8)
PATTERN = np.asarray(Image.fromarray(_SPOTS).resize((_SIDE, _SIDE)))
"""Blotches of colour, for a texture where the user gives no picture."""


def find_pictures(pictures: Pictures) -> list[str]:
    """The files, with those directly inside a folder in the order of their names."""
    named = [pictures] if isinstance(pictures, str | os.PathLike) else pictures
    if named is None:
        return []
    if not (isinstance(named, Sequence) and all(isinstance(x, str | os.PathLike) for x in named)):
        raise UsageError("pictures takes a folder, a file, or a list of them.")
    files: list[Path] = []
    for path in map(Path, named):
        visible = (x for x in sorted(path.glob("*")) if not x.name.startswith("."))
        files += filter(looks_like_photo, visible) if path.is_dir() else [path]
    if not 1 <= len(files) <= _MOST_PICTURES:
        raise UsageError(
            f"pictures takes from 1 to {_MOST_PICTURES:,} images, and {pictures} has {len(files)}."
        )
    return list(map(str, files))


def read_pictures(pictures: Pictures) -> list[np.ndarray]:
    """As square RGBA bytes."""
    read = {file: read_with_alpha(Path(file), _SIDE) for file in find_pictures(pictures)}
    if unseen := [file for file, pixels in read.items() if not pixels[..., 3].any()]:
        raise UsageError(f"{unseen[0]} is wholly transparent, so it would change no pixel.")
    return list(read.values())
