"""`compare`: several reports on one page."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from adversarial_gym.evaluation.numbers import number
from adversarial_gym.reporting import charts, tables, wording
from adversarial_gym.reporting.exports import export
from adversarial_gym.reporting.loading import load_report
from adversarial_gym.reporting.pairing import pair_findings
from adversarial_gym.reporting.report import Report
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.pages import render_page
from adversarial_gym.runtime.stored_files import PathLike, document_bytes, to_json, write_together

KIND, PAGE, DOCUMENT = "comparison", "comparison.html", "comparison.json"
_MOST_REPORTS = 100
_SURE = {"higher": "Confirmed higher", "lower": "Confirmed lower", None: "Not confirmed"}


def compare(reports: Mapping[Any, Report | PathLike]) -> "Comparison":
    """Say where one agent is confirmed to stand more than another.

    Args:
        reports: Reports, or their folders, by the names to show. Each is set against the first.
    """
    if not isinstance(reports, Mapping) or not 2 <= len(reports) <= _MOST_REPORTS:
        raise UsageError(
            f'compare takes a dict of 2 to {_MOST_REPORTS} reports, such as {{"before": report, '
            '"after": "report-folder"}.'
        )
    findings = {
        str(name): (each if isinstance(each, Report) else load_report(each)).findings
        for name, each in reports.items()
    }
    if len(findings) < len(reports):
        raise UsageError(f"Two of these names read the same: {list(reports)}.")
    if not any("parts" in found for found in findings.values()):
        return Comparison(_paired(findings))
    parts = {name: x.get("parts") or {x["threat"]: x} for name, x in findings.items()}
    first = next(iter(parts.values()))
    if not (shared := [x for x in first if all(x in each for each in parts.values())]):
        raise UsageError("These reports have no threat in common.")
    paired = {x: _paired({name: each[x] for name, each in parts.items()}) for x in shared}
    return Comparison({"baseline": next(iter(parts)), "parts": paired})


def _paired(findings: Mapping[str, Any]) -> dict[str, Any]:
    if empty := [name for name, found in findings.items() if not found["clean"]["episodes"]]:
        raise UsageError(f"The audit of {empty[0]!r} was stopped before any episode had ended.")
    return json.loads(to_json(pair_findings(findings)))


def as_comparison(stored: dict[str, Any]) -> "Comparison":
    """From a `comparison.json` of any format. Format 2 paired all episodes, and went by returns."""
    if "parts" in stored:
        return Comparison(stored)
    usual = {"metric": "return", "unfinished": False}
    agents = {name: usual | agent for name, agent in stored["agents"].items()}
    return Comparison({"unpaired": []} | stored | {"agents": agents})


@dataclass(frozen=True)
class Comparison:
    findings: dict[str, Any] = field(repr=False)
    """What `comparison.json` holds. docs/comparing.md lists its keys."""

    def save(self, folder: PathLike) -> None:
        """Write `comparison.json`, and `comparison.html`, which needs no other file."""
        found = self.findings
        sections = [
            {
                "threat": threat,
                "verdicts": part._verdicts(),
                "doubts": part._doubts(),
                "charts": charts.embedded(part._charts()),
                "cells": tables.page_cells(tables.comparison_table(part.findings)),
            }
            for threat, part in self._parts().items()
        ]
        page = render_page(__package__, PAGE, baseline=found["baseline"], sections=sections)
        write_together(Path(folder), {PAGE: page, DOCUMENT: document_bytes(KIND, found)})

    def export(self, file: PathLike) -> None:
        """Write its table as `.csv`, `.md` or `.tex`, or its charts into a `.pdf`."""
        table = [
            {"Threat": threat, **row} if threat else row
            for threat, part in self._parts().items()
            for row in tables.comparison_table(part.findings)
        ]
        export(file, table, self._charts)

    def __str__(self) -> str:
        parts = self._parts().items()
        return "\n\n".join(f"Threat: {name}\n" * bool(name) + x._text() for name, x in parts)

    def _parts(self) -> dict[str, "Comparison"]:
        """By their threats, if it is of reports on all."""
        parts = self.findings.get("parts", {"": self.findings})
        return {threat: Comparison(found) for threat, found in parts.items()}

    def _charts(self) -> dict[str, Figure]:
        drawn = (charts.draw_comparison(x.findings["agents"]) for x in self._parts().values())
        return {name: figure for each in drawn for name, figure in each.items()}

    def _text(self) -> str:
        found, lines = self.findings, self._verdicts()
        for each in (each for each in found["differences"] if each["pairs"] > 1):
            metric = found["agents"][each["agent"]]["metric"]
            ends = " to ".join(number(metric, end) for end in each["interval"] or ())
            counted = "unpaired episodes of each" if each["agent"] in found["unpaired"] else "seeds"
            lines.append(
                f"{each['agent']} against {found['baseline']}, {each['condition']}: "
                f"{'+' * (each['mean'] >= 0)}{number(metric, each['mean'])} in {metric}"
                f"{f' ({ends})' if ends else ''}, over {each['pairs']} {counted}. "
                f"{_SURE[each['confirmed']]}."
            )
        return "\n".join([*lines, *(f"Warning: {doubt}" for doubt in self._doubts())])

    def _verdicts(self) -> list[str]:
        return [f"{k}: {wording.brief_verdict(x)}" for k, x in self.findings["agents"].items()]

    def _doubts(self) -> list[str]:
        found, baseline, lines = self.findings, self.findings["baseline"], []
        for each in found["incomparable"]:
            result = (
                "their results are not compared"
                if each["withholds"]
                else "they were not tested alike"
            )
            lines.append(
                f"{each['agent']} and {baseline} differ in {each['setting']} ({each['value']} "
                f"against {each['baseline']}), so {result}."
            )
        lines += [
            f"The differences of {name} from {baseline} are not paired: one seed did not give "
            "their episodes the same start."
            for name in found["unpaired"]
        ]
        for name, agent in found["agents"].items():
            lines += [f"{name}: {doubt}" for doubt in wording.doubts(agent)]
        return lines
