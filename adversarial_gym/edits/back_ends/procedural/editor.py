"""An editor that paints fixed phrases with arithmetic. It is not a diffusion model."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import product

import numpy as np

from adversarial_gym.core.composition import CONJUNCTION
from adversarial_gym.edits.back_ends.procedural import backgrounds, materials, weather
from adversarial_gym.edits.back_ends.procedural.canvas import Canvas
from adversarial_gym.edits.back_ends.procedural.subject import SEGMENTER, subject_mask
from adversarial_gym.edits.scenario import STRATEGIES, EditError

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
BY_STRATEGY = {name: [p for p in PHRASES.values() if p.strategy == name] for name in STRATEGIES}


def draw_instruction(strategy: str | None, rng: np.random.Generator) -> str:
    """A random phrase of this strategy, or of any."""
    phrases = BY_STRATEGY[strategy or STRATEGIES[rng.integers(len(STRATEGIES))]]
    return phrases[rng.integers(len(phrases))].text


def parse(instruction: str) -> list[Phrase]:
    """The phrases that `and` joins. An unknown one is an `EditError`."""
    texts = " ".join(instruction.lower().split()).removesuffix(".").split(CONJUNCTION)
    if unknown := [text for text in texts if text not in PHRASES]:
        raise EditError(
            f"The procedural editor cannot render {unknown[0]!r}. It knows fixed phrases, such as "
            "'add heavy rain at dusk'. Free text needs a diffusion editor."
        )
    return [PHRASES[text] for text in texts]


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
