"""The audit of natural changes: a bracket for each direction of each factor, and their findings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adversarial_gym.auditing.audits import Audit
from adversarial_gym.auditing.bracket import Bracket
from adversarial_gym.auditing.combinations import Combinations
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.findings import Findings, common_findings, trial_summary
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import Plan
from adversarial_gym.auditing.records import BREAKS
from adversarial_gym.auditing.trials import Job, Steps, Trial, together
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.playing.engine import Engine
from adversarial_gym.reporting.gate import Gate
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.natural.factors import NATURAL
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.threat import Ladder

_ENDS = ("breaks_at", "survives", "suspected_at", "rung")
_MAY_BE_IDLE = ("white_balance", "distractors")  # as are all that restyle a scene


class NaturalAudit(Audit):
    def __init__(
        self, evidence: Evidence, ladders: Sequence[Ladder], left_out: Mapping[str, str]
    ) -> None:
        super().__init__(evidence)
        self._threat: Any = evidence.context.threat
        self._ladders, self._left_out = ladders, dict(left_out)
        self._factors: dict[str, list[Bracket]] = {}
        self._combinations: Combinations | None = None
        self._combination: Trial | None = None

    def search(self) -> Steps[None]:
        evidence = self.evidence
        yield from evidence.begin()
        yield from evidence.find_floor()
        evidence.raise_limits(TUNING.natural_budget)
        self._left_out |= yield from _idle_factors(evidence, self._threat, self._ladders)
        for name, strengths in (each for each in self._ladders if each.name not in self._left_out):
            changes = [((name, each),) for each in strengths]
            self._factors.setdefault(name, []).append(Bracket(changes, _plan(evidence), evidence))
        brackets = [each for directions in self._factors.values() for each in directions]
        if not (evidence.has_skill and brackets):
            return
        if isinstance(evidence.settings.factors, Mapping):  # each stated strength is played
            yield from evidence.look(_trial(each) for x in brackets for each in x.strengths)
        yield from together(map(_search, self._factors.values()))
        self._combinations = Combinations(brackets)
        self._combination = yield from self._combinations.search()
        # Later episodes may have shown a worse failure, and so have reopened a test.
        yield from together(
            x.find_survival() for x in brackets if x.vouching and x.survived is None
        )

    def prepare_gate(self, strengths: Mapping[str, Any]) -> Steps[None]:
        ends = [each.strengths[-1] for directions in self._factors.values() for each in directions]
        changes = [self._threat.check(strengths)] if strengths else ends
        yield from self.evidence.look(map(_trial, filter(None, changes)))

    def rows(self) -> dict[Trial, Findings]:
        return {trial: _row(self.evidence, trial) for trial in self.evidence.trials()}

    def findings(self, rows: Mapping[Trial, Findings]) -> Findings:
        combination = self._combination
        is_broken = combination is not None and self.evidence.decision(combination) == BREAKS
        return {
            "factors": self._ranked(),
            "left_out": self._left_out,
            "combinations_tried": self._combinations.tried if self._combinations else 0,
            "combination": rows[combination] if combination and is_broken else None,
            "rows": list(rows.values()),
            **common_findings(self.evidence),
        }

    def so_far(self) -> str:
        broken = [name for name, each in self._ranked().items() if each["rung"]]
        return f"broken by {', '.join(broken)}" if broken else "no break yet"

    def illustrate(self) -> Steps[None]:
        """A picture of each factor at its break, or else at its ladder's end."""
        ranked, threat = self._ranked(), self._threat
        shown = {
            k: _trial(((k, x["breaks_at"] if x["rung"] else x["directions"][0]["ladder"][-1]),))
            for k, x in ranked.items()
        }
        breaks = [trial for name, trial in shown.items() if ranked[name]["rung"]]
        # Under a change to the scene there is no clean frame to ask the agent about.
        explained = [each for each in breaks if not threat.restyles(each.strength)][:1]
        if self._combination and self.evidence.decision(self._combination) == BREAKS:
            shown["combination"] = self._combination
            breaks.append(self._combination)
        stills = {name: Job("still", trial) for name, trial in shown.items()}
        titled = {threat.describe(trial.strength): trial for trial in explained}
        yield from self.draw(stills, titled, next(iter(breaks), None))

    def _ranked(self) -> Findings:
        found = {k: _factor(self._threat.factors[k], x) for k, x in self._factors.items()}
        return dict(sorted(found.items(), key=lambda each: each[1]["rung"] or np.inf))


def _plan(evidence: Evidence) -> Plan:
    """With long episodes, a look is one of them, and no survival is confirmed."""
    whole = evidence.is_short or isinstance(evidence.settings.factors, Mapping)
    return Plan(
        cheap=(Trial(NATURAL),),
        strongest=(Trial(NATURAL),),
        monotone=False,  # a larger shift may fit a stride, or a grid in the scene
        confirms_survival=whole,
        look=None if whole or evidence.settings.episodes else 1,
        for_a_break=TUNING.for_a_natural_change,
        for_a_survival=TUNING.for_a_natural_change,
    )


def _search(directions: Sequence[Bracket]) -> Steps[None]:
    """One factor. With long episodes, a break in its weakest direction is enough."""
    yield from together(each.screen() for each in directions)
    if directions[0].plan.confirms_survival:
        yield from together(each.search() for each in directions)
        return
    rungs = yield from together(each.find_lead() for each in directions)
    heights = [
        (rung + 1) / len(each.strengths) for rung, each in zip(rungs, directions, strict=True)
    ]
    for _, index in sorted(zip(heights, range(len(directions)), strict=True)):
        yield from directions[index].find_break()
        if directions[index].broken is not None:
            return


def _idle_factors(
    evidence: Evidence, threat: Natural, ladders: Sequence[Ladder]
) -> Steps[dict[str, str]]:
    ends = {name: ((name, strengths[-1]),) for name, strengths in ladders}
    doubtful = (name for name, end in ends.items() if threat.restyles(end) or name in _MAY_BE_IDLE)
    stills = {name: Job("still", _trial(ends[name])) for name in doubtful}
    yield list(stills.values())
    outcomes = {name: evidence.outcomes.get(job) for name, job in stills.items()}
    idle = [name for name, outcome in outcomes.items() if outcome and not outcome[0]["changed"]]
    unseen = [name for name in idle if threat.restyles(ends[name])]
    if unseen and evidence.settings.factors is not None:
        raise UsageError(f"{unseen[0]} changed no pixel of this env. Name others with factors=.")
    return dict.fromkeys(idle, "it changed no pixel of this env")


def _trial(change: Any) -> Trial:
    return Trial(NATURAL, change)


def _factor(factor: Any, brackets: Sequence[Bracket]) -> Findings:
    directions = list(map(_direction, brackets))
    weakest = min(directions, key=lambda x: (x["rung"] or np.inf, x["suspected_at"] is None))
    ends = {name: weakest[name] for name in _ENDS}
    if weakest["rung"] is None and any(each["survives"] is None for each in directions):
        ends["survives"] = None
    return {**ends, "unit": factor.unit, "neutral": factor.neutral, "directions": directions}


def _direction(bracket: Bracket) -> Findings:
    ladder = [strength for ((_, strength),) in bracket.strengths]
    broken, survived, losses = bracket.broken, bracket.survived, bracket.evidence.loss
    seems = (x for x, y in zip(ladder, bracket.strengths, strict=True) if losses(_trial(y)) > 0.5)
    return {
        "ladder": ladder,
        "breaks_at": None if broken is None else ladder[broken],
        "survives": None if survived is None else ladder[survived],
        "suspected_at": next(seems, None) if broken is None else None,
        "rung": None if broken is None else (broken + 1) / len(ladder),
    }


def _row(evidence: Evidence, trial: Trial) -> Findings:
    arguments = dict(sorted(trial.strength))
    names = {"label": trial.label, "arguments": arguments, "sentence": Natural.describe(arguments)}
    return names | trial_summary(evidence, trial)


def prepare(context: Context, engine: Engine, gates: Sequence[Gate]) -> NaturalAudit:
    """Every mistake that can be named before the work is named here."""
    settings, env = context.settings, engine.envs.single()
    threat: Any = context.threat
    for gate in gates:
        threat.check(gate.strengths)
    ladders, left_out = threat.ladders(settings.factors), {}
    for name, strengths in ladders:
        if settings.factors is not None:
            threat.require_scene([(name, strengths[0])], env)
        elif threat.factors[name].restyle and not threat.has_scene(env):
            left_out[name] = "the env has no MuJoCo scene"
    ladders = [each for each in ladders if each.name not in left_out]
    return NaturalAudit(Evidence(context), ladders, left_out)
