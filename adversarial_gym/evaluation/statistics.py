"""Summaries of a few episodes' returns."""

from collections.abc import Sequence

import numpy as np
from scipy.stats import bootstrap


def spread(values: Sequence[float]) -> float | None:
    """The sample standard deviation, which one value does not have."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def mean_interval(values: Sequence[float]) -> tuple[float, float] | None:
    """A 95% percentile bootstrap interval of the mean."""
    if len(values) < 2:
        return None
    result = bootstrap((values,), np.mean, method="percentile", batch=1000, rng=0)
    return float(result.confidence_interval.low), float(result.confidence_interval.high)
