"""What the search and its three back ends exchange. Photos are RGB uint8 `(H, W, 3)`."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

from adversarial_gym.runtime.errors import AdversarialGymError
from adversarial_gym.threats.composition import Scenario

PAPERS_STRATEGIES = ("background", "weather", "material")
CAMERA = "camera"
STRATEGIES = (*PAPERS_STRATEGIES, CAMERA)
ANY = "any"
"""Stands for the strategy of a proposal that was made without guidance."""


class EditError(AdversarialGymError, RuntimeError):
    """An editor, a proposer or a verifier gave nothing that can be used."""


class UnchangedError(EditError):
    """An instruction left the photo as it was."""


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
    strategies: Sequence[str] = PAPERS_STRATEGIES
    """Those that it may choose from, where it is given none."""


class Change(NamedTuple):
    strategy: str
    kind: str


@runtime_checkable
class Editor(Protocol):
    """What the search asks of an editor. A subclass needs only `name` and `__call__`."""

    name: str

    def __call__(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        """The edited photo."""

    def milder(self, instruction: str) -> Iterable[str]:
        """Weaker forms of one instruction."""
        return ()

    def changes(self, instruction: str) -> list[Change]:
        """Those that an instruction makes, if the editor can name them."""
        return []

    def offers(self, photo: np.ndarray) -> Sequence[Any] | None:
        """The kinds of change that it has for this photo, or `None` if it takes any words."""
        return None

    def gather_backdrops(self, photos: Iterable[np.ndarray], folder: Path | None = None) -> None:
        """Take backgrounds from `folder` if it has them, or else from the photos, to save there."""
        return


Proposer = Callable[[Brief], str]
Verifier = Callable[[np.ndarray, np.ndarray, str, str], str | None]
"""The photo, its edit, the subject and the instruction, to what is wrong, or else `None`."""


def name_of(back_end: Any) -> str:
    """Its `name`, or else that of its function or class."""
    fallback = getattr(back_end, "__qualname__", type(back_end).__name__)
    return str(getattr(back_end, "name", fallback))
