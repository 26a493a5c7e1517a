"""The best attack so far."""

import copy
import math
from dataclasses import dataclass, field

from torch import Tensor, nn

_GAIN = 0.02  # of the clean return
_TIE = 0.002
"""Returns this close, as a share of the damage done, tie. The later one is better trained."""


@dataclass
class Champion:
    clean_return: float
    lowest_return: float = math.inf
    attacked_return: float = math.inf
    round: int = 0
    rounds_without_gain: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)

    def challenge(self, actor: nn.Module, attacked_return: float, round_index: int) -> None:
        gain = self.lowest_return - attacked_return
        stalled = gain <= _GAIN * abs(self.clean_return)
        self.rounds_without_gain = self.rounds_without_gain + 1 if stalled else 0
        self.lowest_return = min(self.lowest_return, attacked_return)
        damage = abs(self.clean_return - self.lowest_return)
        if attacked_return <= self.lowest_return + _TIE * damage:
            self.attacked_return, self.round = attacked_return, round_index
            self.weights = copy.deepcopy(dict(actor.state_dict()))

    def takes(self, share: float) -> bool:
        """Whether it takes away more than this share of the clean return."""
        return self.clean_return - self.attacked_return > share * abs(self.clean_return)
