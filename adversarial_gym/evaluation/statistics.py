"""Summaries of a few returns or successes."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np
from scipy.stats import binomtest, bootstrap, t


def spread(values: Sequence[float]) -> float | None:
    """The sample standard deviation, which one value does not have."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% percentile bootstrap interval of the mean."""
    if len(values) < 2:
        return None
    result = bootstrap((values,), np.mean, method="percentile", batch=1000, rng=0)
    return float(result.confidence_interval.low), float(result.confidence_interval.high)


def rate_interval(successes: int, trials: int) -> tuple[float, float] | None:
    """A 95% Wilson interval."""
    if not trials:
        return None
    low, high = binomtest(successes, trials).proportion_ci(method="wilson")
    return float(low), float(high)


def summarise(returns: Sequence[float]) -> dict[str, Any]:
    """Their `mean`, `std` and `interval`, and the `returns` themselves."""
    moments = {"mean": fmean(returns), "std": spread(returns), "interval": mean_interval(returns)}
    return {**moments, "returns": list(returns)}


def t_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """Student's 95% interval of the mean. Over a few values it is far wider than a bootstrap's."""
    if (deviation := spread(values)) is None:
        return None
    half = float(t.ppf(0.975, len(values) - 1)) * deviation / len(values) ** 0.5
    return fmean(values) - half, fmean(values) + half
