"""The tables of a report or of a comparison, which its page and its exports share."""

import math
from typing import Any, NamedTuple

from adversarial_gym.evaluation.numbers import amount, episodes, number
from adversarial_gym.evaluation.threshold import FLOORS
from adversarial_gym.reporting.exports import Table, cells
from adversarial_gym.reporting.scales import ACCESSES, Findings, threat_of
from adversarial_gym.reporting.wording import is_undecided, plain
from adversarial_gym.threats.linf import levels


class Cell(NamedTuple):
    """One rung in the picture of a bracket."""

    strength: str
    verdict: str
    left: str


def ladder_cells(found: Findings) -> list[tuple[str, list[Cell]]]:
    """A row for each access, or for each direction of each natural factor."""
    metric, threat = found["metric"], threat_of(found)
    if not found["has_advantage"]:
        return []
    if not threat.chosen:
        rows = {str(row["arguments"]): row for row in found["rows"]}
        ladders = [
            (
                f"{name}, to {plain(each['ladder'][-1])}",
                [_natural_cell(metric, plain(x), rows.get(str({name: x}))) for x in each["ladder"]],
            )
            for name, factor in found["factors"].items()
            for each in factor["directions"]
        ]
        if row := found["combination"]:
            ladders.append(("a combination", [_natural_cell(metric, row["sentence"], row)]))
        return ladders
    ladders = []
    for access in filter(found.get, reversed(ACCESSES)):
        left = {x["epsilon"]: number(metric, x["mean"]) for x in found[access]["worst"]}
        cells = [
            Cell(threat.describe(x), verdict_at(found[access], x), left.get(x, ""))
            for x in found["epsilons"]
        ]
        ladders.append((f"{'With' if access == 'white_box' else 'Without'} gradients", cells))
    return ladders


def verdict_at(bracket: Findings, strength: float) -> str:
    """What holds for an attack's strength holds for a harsher break, or a milder survival."""
    if strength >= (bracket["breaks_at"] or math.inf):
        return "breaks"
    return "survives" if strength <= (bracket["survives"] or 0) else "undecided"


def worst_table(found: Findings) -> list[list[str]]:
    """Each attack that is the worst within some strength, once."""
    threat, metric, lines = threat_of(found), found["metric"], dict[str, list[str]]()
    for access in filter(found.get, ACCESSES):
        for case in filter(None, (*found[access]["worst"], found[access]["broken_by"])):
            ends = " to ".join(number(metric, end) for end in case["interval"] or ())
            attack = f"{case['label']} at {threat.describe(case['attack_epsilon'])}"
            cells = [amount(metric, case["mean"]), ends, episodes(case["episodes"])]
            lines.setdefault(attack, [attack, *cells, ACCESSES[access]])
    headings = ["Attack", "Mean", "95% interval", "Played", "Access"]
    return [headings, *lines.values()] if lines else []


def report_table(found: Findings, measures: bool = False) -> list[dict[str, Any]]:
    """The baselines and every row. The page adds the `measures`."""
    threat, table = threat_of(found), []
    heading, factor = threat.column
    played = [*found["rows"], *(found.get("beyond") or {}).get("rows", ())]
    rows = [("none", found["clean"]), (FLOORS["random"], found["random"])]
    if found["blind"] and found["blind"]["episodes"]:
        rows.append((FLOORS["blind"], found["blind"]))
    for name, row in rows + [(row.get("sentence", row["label"]), row) for row in played]:
        strength = round(factor * row.get("epsilon", 0), 6)
        line = {"Attack": name, heading: strength} if threat.chosen else {"Change": name}
        line |= _estimate(row, len(row["episodes"])) | {"Confirmed": row.get("confirmed")}
        line |= {"Metric": found["metric"]} | _other_outcomes(found, row)
        table.append(line | _measures(row) if measures else line)
    return table


def comparison_table(found: Findings) -> Table:
    """Every condition that each agent met, and its difference from the first agent's."""
    differences, table = {(x["agent"], x["condition"]): x for x in found["differences"]}, []
    for name, agent in found["agents"].items():
        unlike = [each["setting"] for each in found["incomparable"] if each["agent"] == name]
        for row in agent["rows"]:
            gain = differences.get((name, row["condition"]), {})
            low, high = gain.get("interval") or (None, None)
            line = {"Agent": name, "Condition": row["condition"], "Attack": row.get("attack")}
            line |= {"Verdict": row.get("verdict")} | _estimate(row, len(row["returns"]))
            line |= {"Difference": gain.get("mean"), "Difference low": low, "Difference high": high}
            line["Pairs"] = None if name in found["unpaired"] else gain.get("pairs")
            line |= {"Confirmed": gain.get("confirmed"), "Metric": agent["metric"]}
            if found["incomparable"]:
                line["Differs in"] = ", ".join(unlike)
            table.append(line)
    return table


def page_cells(table: Table) -> list[list[str]]:
    """The headings and the rows as text, without the columns that are empty."""
    filled = [name for name in table[0] if any(row[name] is not None for row in table)]
    headings = {name: name for name in filled}
    if len(metrics := {row["Metric"] for row in table}) == 1:
        del headings["Metric"]
        headings |= {"Mean": f"Mean {metrics.pop()}"} if "Mean" in headings else {}
    return cells([{shown: row[name] for name, shown in headings.items()} for row in table], str)


def _natural_cell(metric: str, strength: str, row: Findings | None) -> Cell:
    if row is None:
        return Cell(strength, "skipped", "")
    verdict = row["confirmed"] or ("undecided" if is_undecided(row) else "glimpsed")
    return Cell(strength, verdict, number(metric, row["paired_mean"]))


def _other_outcomes(found: Findings, row: Findings) -> dict[str, Any]:
    """Those that the env reports, and that the audit did not go by."""
    columns = {"Return": "mean_return", "Success": "success_rate", "Cost": "mean_cost"}
    return {
        heading: row[key]
        for heading, key in columns.items()
        if found["clean"][key] is not None and heading.lower() != found["metric"]
    }


def _estimate(row: Findings, episodes: int) -> dict[str, Any]:
    low, high = row["interval"] or (None, None)  # too few episodes have none
    return {"Mean": row["mean"], "Low": low, "High": high, "Episodes": episodes}


def _measures(row: Findings) -> dict[str, Any]:
    training = row.get("training") or {}
    return {
        "Cut episodes": sum(episode["cut"] for episode in row["episodes"]) or None,
        "Way to the threshold": f"{2 * row['loss']:z.0%}" if "loss" in row else None,
        "L∞": levels(row["linf"]) if "linf" in row else None,
        "Steps changed": f"{share:.1%}" if (share := row.get("changed_share", 1)) < 1 else None,
        "PSNR": row.get("psnr"),
        "SSIM": row.get("ssim"),
        "FID": (row.get("fid") or {}).get("value"),
        "Queries a step": row.get("queries_per_step"),
        "Training steps": training.get("env_steps"),
        "Training queries": training.get("victim_queries"),
    }
