"""One report on all threats, made of a report on each, the weakest point first."""

import json
import math
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from adversarial_gym.reporting import advice, wording
from adversarial_gym.reporting.gate import Gate, for_threat
from adversarial_gym.reporting.report import Report
from adversarial_gym.reporting.scales import Findings, broken_beyond, threat_of, widest_bracket
from adversarial_gym.runtime.stored_files import to_json

_SHARED = ("metric", "clean", "threshold", "has_advantage")


class CombinedReport(Report):
    @property
    def parts(self) -> dict[str, Report]:
        """The report on each threat, by its name."""
        reports = {}
        for name, found in self.findings["parts"].items():
            own = {k: x for k, x in self._pictures.items() if k.startswith(_prefix(name))}
            pictures = {k.removeprefix(_prefix(name)): x for k, x in own.items()}
            reports[name] = Report(found | {"victim": self.findings["victim"]}, pictures)
        return reports

    @property
    def worst_return(self) -> float:
        return min(part.worst_return for part in self.parts.values())

    def __str__(self) -> str:
        summary, lines, said = self._summary(), list[str](), set[str]()
        for name, part in self.parts.items():
            found = part.findings
            told = [*wording.verdict(found), *part._remarks(), *wording.notes(found)]
            lines += ["", f"Threat: {name}", *(line for line in told if line not in said)]
            said.update(told)
        ranking = (f"{n}. {k}: {x}" for n, (k, x) in enumerate(summary["threats"].items(), 1))
        steps = (f"Next: {step}" for step in summary["steps"])
        return "\n".join([summary["headline"], *summary["gates"], *ranking, *steps, *lines])

    def _reason(self, gate: Gate) -> str | None:
        reasons = (
            (name, part._reason(own))
            for name, part in self.parts.items()
            for own in for_threat([gate], name)
        )
        return next((f"{why} ({name})" for name, why in list(reasons) if why), None)

    def _summary(self) -> dict[str, Any]:
        parts = self.findings["parts"]
        threats = {name: wording.headline(found) for name, found in parts.items()}
        weakest, found = next(iter(parts.items()))
        headline = "No threat was confirmed to break the agent."
        if _height(found) < math.inf:
            headline = f"The weakest point is under the {weakest} threat. {threats[weakest]}"
        elif not any(each["has_advantage"] or each["unfinished"] for each in parts.values()):
            headline = threats[weakest]
        steps = dict.fromkeys(step for each in parts.values() for step in advice.next_steps(each))
        return {
            "headline": "Unfinished. " * bool(self.findings["unfinished"]) + headline,
            "gates": [f"{k}: {line}" for k, each in parts.items() for line in wording.gates(each)],
            "threats": threats,
            "steps": [step for step in steps if step != advice.OTHER_THREATS],
        }

    def _page(self) -> dict[str, Any]:
        sections = [part._section(_prefix(name), ()) for name, part in self.parts.items()]
        return {"summary": self._summary(), "sections": sections}

    def _table(self) -> list[dict[str, Any]]:
        table = []
        for name, part in self.parts.items():
            unit = threat_of(part.findings).column[0]
            for row in part._table():
                line = {"Threat": name, "Attack": row.pop("Attack", None) or row.pop("Change")}
                line |= {"Unit": unit if unit in row else None, "Strength": row.pop(unit, None)}
                table.append(line | row)
        return table

    def _charts(self) -> dict[str, Figure]:
        parts = self.parts.items()
        return {_prefix(k) + name: x for k, part in parts for name, x in part._charts().items()}


def combine(reports: Mapping[str, Report], about: Findings, gates: Sequence[Gate]) -> Report:
    """`about` says what the whole audit was of, and what it spent."""
    ranked = sorted(reports.items(), key=lambda each: _height(each[1].findings))
    parts, first = {name: x.findings for name, x in ranked}, next(iter(reports.values())).findings
    found = {**about, **{name: first[name] for name in _SHARED}, "parts": parts, "gates": []}
    found["unfinished"] = next(filter(None, (each["unfinished"] for each in parts.values())), None)
    pictures = {_prefix(k) + name: x for k, each in ranked for name, x in each._pictures.items()}
    report = CombinedReport(json.loads(to_json(found)), pictures)
    asked = [gate._asdict() | {"why_not": report._reason(gate)} for gate in gates]
    report.findings["gates"] = json.loads(to_json(asked))
    return report


def _height(found: Findings) -> float:
    """How far up its threat's usual ladder the mildest break lies."""
    if (threat := threat_of(found)).chosen:
        if not (case := widest_bracket(found)["broken_by"] or broken_beyond(found)):
            return math.inf
        foot = threat.usual[0] / 2
        return math.log(case["attack_epsilon"] / foot, threat.usual[-1] / foot)
    rungs = [factor["rung"] for factor in found["factors"].values() if factor["rung"]]
    return min(rungs, default=1 if found["combination"] else math.inf)


def _prefix(threat: str) -> str:
    return f"{threat}: "
