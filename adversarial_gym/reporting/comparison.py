"""`compare`: several reports on one page."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.figure import Figure

from adversarial_gym.reporting import charts
from adversarial_gym.reporting.exports import Table, export
from adversarial_gym.reporting.loading import load_report
from adversarial_gym.reporting.pairing import pair_findings
from adversarial_gym.reporting.report import Report
from adversarial_gym.reporting.wording import ACCESSES
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.pages import embed, render_page
from adversarial_gym.runtime.stored_files import PathLike, document_bytes, to_json, write_together
from adversarial_gym.threats.linf import levels
from adversarial_gym.threats.natural.ladders import describe

KIND, PAGE, DOCUMENT = "comparison", "comparison.html", "comparison.json"
_MOST_REPORTS = 100
_SURE = {"higher": "Confirmed higher", "lower": "Confirmed lower", None: "Not confirmed"}


def compare(reports: Mapping[Any, Report | PathLike]) -> "Comparison":
    """Reports, or their folders, by the names to show. Each is set against the first."""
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
    return Comparison(json.loads(to_json(pair_findings(findings))))


@dataclass(frozen=True)
class Comparison:
    findings: dict[str, Any] = field(repr=False)
    """What `comparison.json` holds. docs/comparing.md lists its keys."""

    def save(self, folder: PathLike) -> None:
        """Write `comparison.json`, and `comparison.html`, which needs no other file."""
        drawn = {name: charts.to_png(each) for name, each in self._charts().items()}
        values = {"verdicts": self._verdicts(), "doubts": self._doubts(), "table": self._table()}
        page = render_page(__package__, PAGE, charts=embed(drawn, "png"), **values, **self.findings)
        write_together(Path(folder), {PAGE: page, DOCUMENT: document_bytes(KIND, self.findings)})

    def export(self, file: PathLike) -> None:
        """Write its table as `.csv`, `.md` or `.tex`, or its charts into a `.pdf`."""
        export(file, self._table(), self._charts)

    def __str__(self) -> str:
        lines = [f"{name}: {verdict}" for name, verdict in self._verdicts().items()]
        lines += [
            f"{each['agent']} against {self.findings['baseline']}, {each['condition']}: "
            f"{each['mean']:+.4g} ({each['interval'][0]:.4g} to {each['interval'][1]:.4g}), "
            f"over {each['pairs']} seeds. {_SURE[each['confirmed']]}."
            for each in self.findings["differences"]
            if each["interval"]
        ]
        return "\n".join([*lines, *(f"Warning: {doubt}" for doubt in self._doubts())])

    def _verdicts(self) -> dict[str, str]:
        return {name: _verdict(agent) for name, agent in self.findings["agents"].items()}

    def _doubts(self) -> list[str]:
        baseline, agents = self.findings["baseline"], self.findings["agents"]
        mismatches = [
            f"{each['agent']} and {baseline} differ in {each['setting']} ({each['value']} against "
            f"{each['baseline']}), so "
            + (
                "their returns are not compared."
                if each["withholds"]
                else "they were not tested alike."
            )
            for each in self.findings["incomparable"]
        ]
        own = [
            f"{name}: {doubt}"
            for name, agent in agents.items()
            for doubt in (*(f"{x['label']} failed." for x in agent["failures"]), *agent["warnings"])
        ]
        return [*mismatches, *own]

    def _table(self) -> Table:
        found, table = self.findings, []
        differences = {(each["agent"], each["condition"]): each for each in found["differences"]}
        for name, agent in found["agents"].items():
            unlike = [each["setting"] for each in found["incomparable"] if each["agent"] == name]
            for row in agent["rows"]:
                paired = differences.get((name, row["condition"]), {})
                low, high = paired.get("interval") or (None, None)
                table.append(
                    {"Agent": name, "Condition": row["condition"], "Attack": row.get("attack")}
                    | {"Verdict": row.get("verdict"), "Mean": row["mean"]}
                    | dict(zip(("Low", "High"), row["interval"] or (None, None), strict=True))
                    | {"Episodes": len(row["returns"]), "Difference": paired.get("mean")}
                    | {"Difference low": low, "Difference high": high, "Pairs": paired.get("pairs")}
                    | {"Confirmed": paired.get("confirmed")}
                    | ({"Differs in": ", ".join(unlike)} if found["incomparable"] else {})
                )
        return table

    def _charts(self) -> dict[str, Figure]:
        agents = self.findings["agents"]
        colours = dict(zip(agents, cycle(colormaps["tab10"](range(10)))))
        factors = {
            name: each for agent in agents.values() for name, each in agent["factors"].items()
        }
        figures = {}
        if any(agent[access] for agent in agents.values() for access in ACCESSES):
            figures["The worst return within each ε"] = _against_epsilon(agents, colours)
        for name, factor in factors.items():
            figures[f"Return against {name}"] = _against_factor(agents, colours, name, factor)
        return figures


def _verdict(agent: Mapping[str, Any]) -> str:
    clean = f"earns {agent['rows'][0]['mean']:.4g} unchanged."
    if not agent["has_advantage"]:
        return f"{clean} It has no clear advantage over a random policy, so there is no verdict."
    if agent["factors"]:
        broken = {
            k: x["breaks_at"] for k, x in agent["factors"].items() if x["breaks_at"] is not None
        }
        named = "; ".join(describe({name: strength}) for name, strength in broken.items())
        if not broken:
            return f"{clean} No single change was confirmed to break it."
        return f"{clean} It breaks at: {named}."
    sentences = [clean]
    for access in reversed(ACCESSES):
        if bracket := agent[access]:
            words = (("survives", bracket["survives"]), ("breaks at", bracket["breaks_at"]))
            ends = " and ".join(f"{word} {levels(end)}" for word, end in words if end)
            sentences.append(f"{access.replace('_', '-').capitalize()}: {ends or 'undecided'}.")
    return " ".join(sentences)


def _against_epsilon(agents: Mapping[str, Any], colours: Mapping[str, Any]) -> Figure:
    """Each under the most access that it gave, with its clean return as a thin line."""
    axes, epsilons = charts.blank_axes((5.4, 4)), []
    for name, agent in agents.items():
        access = "white_box" if agent["white_box"] else "black_box"
        if rows := [row for row in agent["rows"] if row.get("access") == access]:
            across, colour = [255 * row["epsilon"] for row in rows], colours[name]
            label = f"{name} ({access.replace('_', '-')})"
            axes.plot(across, [row["mean"] for row in rows], "o-", color=colour, label=label)
            low, high = zip(*(row["interval"] for row in rows), strict=True)
            axes.fill_between(across, low, high, color=colour, alpha=0.15, linewidth=0)
            axes.axhline(agent["rows"][0]["mean"], color=colour, linewidth=0.6, linestyle="--")
            epsilons += [row["epsilon"] for row in rows]
    axes.plot([], [], "--", color="grey", linewidth=0.6, label="unattacked")
    charts.mark_epsilons(axes, epsilons)
    return charts.finish(axes, charts.EPSILON_AXIS, "Worst mean return")


def _against_factor(
    agents: Mapping[str, Any], colours: Mapping[str, Any], factor: str, about: Mapping[str, Any]
) -> Figure:
    axes = charts.blank_axes((4.2, 3))
    for name, agent in agents.items():
        rows = [row for row in agent["rows"] if list(row.get("arguments", ())) == [factor]]
        points = [(np.sum(row["arguments"][factor]), row["mean"]) for row in rows]
        points = sorted([(np.sum(about["neutral"]), agent["rows"][0]["mean"]), *points])
        style = "o" if np.ndim(about["neutral"]) else "o-"  # a shift has four directions
        if rows:
            axes.plot(*zip(*points, strict=True), style, color=colours[name], label=name)
    return charts.finish(axes, f"{factor}, {about['unit']}")
