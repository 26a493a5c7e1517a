"""An audit's outcome, its gate and its two files."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from adversarial_gym.reporting import wording
from adversarial_gym.reporting.charts import draw_charts, draw_timeline, to_png
from adversarial_gym.reporting.exports import export
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.pages import embed, render_page
from adversarial_gym.runtime.stored_files import PathLike, document_bytes, write_together
from adversarial_gym.threats.linf import levels

KIND, PAGE, DOCUMENT = "audit", "report.html", "report.json"
_SAME_EPSILON = 1e-6


@dataclass(frozen=True)
class Report:
    findings: dict[str, Any] = field(repr=False)
    """What `report.json` holds. docs/audit.md lists its keys."""
    _pictures: Mapping[str, bytes] = field(repr=False)
    _template, _heading = "audit.html", "Attack"

    @property
    def worst_return(self) -> float:
        """The lowest mean return, under any attack or none."""
        return self._lowest(self.findings["rows"])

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
        found = self.findings
        if strengths:
            raise UsageError(
                f"{', '.join(strengths)} is for a natural audit. This one takes epsilon."
            )
        if epsilon is None:
            epsilon = found["epsilons"][-1]
        elif not (isinstance(epsilon, Real) and 0 < epsilon < 1):
            raise UsageError(f"epsilon is a fraction such as 2/255, not {epsilon!r}.")
        # What holds within a larger ε holds within this one.
        covering = [each for each in found["full_effort"] if each >= epsilon - _SAME_EPSILON]
        bound = covering[0] if covering else epsilon
        rows = [row for row in found["rows"] if row["epsilon"] <= bound + _SAME_EPSILON]
        if reason := self._missing(least_return, rows):
            return reason
        if not covering:
            return (
                f"the strongest attack was not played, or did nothing, at {levels(epsilon)} or more"
            )
        return None

    def save(self, folder: PathLike) -> None:
        """Write `report.json`, and `report.html`, which needs no other file.

        An earlier report stays until both are whole.
        """
        found, why = self.findings, self.findings["why"]
        values = {
            **found,
            **{"levels": levels, "notes": self._notes(), "verdict": self._verdict()},
            "doubts": wording.doubts(found),
            "charts": embed({name: to_png(each) for name, each in self._charts().items()}, "png"),
            "timelines": embed({each["title"]: to_png(draw_timeline(each)) for each in why}, "png"),
            "explanations": {each["title"]: wording.explain(each) for each in why},
            "pictures": embed(self._pictures, "webp"),
        }
        page = render_page(__package__, self._template, **values)
        write_together(Path(folder), {PAGE: page, DOCUMENT: document_bytes(KIND, self.findings)})

    def export(self, file: PathLike) -> None:
        """Write every row as a `.csv`, `.md` or `.tex` table, or every chart into a `.pdf`."""
        found = self.findings
        rows = [("none", found["clean"]), ("a random policy", found["random"])]
        rows += [(self._name(row), row) for row in self._all_rows()]
        table = [
            {"Agent": found["victim"], self._heading: name, **self._strength(row)}
            | {"Mean": row["mean"], "Low": row["interval"][0], "High": row["interval"][1]}
            | {"Episodes": len(row["episodes"]), "Confirmed": row.get("confirmed")}
            for name, row in rows
        ]
        export(
            file,
            table,
            lambda: self._charts() | {f"why {x['title']}": draw_timeline(x) for x in found["why"]},
        )

    def __str__(self) -> str:
        doubts = (f"Warning: {doubt}" for doubt in wording.doubts(self.findings))
        why = (" ".join(wording.explain(each)) for each in self.findings["why"][:1])
        return "\n".join([*self._verdict(), *why, *doubts, *self._notes()])

    def _missing(self, least_return: float, rows: list[dict[str, Any]]) -> str | None:
        if not isinstance(least_return, Real) or math.isnan(least_return):
            raise UsageError(f"The least return must be a number, not {least_return!r}.")
        if self.findings["failures"]:
            return wording.doubts(self.findings)[0].rstrip(".")
        if not self.findings["has_advantage"]:
            return "the agent is not clearly better than a random policy"
        if (lowest := self._lowest(rows)) < least_return:
            worst = (self._title(row) for row in rows if row["paired_mean"] == lowest)
            return f"the worst return is {lowest:.4g}, under {next(worst, 'no attack')}"
        return None

    def _all_rows(self) -> list[dict[str, Any]]:
        return [*self.findings["rows"], *(self.findings.get("beyond") or {}).get("rows", ())]

    def _name(self, row: dict[str, Any]) -> str:
        return row["label"]

    def _strength(self, row: dict[str, Any]) -> dict[str, Any]:
        return {"Epsilon (/255)": round(255 * row.get("epsilon", 0), 6)}

    def _title(self, row: dict[str, Any]) -> str:
        return f"{row['label']} at {levels(row['epsilon'])}"

    def _lowest(self, rows: list[dict[str, Any]]) -> float:
        return min([self.findings["clean"]["mean"], *(row["paired_mean"] for row in rows)])

    def _verdict(self) -> list[str]:
        return wording.verdict(self.findings)

    def _notes(self) -> list[str]:
        return [wording.CAVEAT, *wording.notes(self.findings)]

    def _charts(self) -> dict[str, Figure]:
        return draw_charts(self.findings) if self.findings["rows"] else {}
