"""The gate: whether the agent is confirmed to keep an outcome up to some strengths."""

import math
from collections.abc import Mapping, Sequence
from numbers import Real
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from adversarial_gym.evaluation import numbers
from adversarial_gym.evaluation.statistics import ABOVE, BELOW, UNDECIDED, Margins, least_episodes
from adversarial_gym.playing.outcomes import BUILT_IN, RETURN, SUCCESS, Metric
from adversarial_gym.reporting import wording
from adversarial_gym.reporting.scales import Findings, Scale, scales_of, threat_of
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.registry import threat_with

BARS = (*BUILT_IN, "outcome")
"""What a gate can be about. The last is the user's own metric."""
_SAME = 1e-6  # strengths this close differ only in their rounding
_PLAYS_IT = ", which fail_under= would do"
_OUT_OF_REACH = 100_000  # episodes
_HARMLESS = ("seed", "episodes", "budget", "fid")  # inherited, these weaken no gate


class Ruling(NamedTuple):
    reason: str | None
    """Why it does not pass."""
    has_failed: bool = False
    """Whether no more play could change that."""
    open_rows: Sequence[tuple[Findings, float]] = ()
    """Those to play on, each with the episodes that it might need in all."""


class _Scope(NamedTuple):
    rows: list[Findings]
    """All that a gate is about."""
    vouching: list[Findings]
    """Those of them that stand for what was not played."""
    gap: str | None = None
    """What is missing."""


class Gate(NamedTuple):
    bars: Mapping[str, float]
    """The least mean of each outcome, or for a cost the most."""
    strengths: Mapping[str, Any]
    """They apply together. With none, it is about all that was played."""

    @classmethod
    def of(cls, bars: Mapping[str, Any], strengths: Mapping[str, Any]) -> "Gate":
        """From a user's arguments."""
        if not bars or set(bars) - set(BARS):
            given = f", and not {list(bars or strengths)}" if bars or strengths else ""
            raise UsageError(f"A gate takes a least return, or any of {BARS}{given}.")
        for name, bar in bars.items():
            if not isinstance(bar, Real) or math.isnan(bar):
                raise UsageError(f"The gate's {name} must be a number, not {bar!r}.")
        if not 0 <= bars.get(SUCCESS.name, 0) <= 1:
            raise UsageError(f"A success rate lies from 0 to 1, and {bars['success']} does not.")
        return cls({name: float(bar) for name, bar in bars.items()}, dict(strengths))

    def rule(self, found: Findings) -> Ruling:
        """Every row that could matter must be confirmed, so a pass errs no more than one test."""
        if found["unfinished"]:
            return Ruling("the audit is unfinished", True)
        exact, *harsher = _scopes(found, self.strengths)
        if obstacle := _obstacle(found, self.strengths):
            return Ruling(obstacle, True)
        ruling = self._rule_on(found, *exact)
        if ruling.reason and not ruling.has_failed and harsher:  # it may have passed there already
            most_played = max(harsher, key=lambda x: min(len(y["episodes"]) for y in x.vouching))
            if self._rule_on(found, *most_played).reason is None:
                return Ruling(None)
        return ruling

    def _rule_on(
        self, found: Findings, rows: list[Findings], vouching: list[Findings], gap: str | None
    ) -> Ruling:
        tests = [
            test
            for name, bar in self.bars.items()
            for test in _tests(found, rows, vouching, Metric(name), bar)
            if test.decision != ABOVE
        ]
        tests.sort(key=lambda test: (test.decision, test.mean_margin))
        if tests and tests[0].decision == BELOW:
            return Ruling(tests[0].reason, True)
        # A row that seems to fail makes the others needless.
        failing = [test for test in tests if test.mean_margin < 0]
        due = {id(x.row): (x.row, x.margins.needed(hopeful=True)) for x in failing[:1] or tests}
        reasons = (*(x.reason for x in failing), gap, *(x.reason for x in tests))
        return Ruling(next(filter(None, reasons), None), False, [] if gap else [*due.values()])


def gates_for(
    fail_under: Any, at: Any, metric: Metric, argument: str, is_stated: bool
) -> list[Gate]:
    """From `audit`'s arguments, the metric that it goes by, and its name for a strength."""
    if fail_under is None:
        if at is not None:
            raise UsageError("at= says where the gate holds, so it needs fail_under=.")
        return []
    bars = fail_under
    if not isinstance(fail_under, Mapping):
        bars = {metric.key if is_stated else RETURN.key: fail_under}
        if metric.is_rate and isinstance(fail_under, Real) and 0 < fail_under <= 1:  # type: ignore[operator]
            bars[SUCCESS.key] = fail_under  # it may have been meant for either
    places = at if isinstance(at, list | tuple) and at else [{} if at is None else at]
    return [Gate.of(bars, x if isinstance(x, Mapping) else {argument: x}) for x in places]


def for_threat(gates: Sequence[Gate], threat: str) -> list[Gate]:
    """What gates on all threats ask of one. A gate that names no strength is about each."""
    own = ({k: x for k, x in gate.strengths.items() if threat_with(k) == threat} for gate in gates)
    return [
        Gate(gate.bars, strengths)
        for gate, strengths in zip(gates, own, strict=True)
        if strengths or not gate.strengths
    ]


def lowest_return(found: Findings) -> float:
    """The lowest mean of any row, or the clean one."""
    key = "paired_mean" if found["metric"] == RETURN.name else "mean_return"
    return min([found["clean"]["mean_return"], *(row[key] for row in found["rows"])])


class _Test(NamedTuple):
    """Of one row against one bar."""

    row: Findings
    title: str
    metric: str
    bar: float
    margins: Margins
    mean_margin: float
    decision: int

    @property
    def reason(self) -> str:
        count, sign = len(self.margins.values), Metric(self.metric).sign
        mean = numbers.amount(self.metric, self.bar + sign * self.mean_margin)
        seen = f"{self.title} leaves {mean} ({numbers.episodes(count)})"
        bar = numbers.number(self.metric, self.bar)
        if self.decision == BELOW:
            return f"{seen}, which is confirmed to {'miss' if sign > 0 else 'exceed'} {bar}"
        if self.mean_margin < 0:
            return f"{seen}, which {'misses' if sign > 0 else 'exceeds'} {bar}"
        if (needed := self.margins.needed()) > _OUT_OF_REACH:
            return f"{seen}, which is too close to {bar} to be confirmed"
        missing = numbers.episodes(max(1, int(needed) - count)).replace(" ", " more ")
        return f"{seen}, and confirming {bar} takes about {missing}, which fail_under= plays"


def _tests(
    found: Findings, rows: list[Findings], vouching: list[Findings], metric: Metric, bar: float
) -> list[_Test]:
    """Of no attack, of those that vouch, and of any other that has lost half of the slack."""
    clean, floor, target = found["clean"], found["floor"], metric.sign * bar
    if metric.key == "outcome" and found["metric"] in BUILT_IN:
        raise UsageError("outcome= is about a function that was given to the audit as its metric.")
    metric.require_in([each for row in (clean, *rows) for each in row["episodes"]])

    def margins(*some: Findings | None) -> list[float]:
        return [metric.score(x) - target for row in filter(None, some) for x in row["episodes"]]

    usual = dict(zip((x["seed"] for x in clean["episodes"]), margins(clean), strict=True))
    slack = fmean(usual.values())

    def lost(row: Findings) -> float:
        own = [usual.get(x["seed"], slack) for x in row["episodes"]] if found["paired"] else [slack]
        return fmean(own) - fmean(margins(row))

    plausible = margins(clean, *rows, found.get(floor))
    if metric.is_rate:
        plausible += [0 - target, 1 - target]
    elif floor == "zero":
        plausible.append(0 - target)
    others = margins(found["random"], found["blind"], *found["rows"])
    suspects = [row for row in rows if not lost(row) < slack / 2]
    due = {id(row): row for row in (clean, *vouching, *suspects)}
    tests = []
    for row in due.values():
        work = (fmean(x[key] for x in row["episodes"]) for key in ("length", "queries_per_step"))
        test = Margins(margins(row), plausible, others, least_episodes(*work))
        mean, decision = fmean(test.values), UNDECIDED
        if row["exhaustive"] or not math.isfinite(mean):  # its mean is then no estimate
            decision = ABOVE if mean >= 0 and not math.isnan(sum(plausible)) else BELOW
        elif len(test.values) >= test.least and min(*test.values, *plausible, *others) >= 0:
            decision = ABOVE  # nothing at all has missed the bar, so there is nothing to bet on
        title = "unchanged play" if row is clean else wording.title(found, row)
        name = found["metric"] if metric.key == "outcome" else metric.name
        tests.append(_Test(row, title, name, bar, test, mean, decision or test.decide()))
    return tests


def _obstacle(found: Findings, stated: Mapping[str, Any]) -> str | None:
    if found["failures"]:
        return wording.doubts(found)[0].rstrip(".")
    if not found["has_advantage"]:
        return wording.without_skill(found)
    harmless = (*_HARMLESS, *(f"{name}s" for name in stated))
    if inherited := [x for x in found["inherited"] if x.partition("=")[0] not in harmless]:
        return f"it took {', '.join(inherited)} from its run folder, which no gate does"
    return None


def _scopes(found: Findings, stated: Mapping[str, Any]) -> list[_Scope]:
    """That of the stated strengths, and then one for each harsher that could vouch for them."""
    scales = {scale.name: scale for scale in scales_of(found)}
    for name, strength in stated.items():
        if name not in scales:
            raise UsageError(f"{name!r} was not audited. This gate takes: {', '.join(scales)}.")
        _check(found, scales[name], strength)
    if (threat := threat_of(found)).chosen:
        return _attacks_within(found, stated.get(threat.argument, found["epsilons"][-1]))
    if stated:
        return _changes_within(found, scales, stated)
    parts = [_changes_within(found, scales, {name: end})[0] for name, end in _ends(found)]
    gap = next(filter(None, (x.gap for x in parts)), None if scales else "no change was played")
    return [_Scope(list(found["rows"]), [row for each in parts for row in each.vouching], gap)]


def _attacks_within(found: Findings, epsilon: float) -> list[_Scope]:
    """A strength from this one up vouches for it, if it had the full effort."""

    def up_to(strength: float) -> list[Findings]:
        return [row for row in found["rows"] if row["epsilon"] <= strength + _SAME]

    def vouching(strength: float) -> list[Findings]:
        rows = [row for row in found["rows"] if row["epsilon"] == strength]
        # A report of an older format does not say which.
        return [row for row in rows if row["vouches"]] or [max(rows, key=lambda x: x["loss"])]

    played = [each for each in found["full_effort"] if each >= epsilon - _SAME]
    scopes = [_Scope(up_to(each), vouching(each)) for each in played]
    if played and played[0] <= epsilon + _SAME:
        return scopes
    lacking = threat_of(found).describe(epsilon)
    gap = f"the strongest attacks were not played, or did nothing, at {lacking}"
    return [_Scope(up_to(epsilon), [], gap + _PLAYS_IT * (not found.get("gates"))), *scopes]


def _changes_within(
    found: Findings, scales: Mapping[str, Scale], stated: Mapping[str, Any]
) -> list[_Scope]:
    """A row that has all of these changes, each at least as harsh, vouches for them."""
    wanted = {name: x for name, x in stated.items() if scales[name].size(x)}

    def covers(harsher: Mapping[str, Any], milder: Mapping[str, Any]) -> bool:
        return all(
            name in harsher
            and scales[name].direction(harsher[name]) == scales[name].direction(strength)
            and scales[name].size(harsher[name]) >= scales[name].size(strength) - _SAME
            for name, strength in milder.items()
        )

    def vouches(own: Mapping[str, Any]) -> bool:
        # A larger shift may be milder: it can fit a stride, or a scene's grid.
        exact = (np.allclose(own[name], x) for name, x in wanted.items() if np.ndim(x))
        return set(own) == set(wanted) and covers(own, wanted) and all(exact)

    vouching = [row for row in found["rows"] if vouches(row["arguments"])]
    vouching.sort(key=lambda row: sum(scales[k].size(x) for k, x in row["arguments"].items()))

    def up_to(bound: Mapping[str, Any]) -> list[Findings]:
        return [row for row in found["rows"] if covers(bound, row["arguments"])]

    scopes = [_Scope(up_to(row["arguments"]), [row]) for row in vouching]
    if vouching and covers(wanted, vouching[0]["arguments"]):
        return scopes
    gap = wanted and f"{threat_of(found).describe(wanted)} was not played{_PLAYS_IT}"
    return [_Scope(up_to(wanted), [], gap or None), *scopes]


def _ends(found: Findings) -> list[tuple[str, Any]]:
    if "epsilons" in found:
        return [(threat_of(found).argument, found["epsilons"][-1])]
    factors = found["factors"].items()
    return [(name, x["ladder"][-1]) for name, each in factors for x in each["directions"]]


def _check(found: Findings, scale: Scale, strength: Any) -> None:
    is_numeric = all(isinstance(each, Real) for each in np.ravel(strength))
    fits = is_numeric and np.shape(strength) == np.shape(scale.neutral)
    if not fits or (scale.threat.chosen and not 0 < strength < scale.threat.ceiling):
        example = scale.describe(dict(_ends(found))[scale.name])
        raise UsageError(f"The gate takes a strength such as {example}, not {strength!r}.")
