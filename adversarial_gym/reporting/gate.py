"""The gate: whether the agent keeps a return up to some strengths."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import Any

import numpy as np

from adversarial_gym.reporting import wording
from adversarial_gym.reporting.scales import Findings, Scale, scales_of
from adversarial_gym.runtime.errors import UsageError

_SAME = 1e-6  # strengths this close differ only in their rounding


def why_not(found: Findings, least_return: float, stated: Mapping[str, Any]) -> str | None:
    """It is about each stated strength alone, or else about all that was played."""
    if not isinstance(least_return, Real) or math.isnan(least_return):
        raise UsageError(f"The least return must be a number, not {least_return!r}.")
    scales = {scale.name: scale for scale in scales_of(found)}
    rows, gaps = [] if stated else list(found["rows"]), []
    for name, strength in stated.items() or _ends(found):
        if name not in scales:
            raise UsageError(f"{name!r} was not audited. This gate takes: {', '.join(scales)}.")
        _check(found, scales[name], strength)
        within, gap = _within(found, scales[name], strength)
        rows += within
        gaps += [gap] if gap else []
    if found["failures"]:
        return wording.doubts(found)[0].rstrip(".")
    if not found["has_advantage"]:
        return "the agent is not clearly better than a random policy"
    if (lowest := lowest_return(found, rows)) < least_return:
        worst = (wording.title(found, row) for row in rows if row["paired_mean"] == lowest)
        return f"the worst return is {lowest:.4g}, under {next(worst, 'no attack')}"
    return next(iter(gaps), None if scales else "a change was not played")


def lowest_return(found: Findings, rows: list[Findings]) -> float:
    """The lowest mean of these rows and the clean one."""
    return min([found["clean"]["mean"], *(row["paired_mean"] for row in rows)])


def _ends(found: Findings) -> list[tuple[str, Any]]:
    if "epsilons" in found:
        return [("epsilon", found["epsilons"][-1])]
    factors = found["factors"].items()
    return [(name, x["ladder"][-1]) for name, each in factors for x in each["directions"]]


def _check(found: Findings, scale: Scale, strength: Any) -> None:
    numbers = all(isinstance(each, Real) for each in np.ravel(strength))
    fits = numbers and np.shape(strength) == np.shape(scale.neutral)
    if not fits or (scale.threat.chosen and not 0 < strength < scale.threat.ceiling):
        example = scale.describe(dict(_ends(found))[scale.name])
        raise UsageError(f"The gate takes a strength such as {example}, not {strength!r}.")


def _within(found: Findings, scale: Scale, strength: Any) -> tuple[list[Findings], str | None]:
    """The rows up to the first strength that vouches for this one, and what is missing."""
    rungs = scale.ladders(found["rows"]).get(scale.direction(strength), [])
    wanted, played = scale.size(strength), found.get("full_effort", [x for x, _ in rungs])
    if np.ndim(strength):  # a larger shift may be milder: it can fit a stride, or a scene's grid
        played = [each for each in played if np.allclose(each, strength)]
    vouching = [size for size in map(scale.size, played) if size >= wanted - _SAME]
    rows = [row for x, row in rungs if scale.size(x) <= min(vouching, default=wanted) + _SAME]
    if vouching or not wanted:
        return rows, None
    lacking = scale.describe(strength)
    if scale.threat.chosen:
        return rows, f"the strongest attack was not played, or did nothing, at {lacking} or more"
    return rows, f"{lacking} was not played"
