"""Finding the memory of an agent that did not declare it, before a probe can corrupt it."""

import array
import copy
import pickle
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from itertools import count, repeat
from types import MethodType
from typing import Any

import numpy as np
import scipy
import torch

from adversarial_gym.runtime.errors import AttackWarning, BudgetExceededError, VictimError
from adversarial_gym.runtime.seeding import seed_globals, seeded_globals
from adversarial_gym.spaces.batches import map_arrays, to_numpy
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.inspection import object_graph
from adversarial_gym.victims.inspection.identity import rewritten_names
from adversarial_gym.victims.inspection.object_graph import GENERATORS, MISSING, Slot
from adversarial_gym.victims.inspection.ownership import library_objects
from adversarial_gym.victims.victim import Victim

_Path = tuple[Any, ...]
_FIRST_FRAMES = 4  # enough to see whether answering changes the agent at all
_FRAMES = 32  # enough for an answer to depend on such a change
_TURNS = 8  # an answer that has changed so often, and does so again backwards, follows its frame
_BULK_BYTES = 2**24  # a larger array is weights or a replay buffer, and too slow to watch
_IMMUTABLE = (type(None), bool, int, float, str, bytes, object)  # a bare object is a sentinel
# Their opaque types are the interpreter's machinery, such as properties, locks and files.
_MACHINERY = ("builtins", "_abc", "_io", "_thread", "weakref")
_REMEDY = "Pass Victim(policy, reset=..., get_state=..., set_state=...)."
_KEEPS_GRAPH = ContextVar("keeps_graph", default=False)


class _UndecidedError(Exception):
    """The victim gave too few answers to tell whether it remembers."""


def declare_memory(
    victim: Victim,
    layout: ImageLayout,
    example: Any,
    observe: Callable[[], Sequence[Any]] = tuple,
    *,
    resets: bool = True,
    thorough: bool = False,
) -> Victim:
    """The victim, or one that can save and restore what its answers depend on.

    It is asked about variations of `example`, and left as it was found. Only if that changes it
    does `observe` give real observations. `thorough` also looks for memory outside Python's sight.
    """
    if victim.inspected or victim.get_state is not None:
        return victim
    declared, frames, memory = copy.copy(victim), variations(example, layout), None
    declared.inspected, allowance = True, Counter("queries", victim.spare_queries)
    with seeded_globals(0):
        watch = _Watch(victim, allowance)
        try:
            answered = all(map(len, watch.answers(frames[:_FIRST_FRAMES])))
            if watch.changed() or not answered:
                watch.restore()
                real = observe()
                watch = _Watch(victim, allowance)  # it may reach the env, which has now moved
                frames = [*real, *(variations(real[-1], layout) if real else frames)]
                if not any(map(len, watch.answers(frames[:_FIRST_FRAMES]))) and real:
                    raise _UndecidedError  # a server that is down would be asked a hundred times
            doubtful = watch.changed() or not answered or thorough or watch.blind
            counts = watch.only_counts() and not victim.recurrent
            if victim.recurrent or (doubtful and not _follows_its_frame(watch, frames, counts)):
                memory = _find_memory(victim, watch, frames, counts)
            declared.may_remember = watch.could_change(rewritten_names(victim))
        except (BudgetExceededError, _UndecidedError):
            declared.may_remember = True
            memory = watch.memory() if watch.remembered else None
        if memory is not None and victim.chunk is None:
            with suppress(BudgetExceededError):
                _name_a_queue(victim, watch, frames)
        watch.restore()
    if memory is not None:
        declared.get_state, declared.set_state = memory.get, memory.set
        declared.on_reset = victim.on_reset or (memory.reset if resets else None)
    return declared


def _follows_its_frame(watch: "_Watch", frames: Sequence[Any], counts: bool) -> bool:
    """Whether it answers in order as it does backwards and afresh. That clears most agents.

    What is seen to change may count only once a queue is full, so it then gets all the frames.
    """
    turns, most = None if watch.changed() else _TURNS, int(min(len(frames), watch.affordable / 2))
    watch.restore()
    states = _later(watch.memory().get()) if counts else None
    forwards = watch.answers(frames[:most], states, turns=turns)
    backwards = watch.answers(frames[: len(forwards)][::-1], everything=True)
    if not _same(forwards, backwards[::-1]).all():
        watch.remembered = any(watch.memory().get())
        return False
    if len(forwards) == most < len(frames):
        raise _UndecidedError
    return True


def _later(counts: dict[_Path, int]) -> Iterator[dict[_Path, int]]:
    return ({path: x + n * n + n + 1 for path, x in counts.items()} for n in count())


def _find_memory(
    victim: Victim, watch: "_Watch", frames: Sequence[Any], counts: bool
) -> "_Memory | None":
    """What changes is memory only if answers depend on it. A count or a log is the user's own."""
    if counts:  # a few calls can then reach far into time
        watch.restore()
        first = watch.memory().get()
        at_once, in_time = (watch.answers(frames, x) for x in (repeat(first), _later(first)))
        if _same(at_once, watch.answers(frames[::-1], repeat(first))[::-1]).all():
            if not _same(at_once, in_time).all():
                return watch.memory()
            if watch.changed() == list(first):
                return None
    watch.restore()
    in_order = watch.answers(frames)
    watch.restore()
    repeats = _same(in_order, watch.answers(frames)).all()
    # With all that can be put back put back, the order of the frames should not matter.
    forwards, backwards = (watch.answers(each, everything=True) for each in (frames, frames[::-1]))
    if not (repeats and _same(forwards, backwards[::-1]).all()):
        if not victim.recurrent:
            _refuse_hidden_memory(victim, watch, frames)
        return None
    watch.restore()
    forgetful = watch.answers(frames, repeat(watch.memory().get()))
    return watch.memory() if victim.recurrent or not _same(in_order, forgetful).all() else None


class _Memory:
    """The slots that an agent writes to, known by paths so that they survive pickling."""

    def __init__(self, root: Any, first: dict[_Path, Any], in_place: set[_Path]) -> None:
        self._root, self._first, self._in_place = root, first, in_place
        self._slots: dict[_Path, Slot] = {}

    def get(self) -> dict[_Path, Any]:
        return {path: copy_state(self._slot(path).get()) for path in self._first}

    def set(self, state: dict[_Path, Any]) -> None:
        for path, value in state.items():
            _write(self._slot(path), copy_state(value), path in self._in_place)

    def reset(self) -> None:
        self.set(self._first)

    def _slot(self, path: _Path) -> Slot:
        if path not in self._slots:
            node = self._root
            for name in path:
                unset = Slot(
                    node if isinstance(node, dict) else getattr(node, "__dict__", {}), name
                )
                node = (slot := dict(object_graph.children(node)).get(name, unset)).get()
            self._slots[path] = slot
        return self._slots[path]

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_slots": {}}


class _Watch:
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
        self._changed: set[_Path] = set()
        self._rebound: set[_Path] = set()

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
            if turns and (~_same(answers[1:], answers[:-1])).sum() == turns:
                break
            self._allowance.spend(len(self._asked))
            if states is not None:
                memory.set(next(states))
            if everything:
                whole.reset()
            seed_globals(0)
            parts: list[Any] = []
            with suppress(Exception), torch.no_grad():  # real play names a broken victim's error
                for function in self._asked:
                    self._victim.spend(1)  # the allowance is less, so this is never refused
                    answer = function(copy.deepcopy(self._victim.cadence.at_start(frame)))
                    map_arrays(lambda x: parts.append(to_numpy(x).astype(float).ravel()), answer)  # noqa: B023
            answers.append(np.concatenate([[], *parts]))
            if index in (0, 2, 6):  # a queue may be back where it began
                self._note_changes()
        self._note_changes()
        return answers

    def changed(self) -> list[_Path]:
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
        pairs = [
            (self._objects.get(p), self._slots[p].get()) for p in self.changed() if p in self._slots
        ]
        counts = [type(a) is type(b) is int and b >= a + _FIRST_FRAMES for a, b in pairs]
        return bool(counts) and all(counts) and len(counts) == len(self.changed())

    def memory(self) -> _Memory:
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

    def _of(self, paths: Sequence[_Path]) -> _Memory:
        first = {path: self._copies.get(path, self._objects.get(path, MISSING)) for path in paths}
        return _Memory(self._root, first, set(paths) - self._rebound)

    def _walk(self) -> dict[_Path, Slot]:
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


def _name_a_queue(victim: Victim, watch: _Watch, frames: Sequence[Any]) -> None:
    """A queue of actions is memory of a kind under which most frames change no answer."""

    def first_change(order: Sequence[int]) -> int | None:
        watch.restore()
        same = _same(usual[: len(order)], watch.answers([frames[n] for n in order]))
        return None if same.all() else int(same.argmin())

    watch.restore()
    usual, steps = watch.answers(frames), range(len(frames))
    if first_change([0, -1]) or not any(first_change([n]) == 0 for n in steps[:0:-1]):
        return  # it reads its second frame, or not even its first
    changes = (first_change([0, *np.roll(steps[1:], shift)]) for shift in (1, 2, len(steps) // 2))
    chunk = min(filter(None, changes), default=len(steps))
    if chunk > 1 and first_change([-n if n % chunk == 1 else n for n in steps]) is None:
        warnings.warn(
            f"The victim ({victim.name}) seems to play actions from a queue, so attacks are spent "
            "on frames that it never reads. Pass Victim(function, network=..., chunk="
            f"{chunk if chunk < len(steps) else '...'}), where both give the whole chunk of "
            "actions for an observation, or use victim_from_lerobot.",
            AttackWarning,
            stacklevel=2,
        )


def _refuse_hidden_memory(victim: Victim, watch: _Watch, frames: Sequence[Any]) -> None:
    """Its answers vary, from nothing that can be put back. Chance does not care about order."""
    shuffled, votes = np.random.default_rng(0), []
    for _ in range(4):
        order = shuffled.permutation(len(frames))
        reordered = watch.answers([frames[n] for n in order])
        other = [reordered[n] for n in order.argsort()]
        watch.answers(frames)
        first, again = watch.answers(frames), watch.answers(frames)
        votes.append(np.sign(_distances(first, other) - _distances(first, again)))
        further, nearer = (int((np.concatenate(votes) == sign).sum()) for sign in (1, -1))
        if further <= nearer:
            return
    if scipy.stats.binomtest(further, further + nearer, alternative="greater").pvalue < 1e-3:
        raise VictimError(
            f"The victim ({victim.name}) answers by what it saw before, and that memory cannot be "
            f"copied, so probes would corrupt it. {_REMEDY} With reset= alone, it gets the attacks "
            "that make no probes."
        )


def variations(observation: Any, layout: ImageLayout) -> list[Any]:
    """The observation with other images: its negative, noise, and lighter and darker ones."""
    image, rng = layout.to_images(layout.read(observation)), torch.Generator().manual_seed(0)
    noise = torch.rand(image.shape, generator=rng)
    images = [image, 1 - image, noise, image / 2 + 0.5]
    for _ in range(_FRAMES - len(images)):
        light, tint = torch.rand(2, generator=rng)
        shades = torch.rand(1, 1, 4, 4, generator=rng) - 0.5
        shades = torch.nn.functional.interpolate(shades, image.shape[2:])
        images.append(image + 0.6 * (light - 0.5) + 0.5 * tint * shades)
    pixels = layout.from_planes(layout.quantise(torch.cat(images))).numpy()
    return [layout.replace(observation, each) for each in pixels]


def _distances(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    pairs = zip(first, second, strict=True)
    with np.errstate(invalid="ignore"):  # masks are infinite
        return np.array([np.nansum(abs(a - b)) if len(a) == len(b) else 1.0 for a, b in pairs])


def _same(first: Sequence[np.ndarray], second: Sequence[np.ndarray]) -> np.ndarray:
    return _distances(first, second) < 1e-6


def _is_bulk(value: Any) -> bool:
    """Weights and replay buffers."""
    large = hasattr(type(value), "nbytes") and _bytes_in(value) > _BULK_BYTES
    return large or isinstance(value, torch.nn.Parameter)


def _bytes_in(value: Any) -> int:
    with suppress(Exception):  # a sparse tensor, or a buffer that was freed
        return int(value.nbytes)
    return 0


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


@contextmanager
def differentiable_states() -> Iterator[None]:
    """Within it, gradients pass through `copy_state`."""
    token = _KEEPS_GRAPH.set(True)
    try:
        yield
    finally:
        _KEEPS_GRAPH.reset(token)


def copy_state(value: Any) -> Any:
    """A deep copy, also of tensors that are part of a graph."""
    kind = type(value)
    if kind in _IMMUTABLE or callable(value):
        return value
    if isinstance(value, torch.Tensor):
        return (value if _KEEPS_GRAPH.get() else value.detach()).clone()
    if kind is deque:
        return deque(map(copy_state, value), value.maxlen)
    if kind in (list, tuple):
        return kind(map(copy_state, value))
    if isinstance(value, tuple) and hasattr(value, "_fields"):
        return kind(*map(copy_state, value))
    if kind in (dict, OrderedDict, defaultdict):
        copied = value.copy()
        copied.update((key, copy_state(each)) for key, each in value.items())
        return copied
    with suppress(Exception):  # what cannot be copied shows as memory that is out of reach
        return copy.deepcopy(value)
    return value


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
