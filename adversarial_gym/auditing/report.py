"""An audit's outcome, and its two files."""

from base64 import b64encode
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.auditing.charts import draw_charts
from adversarial_gym.auditing.findings import ACCESSES, levels
from adversarial_gym.runtime.pages import write_page
from adversarial_gym.runtime.stored_files import PathLike, write_document

KIND, PAGE, DOCUMENT = "audit", "report.html", "report.json"
CAVEAT = "Surviving these attacks is no proof of robustness: a stronger one may exist."
_SHORTCUTS = {"seba": "one SEBA generator across the values of ε"}


@dataclass(frozen=True)
class Report:
    findings: dict[str, Any] = field(repr=False)
    """What `report.json` holds. docs/audit.md lists its keys."""
    _animations: Mapping[str, bytes] = field(repr=False)

    @property
    def worst_return(self) -> float:
        """The lowest mean return, under any attack or none."""
        return min(row["mean"] for row in (self.findings["clean"], *self.findings["rows"]))

    def passes(self, least_return: float) -> bool:
        """An audit in which an attack failed to run does not pass."""
        return self.worst_return >= least_return and not self.findings["failures"]

    def save(self, folder: PathLike) -> None:
        """Write `report.json` and `report.html`, which needs no other file."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        write_document(Path(folder, DOCUMENT), KIND, self.findings)
        charts = draw_charts(self.findings) if self.findings["rows"] else {}
        pictures = {"charts": _embed(charts, "png"), "animations": _embed(self._animations, "webp")}
        words = {"verdict": self._verdict(), "doubts": self._doubts(), "notes": self._notes()}
        values = {"levels": levels, **words, **pictures, **self.findings}
        write_page(Path(folder, PAGE), __package__, "audit.html", **values)

    def __str__(self) -> str:
        doubts = (f"Warning: {doubt}" for doubt in self._doubts())
        return "\n".join([*self._verdict(), *doubts, *self._notes()])

    def _verdict(self) -> list[str]:
        found = self.findings
        lines = [self._access_verdict(access) for access in ACCESSES]
        clean, random = found["clean"]["mean"], found["random"]["mean"]
        return [
            *lines,
            f"Unattacked, the agent earns {clean:.4g}. A random policy earns {random:.4g}.",
        ]

    def _access_verdict(self, access: str) -> str:
        name, found = access.replace("_", "-").capitalize(), self.findings[access]
        if found is None:
            return f"{name}: not tested."
        broken = [each for each in found["worst"] if each["epsilon"] == found["breaks_at"]]
        worst = (broken or found["worst"])[-1]
        low, high = worst["interval"]
        detail = (
            f"{worst['attack']} leaves {worst['mean']:.4g} (95% interval {low:.4g} to {high:.4g})"
        )
        if self.findings["threshold"] is None:
            return f"{name}: the agent has no advantage over a random policy to lose. {detail}."
        lead = "ε = {} takes away" if broken else "no attack up to ε = {} took away"
        learnt = (row for row in self.findings["rows"] if row["attack"] not in CONTROLS)
        if not broken and access == "black_box" and all(row["white_box"] for row in learnt):
            lead = f"only the untrained controls ran, which says little, and {lead}"
        lead = lead.format(levels(worst["epsilon"]))
        return f"{name}: {lead} half of the agent's advantage; {detail}."

    def _doubts(self) -> list[str]:
        failures = [
            f"{each['attack']} failed at {levels(each['epsilon'])}: {each['problem']}"
            for each in self.findings["failures"]
        ]
        return [*failures, *self.findings["warnings"]]

    def _notes(self) -> list[str]:
        settings, notes = self.findings["settings"], [CAVEAT]
        if not settings["trains_at_each_epsilon"]:
            trained = {row["attack"] for row in self.findings["rows"] if row["training"]}
            if own := sorted(trained - set(settings["trained"]), reverse=True):
                ways = (_SHORTCUTS.get(kind, f"{kind} at the largest ε only") for kind in own)
                notes.append(
                    f"This quick audit trained {', and '.join(ways)}. The thorough preset trains "
                    "longer, and at each."
                )
        notes += [
            f"{kind} was trained beforehand, at {levels(given['epsilon'])} against "
            f"{given['victim']}. If that is another agent, it is only a transfer attack."
            for kind, given in settings["trained"].items()
        ]
        if settings["max_steps"]:
            notes.append(f"Episodes were cut off after {settings['max_steps']} steps.")
        return notes


def _embed(files: Mapping[str, bytes], kind: str) -> dict[str, str]:
    return {
        name: f"data:image/{kind};base64,{b64encode(file).decode()}" for name, file in files.items()
    }
