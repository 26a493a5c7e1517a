"""Real backgrounds: parts of the user's other photos in which their subjects are not."""

import io
from collections.abc import Iterable, Mapping
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from adversarial_gym.edits.back_ends.procedural.recognition import match
from adversarial_gym.edits.back_ends.procedural.subject import rough_mask
from adversarial_gym.runtime.stored_files import write_together

PLACES = ("trees", "grass", "a sky", "water", "sand", "rocks", "a wall", "a street", "a room")
Backdrops = Mapping[str, np.ndarray]
"""A square RGB picture for some of the `PLACES`."""
_SMALLEST_SHARE, _SIDE, _DARKEST = 0.33, 128, 50


def find_backdrops(photos: Iterable[np.ndarray], device: str) -> Backdrops:
    """For each place, the largest free square that looks most like it."""
    found: dict[str, tuple[float, np.ndarray]] = {}
    for photo in photos:
        free = np.pad(rough_mask(photo, device) < 0.01, 1).astype(np.uint8)
        room = cv2.distanceTransform(free, cv2.DIST_C, 3)[1:-1, 1:-1]
        (row, column), half = (
            np.unravel_index(room.argmax(), room.shape),
            int(0.95 * room.max()) - 1,
        )
        if 2 * half < _SMALLEST_SHARE * min(room.shape):
            continue
        square = photo[row - half : row + half, column - half : column + half]
        if square.mean() < _DARKEST:  # it shows no place
            continue
        scores = match(square, [f"a photo of {place}" for place in PLACES], device)
        place, score = PLACES[int(scores.argmax())], float(scores.max())
        if place not in found or score > found[place][0]:
            found[place] = score, cv2.resize(square, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    return {place: square for place, (_, square) in found.items()}


def save_backdrops(backdrops: Backdrops, folder: Path) -> None:
    """Beside the results, since a replay needs them."""
    files = {}
    for place, square in backdrops.items():
        Image.fromarray(square).save(png := io.BytesIO(), "PNG")
        files[_file_name(place)] = png.getvalue()
    write_together(folder, files)


def load_backdrops(folder: Path) -> Backdrops:
    """The inverse of `save_backdrops`."""
    files = {place: folder / _file_name(place) for place in PLACES}
    return {place: np.array(Image.open(file)) for place, file in files.items() if file.is_file()}


def _file_name(place: str) -> str:
    return f"{place.removeprefix('a ')}.png"
