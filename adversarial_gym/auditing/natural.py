"""The audit of natural changes: a bracket for each direction of each factor, and their findings."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from adversarial_gym.auditing.bracket import Bracket
from adversarial_gym.auditing.combinations import Combinations
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.findings import Findings, common_findings, illustrate, trial_summary
from adversarial_gym.auditing.plan import Plan
from adversarial_gym.auditing.trials import Job, Steps, Trial, together
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.threats.natural.factors import NATURAL
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.threat import Ladder

_ENDS = ("breaks_at", "survives", "suspected_at", "rung")


def audit_naturally(
    evidence: Evidence, ladders: Sequence[Ladder], left_out: Mapping[str, str]
) -> Steps[tuple[Findings, dict[str, bytes]]]:
    """The findings, and a picture of each factor at its break, or else at its ladder's end."""
    threat: Any = evidence.context.threat
    yield from evidence.begin()
    evidence.raise_limits(TUNING.natural_budget)
    left_out = {**left_out, **(yield from _idle_factors(evidence, threat, ladders))}
    factors, plan = dict[str, list[Bracket]](), _plan(evidence)
    for name, strengths in (each for each in ladders if each.name not in left_out):
        changes = [((name, each),) for each in strengths]
        factors.setdefault(name, []).append(Bracket(changes, plan, evidence))
    brackets, combination, tried = [x for each in factors.values() for x in each], None, 0
    if (yield from evidence.confirm_advantage()) and brackets:
        if isinstance(evidence.settings.factors, Mapping):  # each stated strength is played
            yield from evidence.look(_trial(each) for x in brackets for each in x.strengths)
        yield from together(map(_search, factors.values()))
        combination = yield from (combinations := Combinations(brackets)).search()
        tried = combinations.tried

    found = {name: _factor(threat.factors[name], each) for name, each in factors.items()}
    ranked = dict(sorted(found.items(), key=lambda each: each[1]["rung"] or np.inf))
    shown = {
        name: _trial(((name, x["breaks_at"] if x["rung"] else x["directions"][0]["ladder"][-1]),))
        for name, x in ranked.items()
    }
    # Under a change to the scene there is no clean frame to ask the agent about.
    breaks = [x for k, x in shown.items() if ranked[k]["rung"] and not threat.restyles(x.strength)]
    shown |= {"combination": combination} if combination else {}
    stills = {name: Job("still", trial) for name, trial in shown.items()}
    broken = {threat.describe(trial.strength): trial for trial in breaks[:1]}
    why, pictures = yield from illustrate(evidence, stills, broken)
    findings: Findings = {"factors": ranked, "left_out": left_out, "combinations_tried": tried}
    findings["combination"] = combination and _row(evidence, combination)
    findings["rows"] = [_row(evidence, trial) for trial in evidence.trials()]
    return {**findings, **common_findings(evidence), "why": why}, pictures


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
    doubtful = (
        name for name, end in ends.items() if threat.restyles(end) or name == "white_balance"
    )
    stills = {name: Job("still", _trial(ends[name])) for name in doubtful}
    yield list(stills.values())
    outcomes = {name: evidence.outcomes.get(job) for name, job in stills.items()}
    idle = (name for name, outcome in outcomes.items() if outcome and not outcome[0]["changed"])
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
