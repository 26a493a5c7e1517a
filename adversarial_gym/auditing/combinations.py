"""Natural changes that are harmless alone and break the agent together."""

import math
from collections.abc import Sequence
from typing import Any

from adversarial_gym.auditing.bracket import Bracket
from adversarial_gym.auditing.records import BREAKS, SURVIVES
from adversarial_gym.auditing.trials import Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.threats.composition import Scenario, explore_greedily
from adversarial_gym.threats.natural.factors import NATURAL


class Combinations:
    """Each harmless change in turn is the start from which ASA's Greedy Explorer composes."""

    def __init__(self, brackets: Sequence[Bracket]) -> None:
        self._brackets = brackets
        self._evidence, self._plan = brackets[0].evidence, brackets[0].plan
        self.tried = 0

    def search(self) -> Steps[Trial | None]:
        """The first that is confirmed to break the agent, made as mild as it can be."""
        pool = [
            Scenario(each) for bracket in self._brackets for each in self._harmless(bracket)[-1:]
        ]
        pool.sort(key=self._worth, reverse=True)
        most = math.inf if self._evidence.is_short else TUNING.combinations_of_long_episodes
        for index, start in enumerate(pool):
            ((name, _),) = start.components
            others = [each for each in pool[index:] if each.components[0][0] != name]
            for _, candidate in explore_greedily(start, others, self._worth):
                if self.tried >= most:
                    return None
                if len(candidate.components) > TUNING.most_parts:
                    break
                self.tried += 1
                if found := (yield from self._confirm(self._trial(candidate.components))):
                    return found
        return None

    def _confirm(self, trial: Trial) -> Steps[Trial | None]:
        if not (yield from self._seems_to_break(trial)):
            return None
        for each in dict.fromkeys([(yield from self._soften(trial)), trial]):
            if each != trial and self._plan.look == 1:  # one episode may mislead
                yield from self._evidence.look_again(each)
            if not (yield from self._seems_to_break(each)):
                continue
            if (yield from self._evidence.confirm(each, self._plan.for_a_break)) == BREAKS:
                return each
        return None

    def _soften(self, trial: Trial) -> Steps[Trial]:
        """Drop each part that it can spare, and lower the others."""
        for part in trial.strength:
            others = [each for each in trial.strength if each != part]
            if len(others) > 1 and (yield from self._seems_to_break(self._trial(others))):
                trial = self._trial(others)
                continue
            ladder = next(each.strengths for each in self._brackets if (part,) in each.strengths)
            for milder in reversed(ladder[: ladder.index((part,))]):
                if not (yield from self._seems_to_break(self._trial([*others, *milder]))):
                    break
                trial = self._trial([*others, *milder])
        return trial

    def _harmless(self, bracket: Bracket) -> list[Any]:
        harms = {
            x: self._evidence.harm(self._trial(x)) for x in bracket.strengths[: bracket.broken]
        }
        failed = self._evidence.failed
        return [
            change
            for change, harm in harms.items()
            if harm is not None and harm < TUNING.harmless and not failed(self._trial(change))
        ]

    def _worth(self, scenario: Scenario) -> float:
        """A part is kept only if it adds more harm than chance would."""
        harm = self._evidence.harm(self._trial(scenario.components))
        return (-1 if harm is None else harm) - TUNING.chance * len(scenario.components)

    def _seems_to_break(self, trial: Trial) -> Steps[bool]:
        evidence = self._evidence
        yield from evidence.look([trial], self._plan.look)
        return evidence.loss(trial) >= TUNING.promising and evidence.decision(trial) != SURVIVES

    def _trial(self, parts: Any) -> Trial:
        return Trial(NATURAL, self._evidence.context.threat.check(parts))
