"""An editor that paints its effects with arithmetic. It is not a diffusion model."""

import zlib

import numpy as np

from adversarial_gym.agents.asa.procedural.canvas import Canvas
from adversarial_gym.agents.asa.procedural.guide import SEGMENTER
from adversarial_gym.agents.asa.procedural.mask import subject_mask
from adversarial_gym.agents.asa.procedural.phrases import draw_instruction, parse

_ORDER = ("material", "background", "weather")  # weather lies over all else


class ProceduralEditor:
    name = f"procedural, masked with {SEGMENTER}"
    menu = staticmethod(draw_instruction)

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def __call__(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        phrases = sorted(parse(instruction), key=lambda phrase: _ORDER.index(phrase.strategy))
        image, mask = photo.astype(np.float32) / 255, subject_mask(photo, self._device)
        for phrase in phrases:
            canvas = Canvas(photo.shape[0], photo.shape[1], zlib.crc32(phrase.text.encode()))
            painted = phrase.effect(image, mask, canvas, *phrase.arguments)
            image = painted.clip(0, 1).astype(np.float32)
        return (255 * image).round().astype(np.uint8)
