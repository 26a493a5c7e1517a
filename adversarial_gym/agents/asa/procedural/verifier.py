"""Whether an edit's subject survives. It does not judge whether the edit is plausible."""

import numpy as np
import torch.nn.functional as F

from adversarial_gym.agents.asa.procedural.guide import RECOGNISER, Impression, recognise
from adversarial_gym.agents.asa.procedural.mask import subject_mask

_LEAST_SIMILARITY, _LOWEST_RANK, _LEAST_CONTRAST = 0.62, 2, 0.25


class SubjectVerifier:
    name = f"subject check with {RECOGNISER}"

    def __init__(self, device: str = "cpu") -> None:
        self._device, self._photo = device, np.zeros(0)
        self._before: Impression | None = None

    def __call__(
        self, photo: np.ndarray, edited: np.ndarray, subject: str, instruction: str
    ) -> str | None:
        # The network sees through far thicker fog than people do.
        if _is_faded(photo, edited):
            return "The photo is too faint to make out."
        # It also guesses an erased subject from its outline and its surroundings.
        inside = subject_mask(photo, self._device) > 0.99
        if inside.any() and _is_faded(photo[inside], edited[inside]):
            return "The subject is too faint to make out."
        if self._before is None or not np.array_equal(photo, self._photo):
            self._photo, self._before = photo.copy(), recognise(photo, self._device)
        before, after = self._before, recognise(edited, self._device)
        if before.scores.argmax() not in after.scores.topk(_LOWEST_RANK).indices:
            return "The subject is no longer recognisable."
        if F.cosine_similarity(before.features, after.features, 0) < _LEAST_SIMILARITY:
            return "Too little of the photo is left."
        return None


def _is_faded(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(after.mean(-1).std() < _LEAST_CONTRAST * before.mean(-1).std())
