"""A few bad frames: every pixel may change by ε, but only on a share of an episode's steps."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.planes import as_bits
from adversarial_gym.threats.linf import DEFAULT_EPSILON, Linf
from adversarial_gym.threats.threat import Region, Threat, check_share, percent

ALLOWANCE = "allowance"
"""Its key in a history's notes."""
_ROUNDING = 1e-6


class Allowance(NamedTuple):
    share: float
    left: int
    """The steps that may still be changed, this one included."""


class Timed(Threat):
    """A strength is a share of the `length` of an unattacked episode, or of a longer one so far."""

    summary = "on a share of the steps, each pixel of {images} may change by up to {epsilon}"
    argument = symbol = "share"
    phrase = "an attack of {epsilon} on {strength} of the steps"
    column = ("Steps (%)", 100)
    ceiling = 1 + _ROUNDING
    usual = (0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1.0)
    refusal = 'threat="timed" is for an audit. Elsewhere, choose steps with when= or probability=.'
    shared_break = "So the choice of the moments does not matter."
    shared_as = "at random moments too"

    def __init__(
        self, layout: ImageLayout, epsilon: float = DEFAULT_EPSILON, length: float | None = None
    ) -> None:
        super().__init__(layout)
        self._ball, self.epsilon, self._length = Linf(layout), epsilon, length

    def check(self, strength: Any) -> float:
        return check_share("share", strength)

    def reach(self, strength: float) -> float:
        return self._ball.reach(self.epsilon if strength else 0.0)

    def steps(self, share: float, step: int = 0) -> int:
        """How many may have been changed by the end of this one."""
        if self._length is None:
            raise UsageError(self.refusal)
        return int(share * max(self._length, step + 1) + _ROUNDING)

    def region(self, clean: Tensor, strengths: Sequence[float], rows: Sequence[History]) -> Region:
        epsilons = []
        for planes, share, history in zip(clean, strengths, rows, strict=True):
            notes, shown = history.notes, history.delivered
            changed = shown is not None and not torch.equal(as_bits(shown), notes["clean"])
            notes["used"], notes["clean"] = notes.get("used", 0) + changed, as_bits(planes)
            notes[ALLOWANCE] = Allowance(share, self.steps(share, history.step) - notes["used"])
            epsilons.append(self.epsilon if notes[ALLOWANCE].left > 0 else 0.0)
        return self._ball.region(clean, epsilons, rows)

    @staticmethod
    def describe(strength: float) -> str:
        return percent(strength)
