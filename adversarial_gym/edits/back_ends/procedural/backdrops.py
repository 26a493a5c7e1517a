"""Real backgrounds: parts of the user's other photos in which their subjects are not."""

import io
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from itertools import product
from operator import itemgetter
from pathlib import Path

import cv2
import numpy as np
from PIL import Image

from adversarial_gym.edits.back_ends.procedural.recognition import match
from adversarial_gym.edits.back_ends.procedural.subject import rough_mask
from adversarial_gym.runtime.stored_files import write_together

PLACES = ("trees", "grass", "a sky", "water", "sand", "rocks", "a wall", "a street", "a room")
NAMES = (*PLACES, *(f"{place} (second view)" for place in PLACES))
Backdrops = Mapping[str, np.ndarray]
"""An RGB picture for some of the `NAMES`."""
_CELLS = 32  # across a photo, in the search for a free rectangle
_LEAST_CELLS = 9  # a smaller one would have to be enlarged to a blur
_DARKEST = 65  # a darker one shows no place


def find_backdrops(photos: Iterable[np.ndarray], device: str) -> Backdrops:
    """For each place, the two free rectangles that look most like it."""
    found = defaultdict(list)
    for photo in photos:
        picture = _free_rectangle(photo, rough_mask(photo, device))
        if picture is not None and picture.mean() >= _DARKEST:
            scores = match(picture, [f"a photo of {place}" for place in PLACES], device)
            found[int(scores.argmax())].append((-float(scores.max()), picture))
    backdrops: dict[str, np.ndarray] = {}
    for place, views in found.items():
        best_first = [picture for _, picture in sorted(views, key=itemgetter(0))]
        backdrops.update(zip(NAMES[place :: len(PLACES)], best_first, strict=False))
    return backdrops


def _free_rectangle(photo: np.ndarray, mask: np.ndarray) -> np.ndarray | None:
    """The largest part of a photo that its subject is not in."""
    taken = cv2.resize(mask, (_CELLS, _CELLS), interpolation=cv2.INTER_AREA) > 0.1
    sizes = product(range(_LEAST_CELLS, _CELLS + 1), repeat=2)
    sums = cv2.integral(taken.astype(np.uint8))
    for tall, wide in sorted(sizes, key=math.prod, reverse=True):
        bands = sums[tall:] - sums[:-tall]
        for top, left in np.argwhere(bands[:, wide:] == bands[:, :-wide]):
            rows, columns = (
                slice(first * side // _CELLS, (first + count) * side // _CELLS)
                for first, count, side in ((top, tall, len(mask)), (left, wide, mask.shape[1]))
            )
            return photo[rows, columns]
    return None


def save_backdrops(backdrops: Backdrops, folder: Path) -> None:
    """Beside the results, since a replay needs them."""
    files = {}
    for place, picture in backdrops.items():
        Image.fromarray(picture).save(png := io.BytesIO(), "PNG")
        files[_file_name(place)] = png.getvalue()
    write_together(folder, files)


def load_backdrops(folder: Path) -> Backdrops:
    """The inverse of `save_backdrops`."""
    files = {place: folder / _file_name(place) for place in NAMES}
    return {place: np.array(Image.open(file)) for place, file in files.items() if file.is_file()}


def _file_name(place: str) -> str:
    return f"{place.removeprefix('a ')}.png"
