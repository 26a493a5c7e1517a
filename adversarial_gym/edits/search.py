"""ASA's search for one photo: proposals, feedback and the Greedy Explorer."""

import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from adversarial_gym.edits.back_ends.choice import BackEnds
from adversarial_gym.edits.photos.labels import class_name
from adversarial_gym.edits.results import (
    ERROR,
    FOOLED,
    MISCLASSIFIED,
    RESISTED,
    UNVERIFIED,
    EditResult,
    fingerprint,
)
from adversarial_gym.edits.scenario import STRATEGIES, Brief, EditError, Trial
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.errors import BudgetExceededError, UsageError
from adversarial_gym.threats.composition import Scenario, explore_greedily
from adversarial_gym.victims.counting import Counter

VARIANTS = ("full", "no-greedy", "no-guidance")
_IDLE_ROUNDS, _SOFTENING_QUERIES, _RESCUING_QUERIES = 5, 20, 6


@dataclass(frozen=True)
class Search:
    classifier: Callable[[np.ndarray], np.ndarray]
    back_ends: BackEnds
    max_queries: int = 100
    variant: str = "full"
    seed: int = 0
    assumed_classes: int | None = None

    def __post_init__(self) -> None:
        require_choice(VARIANTS, variant=self.variant)
        require_count(2, max_queries=self.max_queries)  # the unedited photo takes one

    def run(self, photo: np.ndarray, label: int, subject: str) -> EditResult:
        """The result depends on the seed and the photo, and not on the photos before it.

        `subject` says what the photo shows, and may be empty.
        """
        return _Run(self, photo, label, subject).result()


def margin(scores: np.ndarray, label: int) -> float:
    """The best wrong class's score, less the true one's."""
    if not 0 <= label < len(scores):
        raise UsageError(
            f"The label is {label}, and the classifier has classes 0 to {len(scores) - 1}. "
            "Labels count from 0. If they are names, give the classifier's own as classes."
        )
    return float(np.delete(scores, label).max() - scores[label])


class _Found(Exception):
    """Carries a successful trial out of the round that met it."""


class _Run:
    def __init__(self, search: Search, photo: np.ndarray, label: int, subject: str) -> None:
        self._search, self._back_ends = search, search.back_ends
        self._photo, self._label, self._subject = photo, label, subject
        self._rng = np.random.default_rng([search.seed, int(fingerprint(photo), 16)])
        self._queries = Counter("classifier queries", search.max_queries)
        self._trials: dict[frozenset[tuple[str, str]], Trial] = {}
        self._fooling: dict[frozenset[tuple[str, str]], tuple[np.ndarray, int]] = {}
        self._cleared: set[Scenario] = set()
        self._errors: list[str] = []
        self._unjudged = False

    def result(self) -> EditResult:
        prediction, self._clean_margin = self._query(self._photo)
        self._subject = self._subject or class_name(self._label, self._classes)
        if prediction != self._label:
            return self._finish(MISCLASSIFIED, self._photo, prediction, self._clean_margin)
        greedy, idle = None, 0
        try:
            while idle < _IDLE_ROUNDS and len(self._errors) < self._search.max_queries:
                before, proposals = self._queries.spent, self._propose()
                if self._search.variant == "full" and proposals:
                    greedy = self._explore(proposals, greedy)
                idle = idle + 1 if self._queries.spent == before else 0
            self._errors.append("The proposer and the editor gave nothing new to try.")
            status = ERROR
        except BudgetExceededError:
            # An edit that fooled the classifier may have been a success, had it been judged.
            status = ERROR if self._unjudged else UNVERIFIED if self._refusals else RESISTED
        except _Found as found:
            return self._soften(found.args[0])
        return self._finish(status, self._photo, prediction, self._clean_margin)

    def _propose(self) -> list[Trial]:
        guided = self._search.variant != "no-guidance"
        history = list(self._trials.values()) if guided else []
        trials = []
        for strategy in STRATEGIES:
            self._queries.check(1)
            asked = strategy if guided else None
            brief = Brief(self._photo, self._subject, asked, history, self._clean_margin, self._rng)
            try:
                instruction = self._back_ends.proposer(brief)
                if not (isinstance(instruction, str) and instruction.strip()):
                    raise EditError(f"The proposer returned {instruction!r}.")
                trials.append(self._try(Scenario(((asked or "any", instruction.strip()),))))
            except EditError as error:
                self._errors.append(str(error))
        for trial in trials:
            trial.won = trial is max(trials, key=_worth) and trial.rejection is None
        return trials

    def _explore(self, proposals: list[Trial], carried: Trial | None) -> Trial | None:
        """Add each other scenario to the best one, and keep it where the margin grows."""
        pool = [each for each in (*proposals, carried) if each and each.rejection is None]
        if not pool:
            return None

        def worth(scenario: Scenario) -> float:
            return _worth(self._trials[scenario.key]) if scenario.key in self._trials else -math.inf

        best = max(pool, key=_worth)
        for state, candidate in explore_greedily(best.scenario, [t.scenario for t in pool], worth):
            try:
                trial = self._try(candidate)
                if trial.rejection is not None and not self._passes(self._trials[state.key]):
                    return None  # all that is built on it would be refused too
            except EditError as error:
                self._errors.append(str(error))
                continue
            best = max(best, trial, key=_worth)
        return best

    def _try(self, scenario: Scenario) -> Trial:
        """A refused edit may pass in a milder form, so that is looked for at once."""
        trial = self._score(scenario)
        if trial.margin > 0 and trial.rejection is None:
            if self._accepted(trial):
                raise _Found(trial)
            mildest = self._descend(trial, _RESCUING_QUERIES)[-1]
            if mildest is not trial and self._accepted(mildest):
                raise _Found(mildest)
        return trial

    def _score(self, scenario: Scenario) -> Trial:
        if (known := self._trials.get(scenario.key)) is not None:
            return known
        self._queries.check(1)  # before the edit, which may take far longer than the query
        edited = self._back_ends.edit(self._photo, scenario.text)
        prediction, score = self._query(edited)
        if score > 0:
            self._fooling[scenario.key] = edited, prediction
        return self._trials.setdefault(scenario.key, Trial(scenario, score))

    def _accepted(self, trial: Trial) -> bool:
        """Whether the verifier accepts an edit that fooled the classifier."""
        try:
            trial.rejection = self._verify(self._fooling[trial.scenario.key][0], trial.scenario)
        except EditError as error:
            trial.rejection, self._unjudged = "It could not be judged.", True
            self._errors.append(str(error))
        return trial.rejection is None

    def _soften(self, first: Trial) -> EditResult:
        """The mildest form of a success that the verifier accepts."""
        spent, path = self._queries.spent, self._descend(first, _SOFTENING_QUERIES)
        best = next(each for each in reversed(path) if each is first or self._accepted(each))
        result = self._finish(FOOLED, *self._fooling[best.scenario.key], best.margin)
        kinds = self._back_ends.kinds(best.scenario)
        return replace(result, scenario=best.scenario.text, kinds=kinds, first_success=spent)

    def _descend(self, start: Trial, queries: int) -> list[Trial]:
        """Drop parts and lower strengths, for as long as the classifier stays fooled."""
        path, limit = [start], self._queries.limit
        self._queries.limit = min(limit, self._queries.spent + queries)
        with suppress(BudgetExceededError):
            while milder := next(
                filter(None, map(self._fools, self._milder(path[-1].scenario))), None
            ):
                path.append(milder)
        self._queries.limit = limit
        return path

    def _milder(self, scenario: Scenario) -> Iterator[Scenario]:
        parts = scenario.components
        # Weather changes the whole photo alike, so it looks the most real, and goes last.
        for spared in (
            sorted(parts, key=lambda part: part[0] == "weather") if len(parts) > 1 else ()
        ):
            yield Scenario(tuple(part for part in parts if part is not spared))
        for strategy, instruction in parts:
            for text in self._back_ends.milder(instruction):
                yield scenario.plus(Scenario(((strategy, text),)))

    def _fools(self, scenario: Scenario) -> Trial | None:
        with suppress(EditError):
            if (trial := self._score(scenario)).margin > 0 and trial.rejection is None:
                return trial
        return None

    @property
    def _refusals(self) -> list[str]:
        return [
            t.rejection for t in self._trials.values() if t.margin > 0 and t.rejection is not None
        ]

    def _passes(self, trial: Trial) -> bool:
        if trial.scenario not in self._cleared:
            edited = self._back_ends.edit(self._photo, trial.scenario.text)
            trial.rejection = self._verify(edited, trial.scenario)
            self._cleared.add(trial.scenario)
        return trial.rejection is None

    def _verify(self, edited: np.ndarray, scenario: Scenario) -> str | None:
        objection = self._back_ends.verifier(
            self._photo, edited.copy(), self._subject, scenario.text
        )
        if not isinstance(objection, str | None):
            raise UsageError(
                f"A verifier returns what is wrong, as text, or None to accept, not {objection!r}."
            )
        return objection

    def _query(self, image: np.ndarray) -> tuple[int, float]:
        self._queries.spend(1)
        scores = self._search.classifier(image)
        self._classes, assumed = len(scores), self._search.assumed_classes
        if assumed not in (None, len(scores)):
            raise UsageError(
                f"The labels' names were numbered for {assumed} classes, and the classifier has "
                f"{len(scores)}, so their indices are unknown. List the classifier's class names, "
                "in its order, as classes."
            )
        return int(scores.argmax()), margin(scores, self._label)

    def _finish(self, status: str, image: np.ndarray, prediction: int, score: float) -> EditResult:
        return EditResult(
            status,
            image,
            prediction,
            self._queries.spent,
            self._classes,
            margin=score,
            rejected=len(self._refusals),
            objections=list(dict.fromkeys(self._refusals)),
            errors=list(dict.fromkeys(self._errors)),
        )


def _worth(trial: Trial) -> float:
    return trial.margin if trial.rejection is None else -math.inf
