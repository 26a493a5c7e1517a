"""Seeing what an agent changes in itself as it answers, and putting that back."""

import array
import copy
import pickle
from collections import deque
from collections.abc import Iterator, Sequence
from contextlib import suppress
from types import MethodType
from typing import Any

import numpy as np
import torch

from adversarial_gym.runtime.seeding import seed_globals
from adversarial_gym.spaces.batches import map_arrays, to_numpy
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.inspection import object_graph
from adversarial_gym.victims.inspection.object_graph import GENERATORS, MISSING, Slot
from adversarial_gym.victims.inspection.ownership import library_objects
from adversarial_gym.victims.state_copies import copy_state
from adversarial_gym.victims.victim import Victim

SlotPath = tuple[Any, ...]
FIRST_FRAMES = 4  # enough to see whether answering changes the agent at all
_BULK_BYTES = 2**24  # a larger array is weights or a replay buffer, and too slow to watch
# Their opaque types are the interpreter's machinery, such as properties, locks and files.
_MACHINERY = ("builtins", "_abc", "_io", "_thread", "weakref")


class Memory:
    """The slots that an agent writes to, known by paths so that they survive pickling."""

    def __init__(self, root: Any, first: dict[SlotPath, Any], in_place: set[SlotPath]) -> None:
        self._root, self._first, self._in_place = root, first, in_place
        self._slots: dict[SlotPath, Slot] = {}

    def get(self) -> dict[SlotPath, Any]:
        return {path: copy_state(self._slot(path).get()) for path in self._first}

    def set(self, state: dict[SlotPath, Any]) -> None:
        for path, value in state.items():
            _write(self._slot(path), copy_state(value), path in self._in_place)

    def reset(self) -> None:
        self.set(self._first)

    def _slot(self, path: SlotPath) -> Slot:
        if path not in self._slots:
            node = self._root
            for name in path:
                holder = node if isinstance(node, dict) else getattr(node, "__dict__", {})
                slot = dict(object_graph.children(node)).get(name, Slot(holder, name))
                node = slot.get()
            self._slots[path] = slot
        return self._slots[path]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_slots": {}}


class Watch:
    """Notes all that a victim can reach, to see what its answers change and to put it back."""

    def __init__(self, victim: Victim, allowance: Counter) -> None:
        self._victim, self._root = victim, [victim.policy, victim.scores, victim.network]
        self._allowance, self._asked = allowance, list(filter(None, self._root[:2]))
        self.remembered = False
        """Whether its answers have been seen to vary along with what they change."""
        self._libraries = library_objects()
        self._slots = self._walk()
        self._digests = {path: self._digest(slot.get()) for path, slot in self._slots.items()}
        self.blind = None in self._digests.values()
        """Whether it holds an object that could change unseen."""
        self._objects = {path: slot.get() for path, slot in self._slots.items()}
        self._copies = {
            path: copy_state(each)
            for path, each in self._objects.items()
            if _is_state(each) and id(each) not in self._libraries
        }
        self._changed: set[SlotPath] = set()
        self._rebound: set[SlotPath] = set()

    @property
    def affordable(self) -> float:
        """The frames that it may still be asked about."""
        return self._allowance.remaining / len(self._asked)

    def answers(
        self,
        frames: Sequence[Any],
        states: Iterator[Any] | None = None,
        everything: bool = False,
        turns: int | None = None,
    ) -> list[np.ndarray]:
        """In order, or each from the next of `states`, or from `everything` as it was found.

        It stops once the answer has changed `turns` times.
        """
        answers, memory, whole = list[np.ndarray](), self.memory(), self._of(self.changed())
        self._allowance.check(len(frames) * len(self._asked))
        for index, frame in enumerate(frames):
            if turns and (~agree(answers[1:], answers[:-1])).sum() == turns:
                break
            self._allowance.spend(len(self._asked))
            if states is not None:
                memory.set(next(states))
            if everything:
                whole.reset()
            answers.append(self._answer(frame))
            if index in (0, 2, 6):  # a queue may be back where it began
                self._note_changes()
        self._note_changes()
        return answers

    def changed(self) -> list[SlotPath]:
        """The outermost slots that any answer has changed."""
        paths = self._changed
        return sorted((p for p in paths if not any(p[:n] in paths for n in range(len(p)))), key=str)

    def could_change(self, names: set[str]) -> bool:
        """Whether it holds any of these, which no answer has changed so far."""
        held, changed = (
            {str(key).split()[-1].split(".")[-1] for path in paths for key in path if key != ""}
            for paths in (self._slots, self._changed)
        )
        return bool(names & held - changed)

    def only_counts(self) -> bool:
        """Whether all that changes is whole numbers, each at least one up for each first frame."""

        def counts(path: SlotPath) -> bool:
            before, now = self._objects.get(path), self._slots[path].get()
            return type(before) is type(now) is int and now >= before + FIRST_FRAMES

        changed = self.changed()
        return bool(changed) and all(path in self._slots and counts(path) for path in changed)

    def memory(self) -> Memory:
        """A generator of its own makes an agent stochastic, and goes on between episodes."""
        return self._of(
            [p for p in self.changed() if not isinstance(self._objects.get(p), GENERATORS)]
        )

    def restore(self) -> None:
        """As it was found, down to the objects."""
        self._note_changes()
        memory = self._of(self.changed())
        for path in self.changed():
            if path in self._rebound:
                memory._slot(path).set(self._objects.get(path, MISSING))
            if path in self._copies and self._digest(self._objects[path]) != self._digests[path]:
                _write(memory._slot(path), copy_state(self._copies[path]), True)

    def _answer(self, frame: Any) -> np.ndarray:
        """The action and any scores, as one vector."""
        seed_globals(0)
        parts: list[Any] = []
        with suppress(Exception), torch.no_grad():  # real play names a broken victim's error
            for function in self._asked:
                self._victim.spend(1)  # the allowance is less, so this is never refused
                answer = function(copy.deepcopy(self._victim.cadence.at_start(frame)))
                map_arrays(lambda x: parts.append(to_numpy(x).astype(float).ravel()), answer)
        return np.concatenate([[], *parts])

    def _of(self, paths: Sequence[SlotPath]) -> Memory:
        first = {path: self._copies.get(path, self._objects.get(path, MISSING)) for path in paths}
        return Memory(self._root, first, set(paths) - self._rebound)

    def _walk(self) -> dict[SlotPath, Slot]:
        slots = object_graph.walk(self._root, self._libraries).items()
        return {path: slot for path, slot in slots if not _is_bulk(slot.get())}

    def _digest(self, value: Any) -> str | None:
        """`None` for an opaque object that will not show its contents."""
        if id(value) in self._libraries:
            return "a library's"
        if not _is_opaque(value):
            return object_graph.digest(value)
        with suppress(Exception):  # pickling runs the object's own code
            return object_graph.digest(pickle.dumps(value))
        return None

    def _note_changes(self) -> None:
        for path, slot in self._walk().items():
            now, before = slot.get(), self._objects.get(path, MISSING)
            # Each read of a class's method binds it anew.
            same = now is before or (type(now) is type(before) is MethodType and now == before)
            rebound = not same and not isinstance(slot.holder, tuple)
            if not rebound and self._digest(now) == self._digests.get(path, ""):
                continue
            if path not in self._digests and isinstance(slot.holder, list | deque):
                path, rebound = path[:-1], False
            if isinstance(now, dict) and not rebound:
                continue
            self._changed.add(path)
            if rebound:
                self._rebound.add(path)


def distances(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    """Between each pair of answers."""
    pairs = zip(first, second, strict=True)
    with np.errstate(invalid="ignore"):  # masks are infinite
        return np.array([np.nansum(abs(a - b)) if len(a) == len(b) else 1.0 for a, b in pairs])


def agree(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    """For each pair of answers, whether they are the same."""
    return distances(first, second) < 1e-6


def _is_bulk(value: Any) -> bool:
    """Weights and replay buffers."""
    if isinstance(value, torch.nn.Parameter):
        return True
    with suppress(Exception):  # a sparse tensor, or a buffer that was freed
        return hasattr(type(value), "nbytes") and int(value.nbytes) > _BULK_BYTES
    return False


def _is_opaque(value: Any) -> bool:
    """Whether it keeps its contents where a walk cannot see, as a JAX array or a C type does."""
    if isinstance(value, bytearray):
        return True
    if (
        isinstance(value, type)
        or type(value).__module__ in _MACHINERY
        or object_graph.is_data(value)
    ):
        return False
    return not isinstance(value, dict | deque) and not any(object_graph.children(value))


def _is_state(value: Any) -> bool:
    return isinstance(value, list | deque) or object_graph.is_data(value) or _is_opaque(value)


def _write(slot: Slot, value: Any, in_place: bool) -> None:
    """In place where the agent works that way: others may hold the same object."""
    now = slot.get()
    if in_place and isinstance(now, list | deque | set):
        now.clear()
        (now.update if isinstance(now, set) else now.extend)(value)
    elif in_place and isinstance(now, np.ndarray | torch.Tensor):
        (now.data if isinstance(now, torch.Tensor) else now)[...] = value
    elif in_place and isinstance(now, bytearray | array.array):
        now[:] = value
    elif in_place and isinstance(now, np.random.Generator):
        now.bit_generator.state = value.bit_generator.state
    elif in_place and isinstance(now, GENERATORS):
        python = hasattr(now, "setstate")
        now.setstate(value.getstate()) if python else now.set_state(value.get_state())
    elif not isinstance(slot.holder, tuple):
        slot.set(MISSING if isinstance(value, str) and value == MISSING else value)
