"""From a natural audit's settings to its ladders, and from its evidence to its findings."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from adversarial_gym.auditing.evidence import Evidence, Steps
from adversarial_gym.auditing.findings import common_findings, trial_summary
from adversarial_gym.auditing.jobs import NATURAL, Context, Job, Trial
from adversarial_gym.auditing.natural.search import Ladder, NaturalSearch, trial_of
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.shifts.factors import Factor, find_factor

_MOST_STRENGTHS = 64
_FAIR_SHIFT = 0.2  # of the image's shorter side


def choose_ladders(context: Context, has_scene: bool) -> tuple[list[Ladder], dict[str, str]]:
    """Those that are asked for, and why any factor is left out."""
    asked, table = context.settings.factors, context.factors
    if not isinstance(asked, Mapping | list | tuple | None) or (asked is not None and not asked):
        raise UsageError(
            f'factors takes names, such as ["blur"], or strengths, such as {{"exposure": [0.7]}}, '
            f"not {asked!r}."
        )
    ladders, left_out = [], {}
    for name in table if asked is None else dict.fromkeys(asked):
        factor = find_factor(name, table)
        stated = asked[name] if isinstance(asked, Mapping) else None
        if factor.restyle and not has_scene:
            if asked is not None:
                raise UsageError(f"{name} needs a dm_control or Gymnasium MuJoCo env.")
            left_out[name] = "the env has no MuJoCo scene"
        elif stated is not None:
            ladders += _stated_ladders(factor, stated)
        else:
            most = max(1, _FAIR_SHIFT * min(context.image.shape[1:])) if name == "shift" else np.inf
            ladders += [
                Ladder(factor, [factor.check(each) for each in ladder if factor.size(each) <= most])
                for ladder in factor.ladders
            ]
    return ladders, left_out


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
    yield [Job("still", trial) for trial in shown.values()]
    stills = {name: evidence.outcomes.get(Job("still", trial)) for name, trial in shown.items()}
    findings = {
        **{"factors": ranked, "left_out": search.left_out},
        "combination": search.combination and _row(evidence, search.combination),
        "combinations_tried": search.combinations_tried,
        **common_findings(evidence),
        "rows": [_row(evidence, trial) for trial in evidence.trials()],
    }
    return findings, {
        name: each[1]["still"].numpy().tobytes() for name, each in stills.items() if each
    }


def describe(arguments: Mapping[str, Any]) -> str:
    """Such as "exposure 0.85 with 2° of rotation"."""
    phrases = {
        "rotation": "{}° of rotation",
        "shift": "a shift of {} pixels",
        "delay": "a delay of {}",
    }
    first, *others = (
        phrases.get(name, name.replace("_", " ") + " {}").format(tuple(x) if np.ndim(x) else x)
        for name, x in arguments.items()
    )
    return " with ".join([first, " and ".join(others)]) if others else first


def _stated_ladders(factor: Factor, stated: Any) -> list[Ladder]:
    one = not isinstance(stated, list | tuple | np.ndarray) or (
        np.ndim(factor.neutral) and len(stated) and not np.ndim(stated[0])
    )
    strengths = set(map(factor.check, [stated] if one else stated)) - {factor.neutral}
    if not 1 <= len(strengths) <= _MOST_STRENGTHS:
        raise UsageError(
            f"{factor.name} takes from 1 to {_MOST_STRENGTHS} strengths other than its neutral "
            f"{factor.neutral}."
        )
    return [
        Ladder(
            factor, sorted((x for x in strengths if factor.direction(x) == way), key=factor.size)
        )
        for way in sorted(set(map(factor.direction, strengths)))
    ]


def _factor(search: NaturalSearch, factor: Factor) -> dict[str, Any]:
    directions = []
    for ladder in (each for each in search.ladders if each.factor is factor):
        first, last = search.first(ladder), search.last(ladder)
        seems = [
            x
            for x, t in zip(ladder.strengths, ladder.trials, strict=True)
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
