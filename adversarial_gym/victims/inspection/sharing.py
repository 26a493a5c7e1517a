"""State that every copy of an env writes to: in its class, a global or its factory's closure."""

from itertools import pairwise
from numbers import Real
from typing import Any

from adversarial_gym.victims.inspection import object_graph
from adversarial_gym.victims.inspection.ownership import library_objects


class SharedState:
    """Call `note` between episodes."""

    def __init__(self, roots: list[Any]) -> None:
        self._roots, self._libraries = roots, library_objects()
        self._notes: list[dict[Any, tuple[str, Any]]] = []

    def note(self) -> None:
        """Take a digest of each value, and its size."""
        slots = object_graph.walk(self._roots, self._libraries)
        lists = {path for path, slot in slots.items() if isinstance(slot.get(), list)}
        self._notes.append(
            {
                path: (object_graph.digest(value := slot.get()), _size(value))
                for path, slot in slots.items()
                # What a list holds may be a log of the envs themselves.
                if not any(path[:depth] in lists for depth in range(1, len(path)))
            }
        )

    def is_written(self) -> bool:
        """Whether anything changed, other than a count or a log, which only grows."""
        for path in set().union(*self._notes):
            noted = [each[path] for each in self._notes if path in each]
            for (digest, size), (later, larger) in pairwise(noted):
                if digest != later and not larger > size:
                    return True
        return False


def _size(value: Any) -> Any:
    if isinstance(value, Real):
        return value
    return len(value) if isinstance(value, list | set | str) else 0
