"""`load_report`: a stored report of any format, as today's."""

import html
import re
from base64 import b64decode
from typing import Any

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.reporting.combined import CombinedReport
from adversarial_gym.reporting.report import DOCUMENT, KIND, Report
from adversarial_gym.reporting.scales import ACCESSES
from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    find_document,
    read_document,
)

Findings = dict[str, Any]
# What format 1 did not record, because it could not be changed.
_UNSTATED = {"threat": "observation", "factors": None, "budget": 1.0, "pixel_range": None}
# Format 1 named a film only in its caption.
_PICTURE = re.compile(
    r'"data:image/webp;base64,([\w+/=]*)" '
    r'(?:data-name="([^"]*)"|alt="[^"]*"><figcaption>([^<]*), in the first steps)'
)


def load_report(path: PathLike) -> Report:
    """Open what `Report.save` wrote.

    Args:
        path: Its folder, or either of its files. The pictures come from `report.html`.
    """
    file = find_document(path, DOCUMENT)
    findings, page = read_document(file, KIND), file.with_suffix(".html")
    with blame_checkpoint(file):
        version, *_ = (findings.pop(key) for key in ("format_version", "format", "kind"))
        for migrate in (_from_format_1, _from_format_2)[version - 1 :]:
            findings = migrate(findings)
        found = _PICTURE.findall(page.read_text("utf-8")) if page.is_file() else []
        pictures = {html.unescape(name or old): b64decode(data) for data, name, old in found}
        report = (CombinedReport if "parts" in findings else Report)(findings, pictures)
        str(report)  # a damaged one is named now
    return report


def _from_format_2(old: Findings) -> Findings:
    """It paired every env's episodes by their seeds, and judged returns against a random policy."""
    rows = [*old["rows"], *(old.get("beyond") or {}).get("rows", ()), old.get("combination")]
    for row in filter(None, (old["clean"], old["random"], *rows)):
        row |= {"mean_return": row["mean"], "success_rate": None, "mean_cost": None}
        row |= {"exhaustive": False, "vouches": False}
    for bracket in filter(None, map(old.get, ACCESSES)):
        tested = [x for x in old["rows"] if x["epsilon"] == bracket["survives"]]
        tested = [row for row in tested if row["confirmed"] == "survives"]
        bracket["kept"] = _kept(min(tested, key=lambda row: row["paired_mean"])) if tested else None
    judged: Findings = {"metric": "return", "floor": "random", "blind": None, "tests": None}
    return {"migrated_from": 2, "paired": True, "unfinished": None, "gates": []} | judged | old


def _kept(row: Findings) -> Findings:
    case = {key: row[key] for key in ("attack", "label", "white_box", "interval")}
    counts = {"mean": row["paired_mean"], "episodes": len(row["episodes"])}
    return case | counts | {"attack_epsilon": row["epsilon"]}


def _from_format_1(old: Findings) -> Findings:
    """Every value stays. Its breaks were estimates, and it confirmed no survival."""
    settings, clean, random = old["settings"], old["clean"], old["random"]
    skill = clean["mean"] - random["mean"]
    episodes = [each for row in (clean, random, *old["rows"]) for each in row["episodes"]]
    for episode in episodes:
        episode["cut"] = False
    for row in old["rows"]:
        loss = (clean["mean"] - row["mean"]) / (abs(skill) or 1)
        row |= {"label": row["attack"], "paired_mean": row["mean"], "loss": loss, "confirmed": None}
    for failure in old["failures"]:
        failure["label"] = failure["attack"]
    epsilons = sorted(settings["epsilons"])
    for bracket in filter(None, map(old.get, ACCESSES)):
        _complete(bracket, old["rows"], epsilons)
    real = [row for row in old["rows"] if row["attack"] not in CONTROLS] or old["rows"]
    trainings = {(row["attack"], x["epsilon"]): x for row in old["rows"] if (x := row["training"])}
    spent = {
        "env_steps": sum(each["length"] for each in episodes),
        "victim_queries": round(sum(x["length"] * (1 + x["queries_per_step"]) for x in episodes)),
    }
    spent = {k: x + sum(each.get(k, 0) for each in trainings.values()) for k, x in spent.items()}
    preset = "thorough" if settings["trains_at_each_epsilon"] else "quick"
    return old | {
        "migrated_from": 1,
        "threat": "observation",
        "epsilons": epsilons,
        "beyond": None,
        "attacked": [str(settings["key"] or "the image")],
        "not_attacked": [],
        "why": [],
        "env_details": {name: settings[name] for name in ("observation_space", "action_space")},
        "has_advantage": old["threshold"] is not None,
        "access": ["actions", "gradients"] if old["white_box"] else ["actions"],
        "full_effort": sorted({row["epsilon"] for row in real if row["linf"]}),
        "settings": _UNSTATED | {"preset": preset} | settings | {"given": settings["trained"]},
        "inherited": [],
        "work": {"spent": spent},
        "warnings": [
            "This report is of format 1, whose breaks are estimates from few episodes and were "
            "never confirmed on fresh ones.",
            *old["warnings"],
        ],
    }


def _complete(bracket: Findings, rows: list[Findings], epsilons: list[float]) -> None:
    counts = {(row["attack"], row["epsilon"]): len(row["episodes"]) for row in rows}
    for case in bracket["worst"]:
        case["label"] = case["attack"]
        case["episodes"] = counts[case["attack"], case["attack_epsilon"]]
    breaking = (case for case in bracket["worst"] if case["epsilon"] == bracket["breaks_at"])
    bracket |= {"survives": None, "survival_episodes": None, "broken_by": next(breaking, None)}
    bracket["undecided"] = [each for each in epsilons if each < (bracket["breaks_at"] or 1)]
