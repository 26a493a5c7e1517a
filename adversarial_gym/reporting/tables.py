"""The one table of a report or of a comparison, which its page and its exports share."""

from typing import Any

from adversarial_gym.reporting.exports import Table, cells
from adversarial_gym.reporting.scales import Findings, threat_of
from adversarial_gym.threats.linf import levels


def report_table(found: Findings, measures: bool = False) -> list[dict[str, Any]]:
    """The two baselines and every row. The page adds the `measures`."""
    threat, table = threat_of(found), []
    heading, factor = threat.column
    played = [*found["rows"], *(found.get("beyond") or {}).get("rows", ())]
    rows = [("none", found["clean"]), ("a random policy", found["random"])]
    for name, row in rows + [(row.get("sentence", row["label"]), row) for row in played]:
        strength = round(factor * row.get("epsilon", 0), 6)
        line = {"Attack": name, heading: strength} if threat.chosen else {"Change": name}
        line |= _estimate(row, len(row["episodes"])) | {"Confirmed": row.get("confirmed")}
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
            line["Confirmed"] = gain.get("confirmed")
            table.append(
                line | {"Differs in": ", ".join(unlike)} if found["incomparable"] else line
            )
    return table


def page_cells(table: Table) -> list[list[str]]:
    """The headings and the rows as text, without the columns that are empty."""
    filled = [name for name in table[0] if any(row[name] is not None for row in table)]
    return cells([{name: row[name] for name in filled} for row in table], str)


def _estimate(row: Findings, episodes: int) -> dict[str, Any]:
    low, high = row["interval"] or (None, None)  # one episode has no interval
    return {"Mean": row["mean"], "Low": low, "High": high, "Episodes": episodes}


def _measures(row: Findings) -> dict[str, Any]:
    training = row.get("training") or {}
    return {
        "Cut episodes": sum(episode["cut"] for episode in row["episodes"]) or None,
        "Advantage lost": f"{row['loss']:z.0%}" if "loss" in row else None,
        "L∞": levels(row["linf"]) if "linf" in row else None,
        "PSNR": row.get("psnr"),
        "SSIM": row.get("ssim"),
        "FID": (row.get("fid") or {}).get("value"),
        "Queries a step": row.get("queries_per_step"),
        "Training steps": training.get("env_steps"),
        "Training queries": training.get("victim_queries"),
    }
