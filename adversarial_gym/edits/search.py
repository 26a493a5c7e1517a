"""ASA's search for one photo: proposals, feedback and the Greedy Explorer."""

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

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
from adversarial_gym.edits.scenario import ANY, CAMERA, STRATEGIES, Brief, EditError, Trial
from adversarial_gym.edits.trials import UNJUDGED, Trials, worth
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.errors import BudgetExceededError, UsageError
from adversarial_gym.threats.composition import Scenario, explore_greedily

VARIANTS = ("full", "no-greedy", "no-guidance")
_IDLE_ROUNDS = 5  # with nothing new to try, after which the search gives up
_FIRST_FAILURES = 3  # before any edit, after which the back ends are taken to be down
_SOFTENING_QUERIES = 20  # after a success, to find its mildest form
_RESCUING_QUERIES = 6  # after a refusal, to find a form that passes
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
        queries = Queries(self.classifier, label, self.max_queries, self.assumed_classes)
        clean = queries.ask_unedited(photo)
        subject = subject or class_name(label, queries.classes)
        trials = Trials(photo, subject, self.back_ends, queries, check_strategies(self.strategies))
        run = _Run(self, trials, clean)
        return run.search() if clean.prediction == label else run.result(MISCLASSIFIED)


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
    def __init__(self, search: Search, trials: Trials, clean: Answer) -> None:
        self._search, self._trials, self._clean = search, trials, clean
        self._back_ends, self._queries = search.back_ends, trials.queries
        self._rng = np.random.default_rng([search.seed, int(fingerprint(trials.photo), 16)])

    def search(self) -> EditResult:
        try:
            with suppress(BudgetExceededError):
                self._play_rounds()
            self._trials.require_real_edits()
        except _Found as found:
            return self.result(FOOLED, *found.args)
        except EditError as error:
            self._trials.note(error)
            return self.result(ERROR)
        if UNJUDGED in self._trials.refusals:  # it may have been a success
            return self.result(ERROR)
        return self.result(UNVERIFIED if self._trials.refusals else RESISTED)

    def _play_rounds(self) -> None:
        trials, greedy, idle = self._trials, None, 0
        while idle < _IDLE_ROUNDS:
            is_down = trials.failing and not trials
            if len(trials.errors) >= (_FIRST_FAILURES if is_down else self._search.max_queries):
                break
            before = self._queries.spent
            proposals = self._propose(stalled=idle > 0)
            if self._search.variant == "full" and proposals:
                greedy = self._explore(proposals, greedy)
            idle = idle + 1 if self._queries.spent == before else 0
        # Fixed phrases may all be spent.
        if trials.failing or not (self._back_ends.has_fixed_phrases and trials):
            raise EditError("The proposer and the editor gave nothing new to try.")

    def _propose(self, stalled: bool) -> list[Trial]:
        trials, guided = self._trials, self._search.variant != "no-guidance"
        history = list(trials) if guided else []
        ready, proposals = self._ready(stalled), []
        for strategy in ready:
            self._queries.check_new()
            asked = strategy if guided else None
            brief = Brief(
                trials.photo, trials.subject, asked, history, self._clean.margin, self._rng, ready
            )
            try:
                instruction = self._back_ends.proposer(brief)
                if not (isinstance(instruction, str) and instruction.strip()):
                    raise EditError(f"The proposer returned {instruction!r}.")
                proposals.append(self._try(Scenario(((asked or ANY, instruction.strip()),))))
            except EditError as error:
                trials.note(error)
        for trial in proposals:
            trial.won = trial is max(proposals, key=worth) and trial.rejection is None
        return proposals

    def _ready(self, stalled: bool) -> list[str]:
        """The strategies that have waited long enough, or all after a round with nothing new."""
        chosen, waits = self._search.searched, self._back_ends.waits
        spent = 1 if stalled else self._queries.spent / self._search.max_queries
        ready = [each for each in chosen if spent >= waits.get(each, 0)]
        return ready or chosen[:1]

    def _explore(self, proposals: list[Trial], carried: Trial | None) -> Trial | None:
        """Add each other scenario to the best one, and keep it where the margin grows."""
        trials = self._trials
        pool = [each for each in (*proposals, carried) if each and each.rejection is None]
        if not pool:
            return None
        best, scenarios = max(pool, key=worth), [each.scenario for each in pool]
        for state, candidate in explore_greedily(best.scenario, scenarios, trials.worth_of):
            try:
                trial = self._try(candidate)
                if trial.rejection is not None and not trials.is_plausible(state):
                    return None  # all that is built on it would be refused too
            except EditError as error:
                trials.note(error)
                continue
            best = max(best, trial, key=worth)
        return best

    def _try(self, scenario: Scenario) -> Trial:
        """A refused edit may pass in a milder form, so that is looked for at once."""
        trial = self._trials.score(scenario)
        if worth(trial) > 0:
            if self._trials.accept(trial):
                self._soften(trial)
            else:
                mildest = self._descend(trial, _RESCUING_QUERIES)[-1]
                if mildest is not trial and self._trials.accept(mildest):
                    self._soften(mildest)
        return trial

    def _soften(self, first: Trial) -> None:
        """Raises with the mildest form that is accepted, unless noise shows and none holds."""
        for each in reversed(self._descend(first, _SOFTENING_QUERIES)):
            judge = self._trials.confirm if each is first else self._trials.accept
            if judge(each):
                raise _Found(first, each)

    def _descend(self, start: Trial, queries: int) -> list[Trial]:
        """Drop parts and lower strengths, for as long as the classifier stays fooled."""
        path, limit = [start], self._queries.limit
        self._queries.limit = min(limit, self._queries.spent + queries)
        with suppress(BudgetExceededError):
            while milder := self._first_that_fools(self._milder(path[-1].scenario)):
                path.append(milder)
        self._queries.limit = limit
        return path

    def _milder(self, scenario: Scenario) -> Iterator[Scenario]:
        parts = scenario.components
        if len(parts) > 1:
            for spared in sorted(parts, key=lambda part: _SPARING_ORDER.get(part[0], 0)):
                yield Scenario(tuple(part for part in parts if part is not spared))
        for strategy, instruction in parts:
            for text in self._back_ends.editor.milder(instruction):
                yield scenario.plus(Scenario(((strategy, text),)))

    def _first_that_fools(self, scenarios: Iterable[Scenario]) -> Trial | None:
        for scenario in scenarios:
            with suppress(EditError):
                trial = self._trials.score(scenario)
                if worth(trial) > 0:
                    return trial
        return None

    def result(
        self, status: str, first: Trial | None = None, mildest: Trial | None = None
    ) -> EditResult:
        """With a success, of its mildest form. Otherwise, of the unedited photo."""
        trials = self._trials
        image, answers, changes = trials.photo, [self._clean], []
        if mildest:
            image, answers = trials.fooling[mildest.scenario]
            changes = self._back_ends.changes(mildest.scenario)
        lowest = min(answers, key=lambda each: each.margin)
        strategies = {}
        for strategy, alone in self._progress().items():
            kinds = [change.kind for change in changes if change.strategy == strategy]
            strategies[strategy] = {"kinds": kinds, "alone": alone}
        return EditResult(
            status,
            image,
            lowest.prediction,
            self._queries.spent,
            self._queries.classes,
            scenario=mildest.scenario.text if mildest else None,
            margin=lowest.margin,
            clean_margin=self._clean.margin,
            noisy=self._queries.noisy,
            rejected=len(trials.refusals),
            objections=list(dict.fromkeys(trials.refusals)),
            errors=list(dict.fromkeys(trials.errors)),
            # The unedited photo was the first picture.
            first_success=2 + list(trials).index(first) if first else None,
            kinds=[change.kind for change in changes],
            strategies=strategies,
        )

    def _progress(self) -> dict[str, float]:
        """For each strategy tried, how much of the true class's lead it took alone, from 0 to 1."""
        best: dict[str, float] = {}
        lead = max(-self._clean.margin, sys.float_info.min)
        for trial in self._trials:
            used = {change.strategy for change in self._back_ends.changes(trial.scenario)}
            share = min(1.0, 1 + worth(trial) / lead) if len(used) == 1 else 0.0
            for strategy in sorted(used):
                best[strategy] = max(best.get(strategy, 0.0), share)
        return best
