"""ASA's scenarios and its Greedy Explorer, for edits to photos and for natural changes."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

CONJUNCTION = " and "


@dataclass(frozen=True)
class Scenario:
    components: tuple[tuple[str, Any], ...]
    """Pairs of a strategy and its instruction, or of a factor and its strength. None is twice."""

    @property
    def text(self) -> str:
        """The instruction that an editor gets."""
        return CONJUNCTION.join(instruction for _, instruction in self.components)

    def plus(self, other: "Scenario") -> "Scenario":
        """A component of `other` replaces the one of its strategy, or else comes last.

        Examples:
            >>> first = Scenario((("weather", "add fog"), ("material", "paint it red")))
            >>> first.plus(Scenario((("weather", "add rain"),))).text
            'add rain and paint it red'
        """
        return Scenario(tuple(dict(self.components + other.components).items()))

    @property
    def key(self) -> frozenset[tuple[str, Any]]:
        """The same in any order."""
        return frozenset(self.components)

    def parts(self) -> list["Scenario"]:
        """Each component alone."""
        return [Scenario((component,)) for component in self.components]


def explore_greedily(
    start: Scenario, pool: Sequence[Scenario], worth: Callable[[Scenario], float]
) -> Iterator[tuple[Scenario, Scenario]]:
    """Add each part of the others to `start`, the worthiest first, and keep it where worth grows.

    It yields the state and a candidate, whose `worth` the caller finds before it goes on.
    """
    state, parts = start, (part for each in pool if each != start for part in each.parts())
    for part in sorted(dict.fromkeys(parts), key=worth, reverse=True):
        yield state, (candidate := state.plus(part))
        state = max(state, candidate, key=worth)
