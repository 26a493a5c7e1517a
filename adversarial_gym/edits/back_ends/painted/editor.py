"""Its fixed phrases, which no search proposes."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from adversarial_gym.edits.back_ends.painted import backgrounds, materials, weather
from adversarial_gym.edits.back_ends.procedural.canvas import Canvas
from adversarial_gym.edits.back_ends.procedural.subject import rough_mask

_AMOUNTS = (0.35, 0.55, 0.78, 1.0)
_ORDER = ("material", "background", "weather")  # weather lies over all else


@dataclass(frozen=True)
class Phrase:
    text: str
    strategy: str
    effect: Callable[..., np.ndarray]
    arguments: tuple[float | str, ...]
    """For the effect, after the image, the mask and the canvas. A number is an amount."""


def _family(
    strategy: str, effect: Callable[..., np.ndarray], template: str, *slots: Iterable[str]
) -> Iterator[Phrase]:
    """A slot that is a tuple has a word for each amount."""
    choices = [
        list(zip(slot, _AMOUNTS if isinstance(slot, tuple) else slot, strict=True))
        for slot in slots
    ]
    for chosen in product(*choices):
        words, arguments = zip(*chosen, strict=True)
        yield Phrase(
            template.format(*words).replace(" a out", " an out"), strategy, effect, arguments
        )


PHRASES = {
    phrase.text: phrase
    for phrase in (
        *_family(
            "background",
            backgrounds.replace_background,
            "change the background to a {} {}",
            backgrounds.FOCUS,
            backgrounds.SCENES,
        ),
        *_family(
            "background",
            backgrounds.change_surroundings,
            "make the surroundings {} {}",
            ("slightly", "rather", "very", "thoroughly"),
            backgrounds.STATES,
        ),
        *_family(
            "weather",
            weather.change_weather,
            "add {} {} {}",
            ("light", "moderate", "heavy", "very heavy"),
            weather.WEATHERS,
            weather.LIGHTS,
        ),
        *_family(
            "material",
            materials.change_material,
            "give the subject a {} {} {} finish",
            ("faint", "soft", "strong", "bold"),
            materials.COLOURS,
            materials.MATERIALS,
        ),
    )
}


def paint(photo: np.ndarray, texts: Iterable[str], device: str) -> np.ndarray:
    """Each text is one of `PHRASES`."""
    phrases = sorted(map(PHRASES.__getitem__, texts), key=lambda each: _ORDER.index(each.strategy))
    image, mask = photo.astype(np.float32) / 255, rough_mask(photo, device)
    for phrase in phrases:
        canvas = Canvas(photo.shape[0], photo.shape[1], zlib.crc32(phrase.text.encode()))
        painted = phrase.effect(image, mask, canvas, *phrase.arguments)
        image = painted.clip(0, 1).astype(np.float32)
    return (255 * image).round().astype(np.uint8)
