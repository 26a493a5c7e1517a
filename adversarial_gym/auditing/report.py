"""An audit's outcome, its gate and its two files."""

import math
from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from adversarial_gym.auditing import wording
from adversarial_gym.auditing.charts import draw_charts
from adversarial_gym.auditing.findings import levels
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.pages import render_page
from adversarial_gym.runtime.stored_files import PathLike, document_bytes, write_together

KIND, PAGE, DOCUMENT = "audit", "report.html", "report.json"
_SAME_EPSILON = 1e-6


@dataclass(frozen=True)
class Report:
    findings: dict[str, Any] = field(repr=False)
    """What `report.json` holds. docs/audit.md lists its keys."""
    _pictures: Mapping[str, bytes] = field(repr=False)
    _template = "audit.html"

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
        words = {"verdict": self._verdict(), "doubts": wording.doubts(self.findings)}
        pictures = {
            "charts": _embed(self._charts(), "png"),
            "films": _embed(self._pictures, "webp"),
        }
        values = {"levels": levels, "notes": self._notes(), **words, **pictures, **self.findings}
        page = render_page(__package__, self._template, **values)
        write_together(Path(folder), {PAGE: page, DOCUMENT: document_bytes(KIND, self.findings)})

    def __str__(self) -> str:
        doubts = (f"Warning: {doubt}" for doubt in wording.doubts(self.findings))
        return "\n".join([*self._verdict(), *doubts, *self._notes()])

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

    def _title(self, row: dict[str, Any]) -> str:
        return f"{row['label']} at {levels(row['epsilon'])}"

    def _lowest(self, rows: list[dict[str, Any]]) -> float:
        return min([self.findings["clean"]["mean"], *(row["paired_mean"] for row in rows)])

    def _verdict(self) -> list[str]:
        return wording.verdict(self.findings)

    def _notes(self) -> list[str]:
        return [wording.CAVEAT, *wording.notes(self.findings)]

    def _charts(self) -> dict[str, bytes]:
        return draw_charts(self.findings) if self.findings["rows"] else {}


def _embed(files: Mapping[str, bytes], kind: str) -> dict[str, str]:
    return {
        name: f"data:image/{kind};base64,{b64encode(file).decode()}" for name, file in files.items()
    }
