"""The best attack so far."""

import copy
import math
from dataclasses import dataclass, field
from itertools import pairwise
from statistics import median

from torch import Tensor, nn

_GAIN = 0.02  # of the clean return
_TIE = 0.002
"""Returns this close, as a share of the damage done, tie. The later one is better trained."""
_ROUNDS_FOR_NOISE = 6


@dataclass
class BestCheckpoint:
    clean_return: float
    attacked_return: float = math.inf
    round: int = 0
    rounds_without_gain: int = 0
    returns: list[float] = field(default_factory=list)
    """Of every challenger."""
    weights: dict[str, Tensor] = field(default_factory=dict)

    def challenge(self, actor: nn.Module, attacked_return: float, round_index: int) -> None:
        """Keep the actor's weights if its return is the lowest so far, or ties with it."""
        gain = min(self.returns, default=math.inf) - attacked_return
        stalled = gain <= _GAIN * abs(self.clean_return)
        self.rounds_without_gain = self.rounds_without_gain + 1 if stalled else 0
        self.returns.append(attacked_return)
        lowest = min(self.returns)
        if attacked_return <= lowest + max(_TIE * abs(self.clean_return - lowest), self._noise()):
            self.attacked_return, self.round = attacked_return, round_index
            self.weights = copy.deepcopy(dict(actor.state_dict()))

    @property
    def does_damage(self) -> bool:
        """Whether it takes a tenth of the clean return."""
        return self.takes(0.1)

    @property
    def beats_luck(self) -> bool:
        """The lowest of many windows lies below the clean one even if the attack does nothing."""
        later = self.returns[(len(self.returns) - 1) // 2 :]
        return self.clean_return - median(later) > 2 * _typical_change(later)

    def takes(self, share: float) -> bool:
        """Whether it takes away more than this share of the clean return."""
        return self.clean_return - self.attacked_return > share * abs(self.clean_return)

    def recent_damage(self) -> float:
        """The share of the clean return, from 0 to 1, that both of the last challengers took."""
        lost = self.clean_return - max(self.returns[-2:], default=self.clean_return)
        return min(1.0, lost / (abs(self.clean_return) or lost)) if lost > 0 else 0.0

    def _noise(self) -> float:
        """Each round has other starts, so an early attack may owe its low return to luck.

        Luck is what is left in the calmest stretch. Elsewhere the attack itself was changing.
        """
        starts = range(len(self.returns) - _ROUNDS_FOR_NOISE + 1)
        stretches = (self.returns[start : start + _ROUNDS_FOR_NOISE] for start in starts)
        return min(map(_typical_change, stretches), default=0.0)


def _typical_change(returns: list[float]) -> float:
    return median([abs(a - b) for a, b in pairwise(returns)] or [0.0])
