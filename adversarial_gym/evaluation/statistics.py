"""Every interval and every test. docs/method.md says what each one assumes.

The test is by betting (Waudby-Smith and Ramdas, 2024). A gambler stakes a share of their wealth on
each episode's margin over a bar. If the true mean is not above the bar, Ville's inequality gives
them at most one chance in 20 of ever multiplying it by 20, so play may stop at any time. That needs
a bound on how far one episode can fall, and no estimate of a variance.
"""

from collections.abc import Sequence
from functools import lru_cache
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import scipy  # which loads its slow submodules only when they are used

ERROR = 0.05  # of each test, and of each interval
LEAST_EPISODES = 6  # fewer decide nothing, and give no interval
TELLING_EPISODES = 48  # 19 times in 20, so many show a failure that comes once in 16
ABOVE, UNDECIDED, BELOW = 1, 0, -1

_BETS = np.array([1, 0.6, 0.3, 0.12, 0.04])  # shares of the wealth, for clear and narrow margins
_WEIGHTS = np.array([0.5, 0.18, 0.14, 0.1, 0.08])
_CHEAP_WORK = 20_000  # victim queries, which are worth spending to meet a rare failure
_QUERIES_IN_A_STEP = 20  # an env's step is counted as no less
_DRAWS = 4_000
_UNSEEN_TAIL = 12  # over the episodes: the sample's ranges by which a skewed outcome may pass it
_SHORTEST_TAIL = 0.25

Interval = tuple[float, float]


class Margins(NamedTuple):
    """By how much each episode lay above a bar, and what bounds the next one."""

    values: Sequence[float]
    plausible: Sequence[float] = ()
    """Other margins that one of these episodes could have had."""
    others: Sequence[float] = ()
    """Likewise, until there are `TELLING_EPISODES` that did not."""
    least: int = LEAST_EPISODES
    """The episodes without which the mean is never said to be above the bar."""

    def decide(self) -> int:
        """What all of the episodes show of their mean. No part of them decides alone.

        >>> [Margins(x, [-1, 1]).decide() for x in ([1] * 5, [1] * 6, [1] * 6 + [-1] * 9)]
        [0, 1, 0]
        """
        for side in (ABOVE, BELOW):
            if len(self.values) >= self._least(side) and side * fmean(self.values) >= 0:
                with np.errstate(divide="ignore", over="ignore"):
                    growth = np.log1p(np.outer(_BETS, self._shares(side, len(self.values))))
                    if _WEIGHTS @ np.exp(growth.sum(1)) >= 1 / ERROR:
                        return side
        return UNDECIDED

    def needed(self, hopeful: bool = False) -> float:
        """Roughly how many episodes like these would decide, in all.

        If `hopeful`, their mean is taken to lie a standard error further from the bar.
        """
        side = ABOVE if fmean(self.values) >= 0 else BELOW

        def episodes(count: int) -> float:
            shares = self._shares(side, count)
            shares = shares + hopeful * shares.std() / np.sqrt(len(shares))
            growth = np.log1p(np.outer(_BETS, shares).clip(min=-1 + 1e-9)).mean(1)
            return float(np.ceil(np.log(1 / ERROR / _WEIGHTS) / growth.clip(min=1e-9)).min())

        telling = max(TELLING_EPISODES, episodes(TELLING_EPISODES))
        return max(min(episodes(len(self.values)), telling), self._least(side))

    def is_hopeless(self, most: float) -> bool:
        """Whether so many episodes would hardly decide. Giving up for that keeps a test valid."""
        enough_to_tell = len(self.values) >= min(TELLING_EPISODES, most / 8)
        return enough_to_tell and max(self.needed(hopeful=True), len(self.values) + 1) > most

    def _least(self, side: int) -> int:
        return self.least if side == ABOVE else LEAST_EPISODES

    def _shares(self, side: int, count: int) -> np.ndarray:
        """Each margin as a share of the most that a bet on this side could lose."""
        others = self.others if count < TELLING_EPISODES else ()
        margins = side * np.array([*self.values, *self.plausible, *others], float)
        stake = max(-margins.min(), 1e-6 * np.abs(margins).max()) or 1
        return margins[: len(self.values)] / stake


def least_episodes(length: float, queries_per_step: float = 0) -> int:
    """For a claim that all is well. Cheap episodes get enough to show a rare failure."""
    affordable = _CHEAP_WORK / (length * max(queries_per_step, _QUERIES_IN_A_STEP))
    return int(np.clip(affordable, LEAST_EPISODES, TELLING_EPISODES))


def differences(values: Sequence[float]) -> Margins:
    """Margins of which none is taken to lie further from zero than the largest so far."""
    largest = max(map(abs, values), default=0)
    return Margins(values, (-largest, largest))


def spread(values: Sequence[float]) -> float | None:
    """The sample standard deviation, which one value does not have."""
    return float(np.std(values, ddof=1)) if len(values) > 1 else None


def mean_interval(values: Sequence[float], plausible: Sequence[float] = (0,)) -> Interval | None:
    """A 95% interval that allows for one more episode, at either end of what is `plausible`.

    It is Gaffke's bound (Learned-Miller and Thomas, 2019), and for two values it is Clopper and
    Pearson's. Too few values have none, and nor have equal ones with nothing else plausible.
    """
    if len(values) < LEAST_EPISODES:
        return None
    own = np.sort(np.asarray(values, float))
    tail = max(_SHORTEST_TAIL, _UNSEEN_TAIL / len(own)) * (own[-1] - own[0])
    lowest, highest = min(own[0] - tail, *plausible), max(own[-1] + tail, *plausible)
    if min(own[0], *plausible) >= 0:  # such as a cost or a count
        lowest = max(lowest, 0)
    if not lowest < highest:
        return None
    weights = _dirichlet(len(own) + 1)
    means, unseen = weights[:, :-1] @ own, weights[:, -1]
    low = np.quantile(means + unseen * lowest, ERROR / 2)
    high = np.quantile(means + unseen * highest, 1 - ERROR / 2)
    return min(float(low), fmean(values)), max(float(high), fmean(values))


@lru_cache(8)
def _dirichlet(size: int) -> np.ndarray:
    return np.random.default_rng(0).dirichlet(np.ones(size), _DRAWS)


def rate_interval(successes: int, trials: int) -> Interval | None:
    """Clopper and Pearson's exact 95% interval."""
    if not trials:
        return None
    low, high = scipy.stats.binomtest(successes, trials).proportion_ci(1 - ERROR)
    return float(low), float(high)


def t_interval(values: Sequence[float]) -> Interval | None:
    """Student's 95% interval. It serves choices that claim nothing, as it misses rare failures."""
    if (deviation := spread(values)) is None:
        return None
    quantile = float(scipy.special.stdtrit(len(values) - 1, 1 - ERROR / 2))
    half = quantile * deviation / len(values) ** 0.5
    return fmean(values) - half, fmean(values) + half


def summarise(
    values: Sequence[float], plausible: Sequence[float] = (0,), is_rate: bool = False
) -> dict[str, Any]:
    """Their `mean`, `std` and `interval`. Each is `None` if they are too few."""
    exact = rate_interval(round(sum(values)), len(values)) if is_rate else None
    return {
        "mean": fmean(values) if len(values) else None,
        "std": spread(values),
        "interval": exact or mean_interval(values, plausible),
    }
