"""From an audit's episodes to its rows, its worst cases and its doubts."""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import CLEAN, RANDOM, Job, is_white_box
from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.statistics import mean_interval, spread

Row = dict[str, Any]
ACCESSES = ("black_box", "white_box")
_NOISES = ("uniform-noise", "sign-noise")
_NOTABLE = 0.1  # of the agent's advantage


def gather(context: Context, failures: Mapping[Job, str]) -> dict[str, Any]:
    """The findings, from the jobs that are saved."""
    clean, random = (_returns(context, context.plan.cells(name)) for name in (CLEAN, RANDOM))
    assert clean is not None
    assert random is not None
    rows = [row for each in context.plan.rows() if (row := _row(context, *each)) is not None]
    problems = sorted({(job.attack, job.epsilon, problem) for job, problem in failures.items()})
    failed = [dict(zip(("attack", "epsilon", "problem"), each, strict=True)) for each in problems]
    return {
        "clean": clean,
        "random": random,
        **judge(clean, random, rows),
        "rows": rows,
        "failures": failed,
    }


def judge(clean: Row, random: Row, rows: Sequence[Row]) -> dict[str, Any]:
    """The threshold, the worst cases and the doubts."""
    half = (clean["mean"] + random["mean"]) / 2
    threshold = half if clean["mean"] > random["mean"] else None
    black_box = [row for row in rows if not row["white_box"]]
    return {
        "threshold": threshold,
        "black_box": _worst_cases(black_box, threshold),
        # Whoever has gradients can run the black-box attacks too.
        "white_box": _worst_cases(rows, threshold) if len(black_box) < len(rows) else None,
        "warnings": _doubts(clean, random, rows),
    }


def levels(epsilon: float) -> str:
    """An ε as people write it: 8/255."""
    return f"{255 * epsilon:.3g}/255"


def _returns(context: Context, cells: Sequence[Job]) -> Row | None:
    episodes = [context.result(cell) for cell in cells if context.is_saved(cell)]
    if len(episodes) < len(cells):  # the episodes that did not fail are no fair sample
        return None
    returns = [episode["return"] for episode in episodes]
    moments = {"mean": fmean(returns), "std": spread(returns), "interval": mean_interval(returns)}
    return {**moments, "episodes": episodes}


def _row(context: Context, attack: str, epsilon: float) -> Row | None:
    if (returns := _returns(context, context.plan.cells(attack, epsilon))) is None:
        return None
    episodes, fid = returns["episodes"], Job("fid", attack, epsilon)
    training = context.plan.training(attack, epsilon)

    def average(name: str) -> float:
        return fmean(episode[name] for episode in episodes)

    return {
        **{"attack": attack, "epsilon": epsilon, "white_box": is_white_box(attack)},
        "linf": max(episode["linf"] for episode in episodes),
        "psnr": image_metrics.decibels(average("squared_error")),
        **{name: average(name) for name in ("ssim", "queries_per_step")},
        "fid": context.result(fid) if context.is_saved(fid) else None,
        "training": training and {"epsilon": training.epsilon, **context.result(training)},
        **returns,
    }


def _worst_cases(rows: Sequence[Row], threshold: float | None) -> Row | None:
    """An attack within a smaller ε is within a larger one too."""
    worst = []
    for epsilon in sorted({row["epsilon"] for row in rows}):
        within = [row for row in reversed(rows) if row["epsilon"] <= epsilon]
        row = min(within, key=lambda each: (each["mean"], -each["epsilon"]))
        found = {name: row[name] for name in ("attack", "mean", "interval")}
        worst.append({"epsilon": epsilon, "attack_epsilon": row["epsilon"], **found})
    broken = (each for each in worst if threshold is not None and each["mean"] <= threshold)
    return (
        {"breaks_at": next((each["epsilon"] for each in broken), None), "worst": worst}
        if worst
        else None
    )


def _doubts(clean: Row, random: Row, rows: Sequence[Row]) -> list[str]:
    doubts, advantage = [], abs(clean["mean"] - random["mean"])
    if clean["interval"][0] <= random["interval"][1]:
        doubts.append(
            "Unattacked, the agent is not clearly better than a random policy, so these results "
            "say little. Check that it gets the observations that it was trained on."
        )
    for row in rows:
        name = f"{row['attack']} at {levels(row['epsilon'])}"
        noises = [
            r["mean"] for r in rows if r["attack"] in _NOISES and r["epsilon"] == row["epsilon"]
        ]
        if row["linf"] == 0:
            doubts.append(f"{name} changed no pixel, so its row is no evidence of robustness.")
        elif row["white_box"] and noises and row["mean"] > min(noises) + _NOTABLE * advantage:
            doubts.append(
                f"{name} is weaker than noise. The agent's gradients may be masked or wrong."
            )
        if training := row["training"]:
            trained = f"Training {row['attack']} at {levels(training['epsilon'])}"
            doubts += [f"{trained}: {warning}" for warning in training["warnings"]]
    return list(dict.fromkeys(doubts))
