"""Whether an edit keeps its subject, and could be a photograph. No ImageNet network is asked."""

import numpy as np

from adversarial_gym.edits.back_ends.procedural.recognition import RECOGNISER, embed_photo, match
from adversarial_gym.edits.back_ends.procedural.subject import rough_mask
from adversarial_gym.edits.photos.labels import UNNAMED

_REAL = (
    "a photo",
    "a blurry snapshot",
    "a photo taken in bad weather",
    "a photo taken in dim light",
)
_FAKE = ("a badly photoshopped collage", "a digital painting", "a photo with a filter effect")
_LEAST_CONTRAST, _LEAST_SIMILARITY = 0.3, 0.84
_MOST_FADING, _MOST_FAKENESS = 4.0, 1.2  # in logits, from the photo's own


class PlausibilityVerifier:
    name = f"subject and plausibility checks with {RECOGNISER}"

    def __init__(self, device: str = "cpu") -> None:
        self._device = device

    def __call__(
        self, photo: np.ndarray, edited: np.ndarray, subject: str, instruction: str
    ) -> str | None:
        # The network sees through far thicker fog than people do.
        if _is_faded(photo, edited):
            return "The photo is too faint to make out."
        # It also guesses an erased subject from its outline and its surroundings.
        inside = rough_mask(photo, self._device) > 0.99
        if inside.any() and _is_faded(photo[inside], edited[inside]):
            return "The subject is too faint to make out."
        before, after = (embed_photo(each, self._device) for each in (photo, edited))
        if before @ after < _LEAST_SIMILARITY:
            return "Too little of the photo is left."
        if self._naming(photo, subject) - self._naming(edited, subject) > _MOST_FADING:
            return "The subject is no longer recognisable."
        if self._fakeness(edited) - self._fakeness(photo) > _MOST_FAKENESS:
            return "It does not look like a photograph."
        return None

    def _naming(self, image: np.ndarray, subject: str) -> float:
        if subject in ("", UNNAMED):
            return 0.0
        return float(match(image, [f"a photo of a {subject}"], self._device))

    def _fakeness(self, image: np.ndarray) -> float:
        real, fake = (match(image, texts, self._device).logsumexp(0) for texts in (_REAL, _FAKE))
        return float(fake - real)


def _is_faded(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(after.mean(-1).std() < _LEAST_CONTRAST * before.mean(-1).std())
