"""An editor that renders fixed phrases with arithmetic. It is not a diffusion model."""

import zlib
from collections.abc import Iterable
from functools import lru_cache
from pathlib import Path

import numpy as np

from adversarial_gym.edits.back_ends.procedural import backdrops, effects
from adversarial_gym.edits.back_ends.procedural.canvas import Canvas
from adversarial_gym.edits.back_ends.procedural.effects import Scene
from adversarial_gym.edits.back_ends.procedural.phrases import (
    KINDS,
    Kind,
    milder_phrases,
    read_phrase,
)
from adversarial_gym.edits.back_ends.procedural.recognition import match
from adversarial_gym.edits.back_ends.procedural.subject import SEGMENTER, subject_mask
from adversarial_gym.edits.scenario import EditError
from adversarial_gym.threats.composition import CONJUNCTION

_OUTDOORS = ("a photo taken outdoors", "a photo taken indoors", "a close-up photo")
_PAINTED = tuple(
    f"a photo of {each}"
    for each in ("a vehicle", "an animal", "food", "a plant", "a person", "a place")
)


class ProceduralEditor:
    name = f"procedural, masked with {SEGMENTER}"
    milder = staticmethod(milder_phrases)

    def __init__(self, device: str = "cpu") -> None:
        self._device = device
        self.backdrops: backdrops.Backdrops = {}

    def __call__(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        texts = " ".join(instruction.lower().split()).removesuffix(".").split(CONJUNCTION)
        if unknown := [text for text in texts if not read_phrase(text)]:
            raise EditError(
                f"The procedural editor cannot render {unknown[0]!r}. It knows fixed phrases, such "
                "as 'shoot it in heavy fog, with slight glare'. Free text needs a diffusion editor."
            )
        clauses = [clause for text in texts for clause in read_phrase(text)]
        light, scene = effects.decode(photo), self._study(photo)
        for clause in sorted(clauses, key=lambda each: KINDS.index(each.kind)):
            kind = clause.kind
            if kind.effect is None and kind.name not in self.backdrops:
                raise EditError(f"None of the photos gave a background that shows {kind.name}.")
            effect = kind.effect or effects.backdrop(self.backdrops[kind.name])
            # The same noise at every strength, so that a milder edit is the same edit.
            canvas = Canvas(photo.shape[0], photo.shape[1], zlib.crc32(kind.name.encode()))
            light = effect(light, scene, canvas, clause.amount).clip(0).astype(np.float32)
        return effects.encode(light)

    def offers(self, photo: np.ndarray) -> list[Kind]:
        """The kinds of change that could look real in this photo."""
        scene = self._study(photo)
        fitting = (kind for kind in KINDS if kind.needs is None or getattr(scene, kind.needs))
        return [kind for kind in fitting if kind.effect or kind.name in self.backdrops]

    def kinds(self, phrase: str) -> list[str]:
        """For the summary of what each class is weak to."""
        return [x.kind.name if x.kind.effect else "another background" for x in read_phrase(phrase)]

    def gather_backdrops(self, photos: Iterable[np.ndarray], folder: Path | None = None) -> None:
        """Those that `folder` holds already, or else from the photos."""
        if folder is not None and folder.is_dir():
            self.backdrops = backdrops.load_backdrops(folder)
            return
        self.backdrops = backdrops.find_backdrops(photos, self._device)
        if folder is not None and self.backdrops:
            backdrops.save_backdrops(self.backdrops, folder)

    def _study(self, photo: np.ndarray) -> Scene:
        return _study(photo.tobytes(), photo.shape, self._device)


@lru_cache(maxsize=4)
def _study(pixels: bytes, shape: tuple[int, ...], device: str) -> Scene:
    photo = np.frombuffer(pixels, np.uint8).reshape(shape)
    mask, has_edges = subject_mask(photo, device)
    outdoors, vehicle = (int(match(photo, x, device).argmax()) == 0 for x in (_OUTDOORS, _PAINTED))
    return Scene(mask, has_edges, outdoors, vehicle and has_edges)
