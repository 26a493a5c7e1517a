"""An audit's outcome under any threat, and its two files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from adversarial_gym.reporting import advice, charts, tables, wording
from adversarial_gym.reporting.exports import export
from adversarial_gym.reporting.gate import BARS, Gate, lowest_return
from adversarial_gym.reporting.scales import threat_of
from adversarial_gym.runtime.pages import embed, render_page
from adversarial_gym.runtime.stored_files import PathLike, document_bytes, write_together

KIND, PAGE, DOCUMENT = "audit", "report.html", "report.json"
FAILURE = "the failure"
"""The name of the film that the page opens with."""


@dataclass(frozen=True)
class Report:
    findings: dict[str, Any] = field(repr=False)
    """What `report.json` holds. docs/audit.md lists its keys."""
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
        audit takes strengths, such as `exposure=0.7`, which apply together. With no argument, it
        is the audit's own `fail_under`. `why_not` says what is missing where it is false.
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
        return Gate.of(bars, stated).rule(self.findings).reason

    def save(self, folder: PathLike) -> None:
        """Write `report.json`, and `report.html`, which needs no other file.

        An earlier report stays until both are whole.
        """
        found = self.findings
        page = render_page(
            __package__,
            PAGE,
            found=found,
            threat=threat_of(found),
            wording=wording,
            steps=advice.next_steps(found),
            ladders=tables.ladder_cells(found),
            worst=tables.worst_table(found),
            failure=FAILURE,
            charts=charts.embedded(self._charts()),
            pictures=embed(self._pictures, "webp"),
            cells=tables.page_cells(tables.report_table(found, measures=True)),
        )
        write_together(Path(folder), {PAGE: page, DOCUMENT: document_bytes(KIND, found)})

    def export(self, file: PathLike) -> None:
        """Write every row as a `.csv`, `.md` or `.tex` table, or every chart into a `.pdf`."""
        table = [{"Agent": self.findings["victim"]} | x for x in tables.report_table(self.findings)]
        export(file, table, self._charts)

    def __str__(self) -> str:
        found = self.findings
        doubts = (f"Warning: {doubt}" for doubt in wording.doubts(found))
        why = (" ".join(wording.explain(each)) for each in found["why"][:1])
        steps = (f"Next: {step}" for step in advice.next_steps(found))
        answer = wording.headline(found), *wording.gates(found), *wording.verdict(found)
        return "\n".join([*answer, *why, *doubts, *steps, *wording.notes(found)])

    def _charts(self) -> dict[str, Figure]:
        timelines = {f"why {x['title']}": charts.draw_timeline(x) for x in self.findings["why"]}
        return charts.draw_report(self.findings) | timelines
