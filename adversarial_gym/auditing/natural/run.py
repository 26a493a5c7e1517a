"""From a natural audit's evidence to its findings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adversarial_gym.auditing.evidence import Evidence, Steps
from adversarial_gym.auditing.findings import common_findings, illustrate, trial_summary
from adversarial_gym.auditing.jobs import Job, Trial
from adversarial_gym.auditing.natural.search import NaturalSearch, trial_of, trials_of
from adversarial_gym.threats.natural.factors import NATURAL, Factor
from adversarial_gym.threats.natural.ladders import Ladder, describe


def audit_naturally(
    evidence: Evidence, ladders: list[Ladder], left_out: Mapping[str, str]
) -> Steps[tuple[dict[str, Any], dict[str, bytes]]]:
    """The findings, and a picture of each factor at its break, or else at its ladder's end."""
    search = NaturalSearch(evidence, ladders, left_out)
    yield from search.steps()
    factors = {name: _factor(search, factor) for name, factor in search.factors.items()}
    ranked = dict(sorted(factors.items(), key=lambda each: each[1]["rung"] or np.inf))
    shown = {
        name: trial_of(
            [(name, found["breaks_at"] if found["rung"] else found["directions"][0]["ladder"][-1])]
        )
        for name, found in ranked.items()
    }
    if search.combination is not None:
        shown["combination"] = search.combination
    # Under a change to the scene there is no clean frame to ask the agent about.
    breaks = [shown[k] for k, x in ranked.items() if x["rung"] and not search.factors[k].restyle]
    broken = {describe(dict(trial.options)): trial for trial in breaks[:1]}
    stills = {name: Job("still", trial) for name, trial in shown.items()}
    why, pictures = yield from illustrate(evidence, stills, broken)
    findings = {
        **{"factors": ranked, "left_out": search.left_out},
        "combination": search.combination and _row(evidence, search.combination),
        "combinations_tried": search.combinations_tried,
        **common_findings(evidence),
        "rows": [_row(evidence, trial) for trial in evidence.trials()],
    }
    return {**findings, "why": why}, pictures


def _factor(search: NaturalSearch, factor: Factor) -> dict[str, Any]:
    directions = []
    for ladder in (each for each in search.ladders if each.factor is factor):
        first, last = search.first(ladder), search.last(ladder)
        seems = [
            x
            for x, t in zip(ladder.strengths, trials_of(ladder), strict=True)
            if search.evidence.loss(t) > 0.5
        ]
        directions.append(
            {
                "ladder": list(ladder.strengths),
                "breaks_at": None if first is None else ladder.strengths[first],
                "survives": None if last is None else ladder.strengths[last],
                "suspected_at": next(iter(seems), None) if first is None else None,
                "rung": None if first is None else (first + 1) / len(ladder.strengths),
            }
        )
    weakest = min(
        directions, key=lambda each: (each["rung"] or np.inf, each["suspected_at"] is None)
    )
    ends = {name: weakest[name] for name in ("breaks_at", "survives", "suspected_at", "rung")}
    if weakest["rung"] is None and any(each["survives"] is None for each in directions):
        ends["survives"] = None
    return {**ends, "unit": factor.unit, "neutral": factor.neutral, "directions": directions}


def _row(evidence: Evidence, trial: Trial) -> dict[str, Any]:
    assert trial.attack == NATURAL
    arguments = dict(trial.options)
    return {
        "label": trial.label,
        "arguments": arguments,
        "sentence": describe(arguments),
        **trial_summary(evidence, trial),
    }
