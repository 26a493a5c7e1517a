"""What the search found for one photo."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np

FOOLED, RESISTED, MISCLASSIFIED, ERROR = "fooled", "resisted", "misclassified", "error"


@dataclass(frozen=True)
class EditResult:
    status: str
    """`misclassified` is before any edit. `error` means that back ends failed: no verdict."""
    image: np.ndarray
    """The edit if `fooled`, and otherwise the photo."""
    prediction: int
    queries: int
    classes: int
    """How many the classifier scores."""
    scenario: str | None = None
    margin: float = 0.0
    rejected: int = 0
    """Edits that fooled the classifier, and not the verifier."""
    errors: list[str] = field(default_factory=list)

    def summary(self) -> dict[str, Any]:
        details = {name: value for name, value in vars(self).items() if name != "image"}
        return {"success": self.status == FOOLED, **details}


def fingerprint(photo: np.ndarray) -> str:
    return hashlib.sha256(photo.tobytes()).hexdigest()[:16]
