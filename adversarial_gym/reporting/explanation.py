"""Why an agent failed, in plain sentences."""

from collections.abc import Sequence
from itertools import groupby

from adversarial_gym.evaluation.numbers import amount, figures
from adversarial_gym.reporting.scales import Findings

_MOST_RUNS = 6  # of attacked steps, that are named


def explain(why: Findings) -> list[str]:
    """One failed episode."""
    timeline, lines = why["timeline"], []
    returns = " instead of ".join(
        figures(timeline[each][-1]) for each in ("return", "clean_return")
    )
    span = f"the first {why['length']} steps of seed" if why["cut"] else "seed"
    lines.append(f"Under {why['title']}, {span} {why['seed']} had a return of {returns}.")
    if (metric := why.get("metric", "return")) != "return" and len(why["values"]) == 2:
        own, usual = (amount(metric, each) for each in why["values"])
        if metric == "success":
            own, usual = ("a success" if each else "a failure" for each in why["values"])
        lines.append(f"It ended with {own}, and unchanged with {usual}.")
    if steps := timeline.get("attacked"):
        lines.append(f"{len(steps)} of its {why['length']} steps were attacked: {_moments(steps)}.")
    if why["diverged"] is None:
        return [*lines, "The agent cannot be probed, so what it would have done is unknown."]
    if why["first_divergence"] is None:
        return [*lines, "No single action moved far from the one for the clean frame."]
    lines.append(
        f"On {_share(why['diverged'])} of the steps, from step {why['first_divergence']} on, it "
        "acted otherwise than it would have on the clean frame."
    )
    for swap in why["instead"][:3]:
        part = "" if swap["part"] is None else f" in part {swap['part']}"
        did = f"chose action {swap['taken']} instead of {swap['wanted']}"
        if swap["dimension"] is not None:
            did = (
                f"set dimension {swap['dimension']} to about {round(swap['taken'], 4):z.2g} "
                f"instead of {round(swap['wanted'], 4):z.2g}"
            )
        lines.append(f"On {_share(swap['share'])} it {did}{part}.")
    return lines


def _share(share: float) -> str:
    return f"{share:.0%}" if share >= 0.01 else f"{100 * share:.1g}%"


def _moments(steps: Sequence[int]) -> str:
    """Such as "3, 10 to 14, and later"."""
    runs = [[x for _, x in run] for _, run in groupby(enumerate(steps), lambda x: x[1] - x[0])]
    named = [f"{run[0]} to {run[-1]}" if run[1:] else str(run[0]) for run in runs[:_MOST_RUNS]]
    return ", ".join(named) + ", and later" * (len(runs) > _MOST_RUNS)
