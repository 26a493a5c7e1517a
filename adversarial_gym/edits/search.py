"""ASA's search for one photo: proposals, feedback and the Greedy Explorer."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from adversarial_gym.edits.back_ends.choice import BackEnds
from adversarial_gym.edits.photos.labels import class_name
from adversarial_gym.edits.queries import Answer, Queries
from adversarial_gym.edits.results import (
    ERROR,
    FOOLED,
    MISCLASSIFIED,
    RESISTED,
    UNVERIFIED,
    EditResult,
    fingerprint,
)
from adversarial_gym.edits.scenario import (
    ANY,
    CAMERA,
    STRATEGIES,
    Brief,
    EditError,
    Trial,
    UnchangedError,
)
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.errors import BudgetExceededError, UsageError
from adversarial_gym.threats.composition import Scenario, explore_greedily

VARIANTS = ("full", "no-greedy", "no-guidance")
_IDLE_ROUNDS = 5  # with nothing new to try, after which the search gives up
_FIRST_FAILURES = 3  # before any edit, after which the back ends are taken to be down
_SOFTENING_QUERIES = 20  # after a success, to find its mildest form
_RESCUING_QUERIES = 6  # after a refusal, to find a form that passes
_ROUNDING = 2  # levels, by which an editor may move pixels without editing them
# A camera effect says the least, so it goes first. Weather looks the most real, so it goes last.
_SPARING_ORDER = {CAMERA: -1, "weather": 1}


@dataclass(frozen=True)
class Search:
    classifier: Callable[[np.ndarray], np.ndarray]
    back_ends: BackEnds
    max_queries: int = 100
    variant: str = "full"
    seed: int = 0
    assumed_classes: int | None = None
    strategies: Sequence[str] | None = None
    """By default, those of the back ends."""

    def __post_init__(self) -> None:
        require_choice(VARIANTS, variant=self.variant)
        require_count(2, max_queries=self.max_queries)  # the unedited photo takes one
        check_strategies(self.strategies)

    @property
    def searched(self) -> list[str]:
        """The strategies, in the order of a round."""
        return check_strategies(self.strategies) or list(self.back_ends.strategies)

    def run(self, photo: np.ndarray, label: int, subject: str) -> EditResult:
        """The result depends on the seed and the photo, and not on the photos before it.

        `subject` says what the photo shows, and may be empty.
        """
        return _Run(self, photo, label, subject).result()


def check_strategies(strategies: Sequence[str] | None) -> list[str] | None:
    """A user's choice, in the order of a round. One name may stand alone."""
    if strategies is None:
        return None
    is_one = isinstance(strategies, str) or not isinstance(strategies, Iterable)
    names = [strategies] if is_one else list(strategies)
    if not names:
        raise UsageError(f"strategies must name at least one of {STRATEGIES}.")
    for name in names:
        require_choice(STRATEGIES, strategy=name)
    return [each for each in STRATEGIES if each in names]


class _Found(Exception):
    """Carries the first success and its mildest form out of the round that met them."""


class _Run:
    def __init__(self, search: Search, photo: np.ndarray, label: int, subject: str) -> None:
        self._search, self._back_ends = search, search.back_ends
        self._photo, self._label, self._subject = photo, label, subject
        self._rng = np.random.default_rng([search.seed, int(fingerprint(photo), 16)])
        self._queries = Queries(
            search.classifier, label, search.max_queries, search.assumed_classes
        )
        self._trials: dict[frozenset[tuple[str, str]], Trial] = {}
        self._fooling: dict[frozenset[tuple[str, str]], tuple[np.ndarray, list[Answer]]] = {}
        self._cleared: set[Scenario] = set()
        self._errors: list[str] = []
        self._pictures: set[str] = set()  # of the real edits that were shown
        self._unjudged = False
        self._failing = False  # whether a back end has failed since the last edit was shown

    def result(self) -> EditResult:
        self._clean = self._queries.ask_unedited(self._photo)
        self._subject = self._subject or class_name(self._label, self._queries.classes)
        if self._clean.prediction != self._label:
            return self._finish(MISCLASSIFIED, self._photo, self._clean)
        greedy, idle = None, 0
        try:
            while idle < _IDLE_ROUNDS and not self._has_given_up:
                before, proposals = self._queries.spent, self._propose(stalled=idle > 0)
                if self._search.variant == "full" and proposals:
                    greedy = self._explore(proposals, greedy)
                idle = idle + 1 if self._queries.spent == before else 0
            # Fixed phrases may all be spent.
            if self._failing or not (self._back_ends.has_fixed_phrases and self._trials):
                self._errors.append("The proposer and the editor gave nothing new to try.")
                return self._finish(ERROR, self._photo, self._clean)
        except BudgetExceededError:
            pass
        except _Found as found:
            return self._succeed(*found.args)
        instructions = {trial.scenario.text for trial in self._trials.values()}
        if not self._refusals and len(self._pictures) < (2 if len(instructions) > 1 else 1):
            self._errors.append("The editor gave back the photo, or always the same picture.")
            return self._finish(ERROR, self._photo, self._clean)
        # An edit that fooled the classifier may have been a success, had it been judged.
        status = ERROR if self._unjudged else UNVERIFIED if self._refusals else RESISTED
        return self._finish(status, self._photo, self._clean)

    @property
    def _has_given_up(self) -> bool:
        is_down = self._failing and not self._trials
        return len(self._errors) >= (_FIRST_FAILURES if is_down else self._search.max_queries)

    def _propose(self, stalled: bool) -> list[Trial]:
        guided = self._search.variant != "no-guidance"
        history = list(self._trials.values()) if guided else []
        strategies, trials = self._ready(stalled), []
        for strategy in strategies:
            self._queries.check_new()
            asked = strategy if guided else None
            brief = Brief(
                self._photo,
                self._subject,
                asked,
                history,
                self._clean.margin,
                self._rng,
                strategies,
            )
            try:
                instruction = self._back_ends.proposer(brief)
                if not (isinstance(instruction, str) and instruction.strip()):
                    raise EditError(f"The proposer returned {instruction!r}.")
                trials.append(self._try(Scenario(((asked or ANY, instruction.strip()),))))
            except EditError as error:
                self._note(error)
        for trial in trials:
            trial.won = trial is max(trials, key=_worth) and trial.rejection is None
        return trials

    def _note(self, error: EditError) -> None:
        self._errors.append(str(error))
        self._failing |= not isinstance(error, UnchangedError)

    def _ready(self, stalled: bool) -> list[str]:
        """The strategies that have waited long enough, or all after a round with nothing new."""
        chosen, waits = self._search.searched, self._back_ends.waits
        spent = 1 if stalled else self._queries.spent / self._search.max_queries
        ready = [each for each in chosen if spent >= waits.get(each, 0)]
        return ready or chosen[:1]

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
                self._note(error)
                continue
            best = max(best, trial, key=_worth)
        return best

    def _try(self, scenario: Scenario) -> Trial:
        """A refused edit may pass in a milder form, so that is looked for at once."""
        trial = self._score(scenario)
        if trial.margin > 0 and trial.rejection is None:
            if self._accepted(trial):
                self._soften(trial)
            else:
                mildest = self._descend(trial, _RESCUING_QUERIES)[-1]
                if mildest is not trial and self._accepted(mildest):
                    self._soften(mildest)
        return trial

    def _score(self, scenario: Scenario) -> Trial:
        if (known := self._trials.get(scenario.key)) is not None:
            return known
        self._queries.check_new()  # before the edit, which may take far longer than the query
        self._require_chosen(scenario)
        edited = self._back_ends.edit(self._photo, scenario.text)
        answer, self._failing = self._queries.ask(edited), False
        if np.abs(edited.astype(np.int16) - self._photo).max() > _ROUNDING:
            self._pictures.add(fingerprint(edited))
        trial = self._trials[scenario.key] = Trial(scenario, answer.margin)
        if answer.margin > 0:
            self._fooling[scenario.key] = edited, [answer]
            if self._queries.noisy:
                self._holds(trial)
        return trial

    def _require_chosen(self, scenario: Scenario) -> None:
        """A proposer may write what it was not asked for."""
        if self._search.strategies is not None:
            for strategy, _ in self._back_ends.changes(scenario):
                if strategy not in (*self._search.searched, ANY):
                    raise EditError(f"{scenario.text!r} uses {strategy}, which was not chosen.")

    def _holds(self, trial: Trial) -> bool:
        """Whether it fooled the classifier by more than luck. If not, its margin falls below 0."""
        edited, answers = self._fooling[trial.scenario.key]
        try:
            self._queries.confirm(edited, answers)
        except BudgetExceededError:
            trial.rejection = "Its scores are noisy, and max_queries is too low to confirm this."
        trial.margin = min(each.margin for each in answers)
        return trial.rejection is None and trial.margin > 0

    def _accepted(self, trial: Trial) -> bool:
        """Whether an edit that fooled the classifier passes the verifier, and was no luck."""
        try:
            trial.rejection = self._verify(self._fooling[trial.scenario.key][0], trial.scenario)
        except EditError as error:
            trial.rejection, self._unjudged = "It could not be judged.", True
            self._errors.append(str(error))
        return trial.rejection is None and self._holds(trial)

    def _soften(self, first: Trial) -> None:
        """Raises with the mildest form that is accepted, unless noise shows and none holds."""
        for each in reversed(self._descend(first, _SOFTENING_QUERIES)):
            if self._holds(each) if each is first else self._accepted(each):
                raise _Found(first, each)

    def _succeed(self, first: Trial, mildest: Trial) -> EditResult:
        edited, answers = self._fooling[mildest.scenario.key]
        lowest = min(answers, key=lambda each: each.margin)
        result = self._finish(FOOLED, edited, lowest, mildest.scenario)
        pictures = [None, *self._trials]  # the unedited photo was the first
        return replace(result, first_success=1 + pictures.index(first.scenario.key))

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
        order = sorted(parts, key=lambda part: _SPARING_ORDER.get(part[0], 0))
        for spared in order if len(parts) > 1 else ():
            yield Scenario(tuple(part for part in parts if part is not spared))
        for strategy, instruction in parts:
            for text in self._back_ends.editor.milder(instruction):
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

    def _finish(
        self, status: str, image: np.ndarray, answer: Answer, scenario: Scenario | None = None
    ) -> EditResult:
        changes = self._back_ends.changes(scenario) if scenario else []
        return EditResult(
            status,
            image,
            answer.prediction,
            self._queries.spent,
            self._queries.classes,
            scenario=scenario.text if scenario else None,
            margin=answer.margin,
            clean_margin=self._clean.margin,
            noisy=self._queries.noisy,
            rejected=len(self._refusals),
            objections=list(dict.fromkeys(self._refusals)),
            errors=list(dict.fromkeys(self._errors)),
            kinds=[change.kind for change in changes],
            strategies={
                strategy: {
                    "kinds": [x.kind for x in changes if x.strategy == strategy],
                    "alone": alone,
                }
                for strategy, alone in self._progress().items()
            },
        )

    def _progress(self) -> dict[str, float]:
        """For each strategy tried, how much of the true class's lead it took alone, from 0 to 1."""
        best: dict[str, float] = {}
        lead = max(-self._clean.margin, sys.float_info.min)
        for trial in self._trials.values():
            used = {change.strategy for change in self._back_ends.changes(trial.scenario)}
            share = min(1.0, 1 + _worth(trial) / lead) if len(used) == 1 else 0.0
            best |= {each: max(best.get(each, 0.0), share) for each in sorted(used)}
        return best


def _worth(trial: Trial) -> float:
    return trial.margin if trial.rejection is None else -math.inf
