"""The report of a natural audit: the factors ranked, weakest point first."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from adversarial_gym.reporting import wording
from adversarial_gym.reporting.charts import baseline_axes, finish
from adversarial_gym.reporting.report import Report
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.natural.ladders import describe


@dataclass(frozen=True)
class NaturalReport(Report):
    _template, _heading = "natural.html", "Change"

    def why_not(
        self, least_return: float, epsilon: float | None = None, **strengths: Any
    ) -> str | None:
        """For each stated strength alone, or else for all that was played."""
        if epsilon is not None:
            raise UsageError(
                "A natural audit has no epsilon. State strengths, such as exposure=0.7."
            )
        rows, lacking = ([] if strengths else self.findings["rows"]), []
        for name, strength in strengths.items():
            if np.array_equal(strength, self.findings["factors"].get(name, {}).get("neutral")):
                continue
            covering = self._covering(name, strength)
            rows += covering
            lacking += [] if covering else [describe({name: strength})]
        for name, found in {} if strengths else self.findings["factors"].items():
            ends = (each["ladder"][-1] for each in found["directions"])
            lacking += [describe({name: end}) for end in ends if not self._covering(name, end)]
        if reason := self._missing(least_return, rows):
            return reason
        if lacking or not (rows or strengths):
            return f"{lacking[0] if lacking else 'a change'} was not played"
        return None

    def _covering(self, name: str, strength: Any) -> list[dict[str, Any]]:
        """The rows in its direction, up to the first that is at least as harsh."""
        if name not in self.findings["factors"]:
            known = ", ".join(self.findings["factors"])
            raise UsageError(f"{name!r} was not audited. These were: {known}.")
        neutral = self.findings["factors"][name]["neutral"]
        if np.shape(strength) != np.shape(neutral) or isinstance(strength, str):
            raise UsageError(f"{name} takes a strength like {neutral}, not {strength!r}.")
        wanted, rows = np.subtract(strength, neutral), []
        for row in self._rows_of(name):
            offset = np.subtract(row["arguments"][name], neutral)
            if np.array_equal(np.sign(offset), np.sign(wanted)):
                rows.append(row)
                # A larger shift can be the milder one: it may fit a stride, or a grid in the scene.
                harsher = name != "shift" and (np.abs(offset) > np.abs(wanted)).all()
                if harsher or np.allclose(offset, wanted):
                    return rows
        return []

    def _rows_of(self, name: str) -> list[dict[str, Any]]:
        neutral = self.findings["factors"][name]["neutral"]
        rows = (row for row in self.findings["rows"] if list(row["arguments"]) == [name])
        return sorted(
            rows, key=lambda row: np.abs(np.subtract(row["arguments"][name], neutral)).sum()
        )

    def _verdict(self) -> list[str]:
        found, factors = self.findings, self.findings["factors"]
        broken = [
            describe({name: each["breaks_at"]}) for name, each in factors.items() if each["rung"]
        ]
        failed = {
            word.partition("=")[0] for each in found["failures"] for word in each["label"].split()
        }
        open_ = {k: x["suspected_at"] for k, x in factors.items() if not (x["rung"] or k in failed)}
        lines = [
            f"Half of the agent's advantage is lost, weakest point first, at: {'; '.join(broken)}."
            if broken
            else "No single natural change was confirmed to take half of the agent's advantage."
        ]
        if suspected := [describe({name: x}) for name, x in open_.items() if x is not None]:
            lines.append(f"Undecided: {'; '.join(suspected)}. {wording.more_budget(found)}")
        if standing := [
            f"{name} ({_ends(factors[name])})" for name, x in open_.items() if x is None
        ]:
            lines.append(
                f"No break was found up to the ends of these ladders: {'; '.join(standing)}."
            )
        if combination := found["combination"]:
            arguments = ", ".join(
                f"{k}={tuple(x) if np.ndim(x) else x}" for k, x in combination["arguments"].items()
            )
            lines.append(
                f"Though each seemed harmless alone, {combination['sentence']} breaks it, leaving "
                f"{combination['paired_mean']:.4g}. Replay it with "
                f"NaturalShiftWrapper(env, {arguments})."
            )
        elif found["combinations_tried"]:
            lines.append(f"No break was found among {found['combinations_tried']} combinations.")
        lines = (
            lines
            if found["has_advantage"]
            else ["No verdict: the agent has no clear advantage to lose."]
        )
        images = " and ".join(found["attacked"])
        threat = f"Threat model (natural): each frame of {images} changes once, at the camera."
        return [*lines, threat, wording.baselines(found)]

    def _title(self, row: dict[str, Any]) -> str:
        return row["sentence"]

    _name = _title

    def _strength(self, row: dict[str, Any]) -> dict[str, Any]:
        return {}

    def _notes(self) -> list[str]:
        reasons: dict[str, list[str]] = {}
        for name, reason in self.findings["left_out"].items():
            reasons.setdefault(reason, []).append(name)
        left_out = (f"Left out, since {why}: {', '.join(names)}." for why, names in reasons.items())
        ends = "Each ladder ends where the task would be unfair to anyone."
        return [ends, *left_out, *wording.notes(self.findings)]

    def _charts(self) -> dict[str, Figure]:
        charts = {}
        for name, found in self.findings["factors"].items():
            axes = baseline_axes(self.findings, (4.2, 3))
            for direction in found["directions"]:
                rows = [
                    row
                    for row in self._rows_of(name)
                    if row["arguments"][name] in direction["ladder"]
                ]
                strengths = [found["neutral"], *(row["arguments"][name] for row in rows)]
                means = [self.findings["clean"]["mean"], *(row["paired_mean"] for row in rows)]
                label = f"to {tuple(direction['ladder'][-1])}" if np.ndim(strengths[0]) else None
                axes.plot([np.sum(each) for each in strengths], means, marker="o", label=label)
            charts[name] = finish(axes, f"{name}, {found['unit']}")
        return charts


def _ends(found: Mapping[str, Any]) -> str:
    ends = (each["ladder"][-1] for each in found["directions"])
    return ", ".join(str(tuple(end) if np.ndim(end) else end) for end in ends)
