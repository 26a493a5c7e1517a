"""One photo's queries: counted, and repeated where a classifier's scores are noisy."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from adversarial_gym.runtime.errors import BudgetExceededError, UsageError
from adversarial_gym.victims.counting import Counter

_PROBES = 2  # repeats of a success: one alone would often match, where scores are only votes
REPEATS = 9  # with the first, ten wrong answers in a row, which a coin gives once in a thousand
_MAJORITY = 4  # of seven, for the unedited photo
_RESERVE = 0.1  # the most of a budget that is kept back for repeats


class Answer(NamedTuple):
    prediction: int
    margin: float


def margin(scores: np.ndarray, label: int) -> float:
    """The best wrong class's score, less the true one's."""
    if not 0 <= label < len(scores):
        raise UsageError(
            f"The label is {label}, and the classifier has classes 0 to {len(scores) - 1}. "
            "Labels count from 0. If they are names, give the classifier's own as classes."
        )
    return float(np.delete(scores, label).max() - scores[label])


def same_margin(first: float, second: float) -> bool:
    """But for rounding, which on a GPU may differ from call to call."""
    return math.isclose(first, second, rel_tol=1e-3, abs_tol=1e-5)


class Queries(Counter):
    def __init__(
        self,
        classifier: Callable[[np.ndarray], np.ndarray],
        label: int,
        limit: int,
        assumed_classes: int | None,
    ) -> None:
        super().__init__("classifier queries", limit)
        self._classifier, self._label, self._assumed = classifier, label, assumed_classes
        self.classes = 0
        self.noisy = False
        """Whether the same pixels have been given two different margins."""
        self._budget = limit  # `limit` may be lowered for a while
        self._score_sets: set[bytes] = set()

    @property
    def _repeats(self) -> int:
        """Scores that only ever change places are a bare label, in which noise seldom shows."""
        return REPEATS if self.noisy or len(self._score_sets) == 1 else _PROBES

    def check_new(self) -> None:
        """Raise unless a new picture can be shown, and repeated if it fools the classifier."""
        self.check(1)
        if self._budget - self.spent <= min(self._repeats, int(_RESERVE * self._budget)):
            raise BudgetExceededError("The last queries are kept for repeating a success.")

    def ask(self, image: np.ndarray) -> Answer:
        """One query."""
        self.spend(1)
        scores = self._classifier(image)
        self.classes = len(scores)
        if len(self._score_sets) < 2:
            self._score_sets.add(np.sort(scores).tobytes())
        if self._assumed not in (None, len(scores)):
            raise UsageError(
                f"The labels' names were numbered for {self._assumed} classes, and the classifier "
                f"has {len(scores)}, so their indices are unknown. List the classifier's class "
                "names, in its order, as classes."
            )
        return Answer(int(scores.argmax()), margin(scores, self._label))

    def ask_unedited(self, photo: np.ndarray) -> Answer:
        """It is asked twice. A noisy classifier is then judged by most of its answers."""
        answers = [self.ask(photo)]
        while self.remaining > 1 and (len(answers) == 1 or self.noisy):
            answers.append(self.ask(photo))
            self.noisy |= not same_margin(answers[0].margin, answers[-1].margin)
            right = sum(each.prediction == self._label for each in answers)
            if max(right, len(answers) - right) == _MAJORITY:
                break
        return sorted(answers, key=lambda each: each.margin)[len(answers) // 2]

    def confirm(self, image: np.ndarray, answers: list[Answer]) -> None:
        """Add to a fooling picture's answers until there are enough, or one is right.

        Once noise has shown, it raises if the budget cannot pay for them all.
        """
        while len(answers) <= self._repeats and answers[-1].margin > 0:
            if not (self.noisy or self.remaining):
                return
            answers.append(self.ask(image))
            self.noisy |= not same_margin(answers[0].margin, answers[-1].margin)
