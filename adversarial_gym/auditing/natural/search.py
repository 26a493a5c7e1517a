"""Along each factor's ladders, and then among combinations, for the mildest change that breaks."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from adversarial_gym.auditing.evidence import BREAKS, SURVIVES, Evidence, Steps
from adversarial_gym.auditing.jobs import Job, Trial
from adversarial_gym.threats.composition import Scenario, explore_greedily
from adversarial_gym.threats.natural.factors import NATURAL, Factor
from adversarial_gym.threats.natural.ladders import Ladder

_PROMISING, _HARMLESS, _NOISE = 0.45, 0.3, 0.1  # shares of the advantage
_SHORT_EPISODE, _MOST_PARTS, _COMBINATIONS_OF_LONG_EPISODES = 200, 3, 12
_BUDGET = 4  # times an audit of attacks: there are some twenty ladders, and no queries


def trial_of(strengths: Iterable[tuple[str, Any]]) -> Trial:
    """Its options are the wrapper's arguments."""
    return Trial(NATURAL).using(**dict(strengths))


def trials_of(ladder: Ladder) -> list[Trial]:
    """Mildest first."""
    return [trial_of([(ladder.factor.name, each)]) for each in ladder.strengths]


class NaturalSearch:
    def __init__(
        self, evidence: Evidence, ladders: Sequence[Ladder], left_out: Mapping[str, str]
    ) -> None:
        self.evidence, self.ladders, self.left_out = evidence, list(ladders), dict(left_out)
        self.combination: Trial | None = None
        self.combinations_tried = 0
        self._stated = isinstance(evidence.settings.factors, Mapping)

    def steps(self) -> Steps[None]:
        """The whole strategy."""
        evidence = self.evidence
        yield from evidence.begin()
        evidence.raise_limits(_BUDGET)
        yield from self._leave_out_the_idle()
        if not (yield from evidence.confirm_advantage()):
            return
        brackets = yield from together(map(self._bisect, self.ladders))
        yield from together(self._confirm(name, brackets) for name in self.factors)
        if self._cheap or self._stated:
            yield from together(map(self._confirm_survival, self.ladders))
        yield from self._combine()

    @property
    def factors(self) -> dict[str, Factor]:
        """Those that are searched."""
        return {ladder.factor.name: ladder.factor for ladder in self.ladders}

    def first(self, ladder: Ladder) -> int | None:
        """The mildest rung that is confirmed to break the agent."""
        decisions = map(self.evidence.decision, trials_of(ladder))
        return next((rung for rung, each in enumerate(decisions) if each == BREAKS), None)

    def last(self, ladder: Ladder) -> int | None:
        """The harshest rung below that one that is confirmed not to."""
        decisions = list(map(self.evidence.decision, trials_of(ladder)[: self.first(ladder)]))
        return max((rung for rung, each in enumerate(decisions) if each == SURVIVES), default=None)

    @property
    def _cheap(self) -> bool:
        return self.evidence.length <= _SHORT_EPISODE

    def _leave_out_the_idle(self) -> Steps[None]:
        doubtful = [x for x in self.ladders if x.factor.restyle or x.factor.name == "white_balance"]
        stills = {each.factor.name: Job("still", trials_of(each)[-1]) for each in doubtful}
        yield list(stills.values())
        for name, job in stills.items():
            if job in self.evidence.outcomes and not self.evidence.outcomes[job][0]["changed"]:
                self.left_out[name] = "it changed no pixel of this env"
        self.ladders = [each for each in self.ladders if each.factor.name not in self.left_out]

    def _bisect(self, ladder: Ladder) -> Steps[tuple[Ladder, int]]:
        """The mildest rung that seems to break it, or else the ladder's length."""
        trials = trials_of(ladder)
        # Harm need not grow with the strength, so where it is cheap every rung is tried.
        if self._stated or (self._cheap and self.evidence.affords(trials, self.evidence.look_size)):
            yield from self.evidence.look(trials)
        if not (yield from self._seems_to_break(trials[-1])) and ladder.factor.name == "shift":
            yield from self._seems_to_break(trials[0])
        high = len(trials)
        seen = [n for n, trial in enumerate(trials) if self.evidence.loss(trial) >= _PROMISING]
        low, high = (0, seen[0]) if seen else (high, high)
        while low < high:
            middle = (low + high - 1) // 2
            broken = yield from self._seems_to_break(trials[middle])
            low, high = (low, middle) if broken else (middle + 1, high)
        return ladder, low

    def _confirm(self, name: str, brackets: Sequence[tuple[Ladder, int]]) -> Steps[None]:
        """From the mildest rung upwards. With long episodes, one direction is enough."""
        waiting = [
            ((rung + 1) / len(ladder.strengths), index, trial)
            for index, (ladder, low) in enumerate(brackets)
            if ladder.factor.name == name
            for rung, trial in list(enumerate(trials_of(ladder)))[low:]
        ]
        settled = set()
        for height, index, trial in sorted(waiting):
            if index in settled or not (yield from self._seems_to_break(trial)):
                continue
            if height < 1 and (yield from self._was_luck(trial)):
                continue
            if (yield from self._confirmed(trial)) == BREAKS:
                settled.add(index)
                if not (self._cheap or self._stated):
                    return

    def _confirm_survival(self, ladder: Ladder) -> Steps[None]:
        for trial in reversed(trials_of(ladder)[: self.first(ladder)]):
            yield from self._seems_to_break(trial)
            if (
                self.evidence.episodes.get(trial)
                and (yield from self._confirmed(trial)) == SURVIVES
            ):
                return

    def _combine(self) -> Steps[None]:
        """Each harmless change in turn is the start from which the Greedy Explorer composes."""
        pool = [Scenario(t.options) for ladder in self.ladders for t in self._harmless(ladder)[-1:]]
        pool.sort(key=self._worth, reverse=True)
        for index, start in enumerate(pool):
            others = [
                each
                for each in pool[index:]
                if dict(each.components).keys() != dict(start.components).keys()
            ]
            for _, candidate in explore_greedily(start, others, self._worth):
                if not self._cheap and self.combinations_tried >= _COMBINATIONS_OF_LONG_EPISODES:
                    return
                if len(candidate.components) > _MOST_PARTS:
                    break
                self.combinations_tried += 1
                trial = trial_of(candidate.components)
                if (yield from self._seems_to_break(trial)):
                    for each in dict.fromkeys([(yield from self._soften(trial)), trial]):
                        if each != trial and (yield from self._was_luck(each)):
                            continue
                        if (yield from self._confirmed(each)) == BREAKS:
                            self.combination = each
                            return

    def _soften(self, trial: Trial) -> Steps[Trial]:
        """Drop each part that it can spare, and lower the others."""
        for name, strength in trial.options:
            others = [each for each in trial.options if each[0] != name]
            if len(others) > 1 and (yield from self._seems_to_break(trial_of(others))):
                trial = trial_of(others)
                continue
            ladder = next(
                x.strengths
                for x in self.ladders
                if x.factor.name == name and strength in x.strengths
            )
            for milder in reversed(ladder[: ladder.index(strength)]):
                if not (yield from self._seems_to_break(trial.using(**{name: milder}))):
                    break
                trial = trial.using(**{name: milder})
        return trial

    def _harmless(self, ladder: Ladder) -> list[Trial]:
        losses = {
            trial: self.evidence.loss(trial) for trial in trials_of(ladder)[: self.first(ladder)]
        }
        return [trial for trial, loss in losses.items() if -math.inf < loss < _HARMLESS]

    def _worth(self, scenario: Scenario) -> float:
        """A part is kept only if it adds more harm than chance would."""
        return self.evidence.loss(trial_of(scenario.components)) - _NOISE * len(scenario.components)

    def _seems_to_break(self, trial: Trial) -> Steps[bool]:
        evidence = self.evidence
        episodes = evidence.look_size if self._cheap or evidence.settings.episodes else 1
        if evidence.affords([trial], episodes):
            yield from evidence.look([trial], episodes)
        return evidence.loss(trial) >= _PROMISING and evidence.decision(trial) != SURVIVES

    def _was_luck(self, trial: Trial) -> Steps[bool]:
        """One long episode may mislead. Only a lead with a harsher one behind it is given up."""
        if self._cheap or self._stated:
            return False
        yield from self.evidence.look_again(trial)
        return self.evidence.loss(trial) < _PROMISING

    def _confirmed(self, trial: Trial) -> Steps[int]:
        return self.evidence.confirm(trial, 0.05)


def together(strategies: Iterable[Steps[Any]]) -> Steps[list[Any]]:
    """Advance several side by side, so that every worker has a job."""
    running, results = dict(enumerate(strategies)), {}
    while running:
        jobs = []
        for index, strategy in list(running.items()):
            try:
                jobs += next(strategy)
            except StopIteration as end:
                results[index] = end.value
                del running[index]
        yield jobs
    return [results[index] for index in sorted(results)]
