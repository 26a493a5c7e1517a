"""An editor that renders fixed phrases with arithmetic. It is not a diffusion model."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from adversarial_gym.edits.back_ends.procedural import backdrops
from adversarial_gym.edits.back_ends.procedural.canvas import Canvas, decode, encode
from adversarial_gym.edits.back_ends.procedural.kinds import KINDS, Kind
from adversarial_gym.edits.back_ends.procedural.phrases import Clause, milder_phrases, read_phrase
from adversarial_gym.edits.back_ends.procedural.recognition import match
from adversarial_gym.edits.back_ends.procedural.scene import SORTS, Scene
from adversarial_gym.edits.back_ends.procedural.subject import SEGMENTER, subject_mask
from adversarial_gym.edits.scenario import Change, EditError, Editor
from adversarial_gym.threats.composition import CONJUNCTION

_OUTDOORS = ("a photo taken outdoors", "a photo taken indoors", "a close-up photo")


class ProceduralEditor(Editor):
    name = f"procedural, masked with {SEGMENTER}"

    def __init__(self, device: str = "cpu") -> None:
        self._device = device
        self.backdrops: backdrops.Backdrops = {}

    def __call__(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        clauses = _read(instruction)
        light, scene = decode(photo), self._study(photo)
        for clause in sorted(clauses, key=lambda each: KINDS.index(each.kind)):
            kind = clause.kind
            effect: Any = kind.effect
            if kind.backdrop:
                if kind.backdrop not in self.backdrops:
                    raise EditError(f"None of the photos gave a background of {kind.backdrop}.")
                effect = effect(self.backdrops[kind.backdrop])
            # The same noise at every strength, so that a milder edit is the same edit.
            canvas = Canvas(photo.shape[0], photo.shape[1], zlib.crc32(kind.name.encode()))
            light = effect(light, scene, canvas, clause.amount).clip(0).astype(np.float32)
        return encode(light)

    def offers(self, photo: np.ndarray) -> list[Kind]:
        """The kinds of change that could look real in this photo."""
        scene = self._study(photo)
        fitting = (kind for kind in KINDS if kind.needs is None or getattr(scene, kind.needs))
        return [kind for kind in fitting if kind.backdrop in (None, *self.backdrops)]

    def milder(self, instruction: str) -> Iterable[str]:
        return milder_phrases(instruction)

    def changes(self, instruction: str) -> list[Change]:
        return [Change(x.kind.strategy, x.kind.name) for x in _read(instruction)]

    def gather_backdrops(self, photos: Iterable[np.ndarray], folder: Path | None = None) -> None:
        if folder is not None and folder.is_dir():
            self.backdrops = backdrops.load_backdrops(folder)
            return
        self.backdrops = backdrops.find_backdrops(photos, self._device)
        if folder is not None and self.backdrops:
            backdrops.save_backdrops(self.backdrops, folder)

    def _study(self, photo: np.ndarray) -> Scene:
        return _study(photo.tobytes(), photo.shape, self._device)


def _read(instruction: str) -> list[Clause]:
    texts = " ".join(instruction.lower().split()).removesuffix(".").split(CONJUNCTION)
    if unknown := [text for text in texts if not read_phrase(text)]:
        raise EditError(
            f"The procedural editor cannot render {unknown[0]!r}. It knows fixed phrases, such "
            "as 'shoot it in heavy fog, with slight glare'. Free text needs a diffusion editor."
        )
    return [clause for text in texts for clause in read_phrase(text)]


@lru_cache(maxsize=6)  # a search is about one photo, and a comparison returns to a few
def _study(pixels: bytes, shape: tuple[int, ...], device: str) -> Scene:
    photo = np.frombuffer(pixels, np.uint8).reshape(shape)
    mask, has_edges = subject_mask(photo, device)
    outdoors = int(match(photo, _OUTDOORS, device).argmax()) == 0
    sort = SORTS[int(match(photo, [f"a photo of {each}" for each in SORTS], device).argmax())]
    return Scene(decode(photo), mask, has_edges, outdoors, sort)
