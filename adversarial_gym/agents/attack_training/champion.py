"""The best attack so far."""

import copy
import math
from dataclasses import dataclass, field

from torch import Tensor, nn

_TIE = 0.002
"""Returns this close, as a share of the damage done, tie. The later one is better trained."""


@dataclass
class Champion:
    clean_return: float
    lowest_return: float = math.inf
    attacked_return: float = math.inf
    round: int = 0
    weights: dict[str, Tensor] = field(default_factory=dict)

    def challenge(self, actor: nn.Module, attacked_return: float, round_index: int) -> None:
        self.lowest_return = min(self.lowest_return, attacked_return)
        damage = abs(self.clean_return - self.lowest_return)
        if attacked_return <= self.lowest_return + _TIE * damage:
            self.attacked_return, self.round = attacked_return, round_index
            self.weights = copy.deepcopy(dict(actor.state_dict()))
