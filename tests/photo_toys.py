"""Back ends and classifiers for the tests of ASA. An edit writes its instruction into the photo."""

import numpy as np
from PIL import Image

PHOTO = np.random.default_rng(0).integers(100, 200, (16, 16, 3), np.uint8)
_ROOM = 96


def stamp(photo, instruction):
    edited = photo.copy()
    edited.reshape(-1)[:_ROOM] = list(b"\0" + instruction.encode().ljust(_ROOM - 1)[: _ROOM - 1])
    return edited


def read_stamp(photo):
    first, *rest = photo.reshape(-1)[:_ROOM]
    return "" if first else bytes(rest).decode().strip()


class Counting:
    """Proposes b1, w1, m1, b2, ... and keeps each brief."""

    def __init__(self):
        self.briefs = []

    def __call__(self, brief):
        self.briefs.append(brief)
        return f"{(brief.strategy or 'any')[0]}{(len(self.briefs) + 2) // 3}"


class Additive:
    """Class 1 leads class 0 by -10, plus the worth of each component."""

    def __init__(self, **worth):
        self.worth, self.seen = worth, []

    def __call__(self, photo):
        self.seen.append(text := read_stamp(photo))
        return [10, sum(self.worth.get(part, 0) for part in text.split(" and "))]


def accept(photo, edited, subject, instruction):
    return None


def fog_for_all(brief):
    return f"<script>fog {len(brief.history)}"


def fooled_by_any_edit(photo):
    return [1, 2 * bool(read_stamp(photo))]


def write_photos(folder, *names):
    for seed, name in enumerate(names):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(100, 200, (16, 16, 3), np.uint8)
        Image.fromarray(pixels).save(folder / name, "PNG")
    return folder
