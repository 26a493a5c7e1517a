"""Summaries of a few returns or successes."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import binomtest, bootstrap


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
