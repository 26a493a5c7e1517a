"""A test that may be stopped at any episode: testing by betting (Waudby-Smith and Ramdas, 2024).

A gambler stakes a share of their wealth on each episode's gain. If the true mean is not above zero,
Ville's inequality gives them at most one chance in 20 of ever multiplying it by 20. No variance is
estimated, so a few equal returns, or all-or-nothing ones, earn no false certainty.
"""

from collections.abc import Sequence

import numpy as np

LEAST_EPISODES = 6
"""Fewer cannot decide anything."""
_BETS, _WEIGHTS, _WEALTH = np.array([0.95, 0.5, 0.25, 0.1]), np.array([0.45, 0.25, 0.2, 0.1]), 20


def sign_of_mean(gains: Sequence[float], scale: float = 0.0) -> int:
    """1 or -1 as soon as the first gains show that their mean is above or below zero, or else 0.

    The largest gain or loss so far, or `scale` if that is more, is taken as the most at stake.

    >>> sign_of_mean([1] * 5), sign_of_mean([1] * 6), sign_of_mean([-1, 1] * 50)
    (0, 1, 0)
    """
    values = np.asarray(gains, float)
    for count in range(LEAST_EPISODES, len(values) + 1):
        shares = values[:count] / (max(scale, np.abs(values[:count]).max()) or 1)
        for sign in (1, -1):
            if _WEIGHTS @ np.prod(1 + sign * np.outer(_BETS, shares), 1) >= _WEALTH:
                return sign
    return 0


def episodes_needed(gains: Sequence[float], scale: float) -> float:
    """Roughly how many the test would take, if their mean is a standard error further from zero."""
    shares = np.asarray(gains, float) / (max(scale, np.abs(gains).max()) or 1)
    shares = shares * (np.sign(shares.mean()) or 1) + shares.std() / np.sqrt(len(shares))
    growth = np.log1p(np.outer(_BETS, shares)).mean(1)
    return float((np.log(_WEALTH / _WEIGHTS) / growth.clip(min=1e-9)).min())
