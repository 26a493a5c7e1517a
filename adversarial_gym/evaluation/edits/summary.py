"""What a search over many photos comes to."""

from collections.abc import Mapping, Sequence
from statistics import fmean, median
from typing import Any

from adversarial_gym.agents.asa.result import ERROR, FOOLED, MISCLASSIFIED, RESISTED
from adversarial_gym.evaluation.statistics import mean_interval, rate_interval
from adversarial_gym.wrappers.semantic import MISMATCH

UNREADABLE = "unreadable"
_NEAR_ZERO = 0.1


def summarise(photos: Sequence[Mapping[str, Any]], total: int) -> dict[str, Any]:
    statuses = [photo["status"] for photo in photos]
    counts = {
        each: statuses.count(each) for each in (FOOLED, RESISTED, MISCLASSIFIED, ERROR, UNREADABLE)
    }
    judged = [photo for photo in photos if photo["status"] in (FOOLED, RESISTED)]
    queries = [photo["queries"] for photo in judged]
    readable, warnings = len(photos) - counts[UNREADABLE], []
    if readable and counts[MISCLASSIFIED] >= (1 - _NEAR_ZERO) * readable:
        warnings.append(MISMATCH)
    if unfinished := counts[ERROR] + total - len(photos):
        warnings.append(
            f"{unfinished} of {total} searches did not finish. Run again to retry them."
        )
    if refused := sum(photo["status"] == RESISTED and photo["rejected"] > 0 for photo in photos):
        warnings.append(
            f"On {refused} of the photos that resisted, edits fooled the classifier and the "
            "verifier refused them. If it does not suit your photos, the rate is too low."
        )
    if counts[UNREADABLE]:
        warnings.append(f"{counts[UNREADABLE]} of {total} photos could not be read.")
    return {
        **counts,
        "success_rate": counts[FOOLED] / len(judged) if judged else None,
        "interval": rate_interval(counts[FOOLED], len(judged)),
        "median_queries": median(queries) if judged else None,
        "mean_queries": fmean(queries) if judged else None,
        "mean_queries_interval": mean_interval(queries),
        "warnings": warnings,
    }


def verdict(summary: Mapping[str, Any]) -> str:
    apart = f"Misclassified before any edit: {summary[MISCLASSIFIED]}."
    if summary["success_rate"] is None:
        return f"No correctly classified photo was searched to the end. {apart}"
    low, high = summary["interval"]
    return (
        f"A verified edit fooled the classifier on {summary[FOOLED]} of the "
        f"{summary[FOOLED] + summary[RESISTED]} photos that it got right: "
        f"{summary['success_rate']:.0%} (95% interval {low:.0%} to {high:.0%}), with a median of "
        f"{summary['median_queries']:g} queries. {apart}"
    )
