"""An audit's outcome under any threat, and its two files."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from adversarial_gym.reporting import charts, gate, tables, wording
from adversarial_gym.reporting.exports import export
from adversarial_gym.reporting.scales import threat_of
from adversarial_gym.runtime.pages import embed, render_page
from adversarial_gym.runtime.stored_files import PathLike, document_bytes, write_together

KIND, PAGE, DOCUMENT = "audit", "report.html", "report.json"


@dataclass(frozen=True)
class Report:
    findings: dict[str, Any] = field(repr=False)
    """What `report.json` holds. docs/audit.md lists its keys."""
    _pictures: Mapping[str, bytes] = field(repr=False)

    @property
    def worst_return(self) -> float:
        """The lowest mean return, under any attack or none."""
        return gate.lowest_return(self.findings, self.findings["rows"])

    def passes(self, least_return: float, epsilon: float | None = None, **strengths: Any) -> bool:
        """Whether the agent earns this much under every attack within ε, by default the largest.

        It is false where the evidence is missing, and `why_not` says so. A natural audit takes
        strengths in place of ε, such as `exposure=0.7`.
        """
        return self.why_not(least_return, epsilon, **strengths) is None

    def why_not(
        self, least_return: float, epsilon: float | None = None, **strengths: Any
    ) -> str | None:
        """The reason that `passes` is false, or `None`."""
        stated = strengths if epsilon is None else strengths | {"epsilon": epsilon}
        return gate.why_not(self.findings, least_return, stated)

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
        return "\n".join([*wording.verdict(found), *why, *doubts, *wording.notes(found)])

    def _charts(self) -> dict[str, Figure]:
        timelines = {f"why {x['title']}": charts.draw_timeline(x) for x in self.findings["why"]}
        return charts.draw_report(self.findings) | timelines
