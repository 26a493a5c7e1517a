"""What a threat is: strengths from mild to harsh, and for each the pixels that may be shown."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, ClassVar, NamedTuple

import gymnasium as gym
import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.layout import ImageLayout


class Region(NamedTuple):
    """A box for each pixel, as `(B, C, H, W)` planes. Where nothing is chosen, `low` is `high`."""

    low: Tensor
    high: Tensor
    sources: Tensor | None = None
    """`(B, C)`: where planes must change alike, the plane of a proposal that each one takes."""

    def of_rows(self, rows: Any) -> "Region":
        """The boxes of some rows."""
        sources = None if self.sources is None else self.sources[rows]
        return Region(self.low[rows], self.high[rows], sources)

    def tie(self, proposal: Tensor) -> Tensor:
        """Give each plane that of its source."""
        if self.sources is None:
            return proposal
        return proposal.take_along_dim(self.sources[..., None, None], 1)

    def project(self, layout: ImageLayout, proposal: Tensor) -> Tensor:
        """The nearest planes in the box to images in [0, 1]."""
        planes = layout.quantise(self.tie(proposal.detach()))
        if planes.dtype == torch.uint8 or planes.is_floating_point():
            return planes.maximum(self.low).minimum(self.high)
        # torch cannot compare the wider unsigned types.
        return planes.long().clamp(self.low.long(), self.high.long()).to(planes.dtype)


class Ladder(NamedTuple):
    """Strengths in one direction, mildest first."""

    name: str
    strengths: Sequence[Any]


class Threat(ABC):
    """What may change in the images of one observation space."""

    summary: ClassVar[str]
    """For reports: what may happen to the `{images}`."""
    chosen: ClassVar[bool] = True
    """Whether an attack chooses the pixels within the region. Its strength is then a number."""
    argument: ClassVar[str] = "epsilon"
    """What a gate calls that number. An audit takes its plural."""
    symbol: ClassVar[str] = "ε"
    """What reports call it."""
    phrase: ClassVar[str] = "an attack at {symbol} = {strength}"
    """The same in a report's first sentence."""
    column: ClassVar[tuple[str, float]] = ("Strength", 1)
    """Its heading in a table, and what it is multiplied by there."""
    ceiling: ClassVar[float] = math.inf
    """A report's gate takes a strength this large for a mistake."""
    usual: ClassVar[Sequence[float]] = ()
    """The strengths that an audit searches unless it is given others, mildest first."""
    further: ClassVar[Sequence[float]] = ()
    """Harsher strengths, which an audit tries briefly where nothing on the ladder breaks."""
    refusal: ClassVar[str] = ""
    """If it takes only attacks that were made for it, what any other is told."""
    shared_break: ClassVar[str] = ""
    """For reports: what it means if a break's controls break the agent too."""
    shared_as: ClassVar[str] = ""
    """The same in a few words."""

    def __init__(self, layout: ImageLayout) -> None:
        self.layout = layout

    @abstractmethod
    def check(self, strength: Any) -> Any:
        """A user's strength as a plain, hashable value, if it is allowed. A false one is none."""

    def ladders(self, stated: Any = None) -> list[Ladder]:
        """Those that an audit searches: of the strengths that a user stated, or the usual ones."""
        return [Ladder(self.symbol, sorted(set(map(self.check, stated or self.usual))))]

    @abstractmethod
    def region(self, clean: Tensor, strengths: Sequence[Any], rows: Sequence[History]) -> Region:
        """What each row may be shown at this step, in place of its clean planes."""

    def accompany(
        self, batch: Any, at: Sequence[int], strengths: Sequence[Any], rows: Sequence[History]
    ) -> Any:
        """The batch with the layout's companions as the rows `at` are shown them."""
        return batch

    def reach(self, strength: Any) -> float:
        """The largest change to one pixel, as a fraction of the range."""
        return 1.0

    def prepare(self, env: gym.Env, strength: Any) -> Callable[[], None] | None:
        """Change the scene for an episode, in the env's process. It returns how to undo that."""
        return None

    @staticmethod
    def describe(strength: Any) -> str:
        """A strength as people write it."""
        return f"{strength:.3g}"


def percent(share: float) -> str:
    """A share as people write it: 0.25%."""
    return f"{100 * share:.3g}%"


def check_share(name: str, share: Any, below_one: bool = False) -> float:
    """A number from 0 to 1, as a float."""
    value = float(share) if isinstance(share, Real) and not isinstance(share, bool) else math.nan
    if 0 <= value < 1 or (value == 1 and not below_one):
        return value
    raise UsageError(f"{name} is a part of the whole, such as 0.02 for 2%, and not {share!r}.")
