"""The edits that were tried on one photo. One that fools the classifier must then be judged."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from adversarial_gym.edits.back_ends.choice import BackEnds
from adversarial_gym.edits.queries import Answer, Queries
from adversarial_gym.edits.results import fingerprint
from adversarial_gym.edits.scenario import ANY, EditError, Trial, UnchangedError
from adversarial_gym.runtime.errors import BudgetExceededError, UsageError
from adversarial_gym.threats.composition import Scenario

UNJUDGED = "It could not be judged."
_ROUNDING = 2  # levels, by which an editor may move pixels without editing them


def worth(trial: Trial) -> float:
    """Its margin, unless it was refused. Above 0, it may be a success."""
    return trial.margin if trial.rejection is None else -math.inf


class Trials:
    """`chosen` are the only strategies that may be used, if the user named some."""

    def __init__(
        self,
        photo: np.ndarray,
        subject: str,
        back_ends: BackEnds,
        queries: Queries,
        chosen: Sequence[str] | None,
    ) -> None:
        self.photo, self.subject, self.queries = photo, subject, queries
        self._back_ends, self._chosen = back_ends, chosen
        self.errors: list[str] = []
        self.failing = False
        """Whether a back end has failed since the last edit was shown."""
        self.fooling: dict[Scenario, tuple[np.ndarray, list[Answer]]] = {}
        """The picture and the answers of each trial that fooled the classifier at first."""
        self._by_key: dict[frozenset[tuple[str, str]], Trial] = {}
        self._verified: set[Scenario] = set()
        self._pictures: set[str] = set()  # of the real edits that were shown

    def __iter__(self) -> Iterator[Trial]:
        return iter(self._by_key.values())

    def __len__(self) -> int:
        return len(self._by_key)

    @property
    def refusals(self) -> list[str]:
        """Why each edit that fooled the classifier is no success."""
        return [each.rejection for each in self if each.margin > 0 and each.rejection is not None]

    def worth_of(self, scenario: Scenario) -> float:
        """One that has not been tried is worth the least."""
        trial = self._by_key.get(scenario.key)
        return worth(trial) if trial else -math.inf

    def note(self, error: EditError) -> None:
        """An instruction that changes nothing is no sign of a broken back end."""
        self.errors.append(str(error))
        self.failing |= not isinstance(error, UnchangedError)

    def score(self, scenario: Scenario) -> Trial:
        """A scenario that was already tried costs no query."""
        if scenario.key in self._by_key:
            return self._by_key[scenario.key]
        self.queries.check_new()  # before the edit, which may take far longer than the query
        if self._chosen is not None:  # a proposer may write what it was not asked for
            for strategy, _ in self._back_ends.changes(scenario):
                if strategy not in (*self._chosen, ANY):
                    raise EditError(f"{scenario.text!r} uses {strategy}, which was not chosen.")
        edited = self._back_ends.edit(self.photo, scenario.text)
        answer = self.queries.ask(edited)
        self.failing = False
        if np.abs(edited.astype(np.int16) - self.photo).max() > _ROUNDING:
            self._pictures.add(fingerprint(edited))
        trial = self._by_key[scenario.key] = Trial(scenario, answer.margin)
        if answer.margin > 0:
            self.fooling[scenario] = edited, [answer]
            if self.queries.noisy:
                self.confirm(trial)
        return trial

    def confirm(self, trial: Trial) -> bool:
        """Whether it fooled the classifier by more than luck. If not, its margin falls below 0."""
        edited, answers = self.fooling[trial.scenario]
        try:
            self.queries.confirm(edited, answers)
        except BudgetExceededError:
            trial.rejection = "Its scores are noisy, and max_queries is too low to confirm this."
        trial.margin = min(each.margin for each in answers)
        return worth(trial) > 0

    def accept(self, trial: Trial) -> bool:
        """Whether an edit that fooled the classifier passes the verifier, and was no luck."""
        edited, _ = self.fooling[trial.scenario]
        try:
            self._verify(trial, edited)
        except EditError as error:
            trial.rejection = UNJUDGED
            self.errors.append(str(error))
        return trial.rejection is None and self.confirm(trial)

    def is_plausible(self, scenario: Scenario) -> bool:
        """Whether an edit that did not fool the classifier passes the verifier."""
        trial = self._by_key[scenario.key]
        if trial.scenario not in self._verified:
            self._verify(trial, self._back_ends.edit(self.photo, trial.scenario.text))
            self._verified.add(trial.scenario)
        return trial.rejection is None

    def require_real_edits(self) -> None:
        """A classifier that was shown none has resisted nothing."""
        instructions = {trial.scenario.text for trial in self}
        if not self.refusals and len(self._pictures) < (2 if len(instructions) > 1 else 1):
            raise EditError("The editor gave back the photo, or always the same picture.")

    def _verify(self, trial: Trial, edited: np.ndarray) -> None:
        verifier = self._back_ends.verifier
        objection = verifier(self.photo, edited.copy(), self.subject, trial.scenario.text)
        if not isinstance(objection, str | None):
            raise UsageError(
                f"A verifier returns what is wrong, as text, or None to accept, not {objection!r}."
            )
        trial.rejection = objection
