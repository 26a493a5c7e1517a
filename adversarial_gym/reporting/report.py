"""An audit's outcome under any threat, and its two files."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from matplotlib.figure import Figure

from adversarial_gym.attacks.patch import PatchAttack
from adversarial_gym.reporting import advice, charts, tables, wording
from adversarial_gym.reporting.explanation import explain
from adversarial_gym.reporting.exports import export
from adversarial_gym.reporting.gate import BARS, Gate, lowest_return
from adversarial_gym.reporting.scales import ACCESSES, Findings, threat_of, widest_bracket
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.pages import embed, render_page
from adversarial_gym.runtime.stored_files import PathLike, document_bytes, write_together

KIND, PAGE, DOCUMENT = "audit", "report.html", "report.json"
FAILURE = "the failure"
"""The name of the film that the page opens with."""


@dataclass(frozen=True)
class Report:
    findings: dict[str, Any] = field(repr=False)
    """What `report.json` holds. docs/findings.md lists its keys."""
    _pictures: Mapping[str, bytes] = field(repr=False)

    @property
    def worst_return(self) -> float:
        """The lowest mean return, under any attack or none."""
        return lowest_return(self.findings)

    def passes(
        self, least_return: float | None = None, epsilon: float | None = None, **stated: Any
    ) -> bool:
        """Whether the agent is confirmed to earn this much under every attack within ε.

        ε is by default the largest. `success=`, `cost=` and `outcome=` are bars on those. A natural
        audit takes strengths, such as `exposure=0.7`, which apply together, a patch's `area=`, and
        a timed one's `share=`. With no argument, it is the audit's own `fail_under`. `why_not` says
        what is missing where it is false.
        """
        return self.why_not(least_return, epsilon, **stated) is None

    def why_not(
        self, least_return: float | None = None, epsilon: float | None = None, **stated: Any
    ) -> str | None:
        """The reason that `passes` is false, or `None`."""
        given = {"return": least_return, "epsilon": epsilon}
        stated |= {name: value for name, value in given.items() if value is not None}
        if not stated and (gates := self.findings["gates"]):
            return next(filter(None, (each["why_not"] for each in gates)), None)
        bars = {name: stated.pop(name) for name in BARS if name in stated}
        return self._reason(Gate.of(bars, stated))

    def patch(self, access: str | None = None) -> PatchAttack:
        """The smallest patch that broke the agent, or else the most harmful, to save or to reuse.

        Args:
            access: `"black_box"` or `"white_box"`. By default, the most that the agent gave.
        """
        found = self.findings.get("parts", {}).get("patch", self.findings)
        require_choice((None, *filter(found.get, ACCESSES)), access=access)
        if found["threat"] == "patch":
            bracket = found[access] if access else widest_bracket(found)
            if case := bracket["broken_by"] or next(reversed(bracket["worst"]), None):
                return _patch_of(found, case)
        raise UsageError('This report holds no patch. An audit with threat="patch" makes some.')

    def save(self, folder: PathLike) -> None:
        """Write `report.json`, and `report.html`, which needs no other file.

        An earlier report stays until both are whole.
        """
        found = self.findings
        page = render_page(
            __package__, PAGE, found=found, wording=wording, explain=explain, **self._page()
        )
        write_together(Path(folder), {PAGE: page, DOCUMENT: document_bytes(KIND, found)})

    def export(self, file: PathLike) -> None:
        """Write every row as a `.csv`, `.md` or `.tex` table, or every chart into a `.pdf`."""
        export(file, [{"Agent": self.findings["victim"]} | x for x in self._table()], self._charts)

    def __str__(self) -> str:
        found = self.findings
        steps = (f"Next: {step}" for step in advice.next_steps(found))
        answer = wording.headline(found), *wording.gates(found), *wording.verdict(found)
        return "\n".join([*answer, *self._remarks(), *steps, *wording.notes(found)])

    def _reason(self, gate: Gate) -> str | None:
        return gate.rule(self.findings).reason

    def _remarks(self) -> list[str]:
        why = (" ".join(explain(each)) for each in self.findings["why"][:1])
        return [*why, *(f"Warning: {doubt}" for doubt in wording.doubts(self.findings))]

    def _page(self) -> dict[str, Any]:
        return {"summary": None, "sections": [self._section("", advice.next_steps(self.findings))]}

    def _section(self, prefix: str, steps: Sequence[str]) -> dict[str, Any]:
        found = self.findings
        return {
            "found": found,
            "prefix": prefix,
            "threat": threat_of(found),
            "steps": steps,
            "ladders": tables.ladder_cells(found),
            "worst": tables.worst_table(found),
            "failure": FAILURE,
            "charts": charts.embedded(self._charts()),
            "pictures": embed(self._pictures, "webp"),
            "cells": tables.page_cells(tables.report_table(found, measures=True)),
        }

    def _table(self) -> list[dict[str, Any]]:
        return tables.report_table(self.findings)

    def _charts(self) -> dict[str, Figure]:
        timelines = {f"why {x['title']}": charts.draw_timeline(x) for x in self.findings["why"]}
        return charts.draw_report(self.findings) | timelines


def _patch_of(found: Findings, case: Findings) -> PatchAttack:
    named = (row for row in found["rows"] if row["label"] == case["label"])
    row = next(each for each in named if each["epsilon"] == case["attack_epsilon"])
    details = {"place": row["place"], "area": row["epsilon"], "training": {}}
    picture = torch.tensor(row["picture"], dtype=torch.uint8)
    return PatchAttack.of_stored(details, {"picture": picture})
