"""What the search and its three back ends exchange. Photos are RGB uint8 `(H, W, 3)`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from adversarial_gym.runtime.errors import AdversarialGymError
from adversarial_gym.threats.composition import Scenario

STRATEGIES = ("background", "weather", "material")


class EditError(AdversarialGymError, RuntimeError):
    """An editor, a proposer or a verifier gave nothing that can be used."""


@dataclass
class Trial:
    scenario: Scenario
    margin: float
    """The best wrong class's score, less the true one's. Above 0, the classifier is fooled."""
    won: bool | None = None
    """Whether it was the best proposal of its round. `None` for a composition."""
    rejection: str | None = None
    """Why the verifier refused it."""


@dataclass(frozen=True)
class Brief:
    """What a proposer is asked. Without guidance there is no strategy, and no history."""

    photo: np.ndarray
    subject: str
    strategy: str | None
    history: Sequence[Trial]
    clean_margin: float
    rng: np.random.Generator


Editor = Callable[[np.ndarray, str], np.ndarray]
"""A photo and an instruction, to the edited photo."""
Proposer = Callable[[Brief], str]
Verifier = Callable[[np.ndarray, np.ndarray, str, str], str | None]
"""The photo, its edit, the subject and the instruction, to what is wrong, or else `None`."""


def name_of(back_end: Any) -> str:
    """Its `name`, or else that of its function or class."""
    fallback = getattr(back_end, "__qualname__", type(back_end).__name__)
    return str(getattr(back_end, "name", fallback))
