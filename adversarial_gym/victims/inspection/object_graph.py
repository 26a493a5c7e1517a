"""What a user's callable can reach: closures, globals, attributes, weights and code.

Comparing two walks shows where an agent keeps its memory, and whether it is still the same agent.
"""

import hashlib
import random
import re
from collections import deque
from collections.abc import Container, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import chain
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    GeneratorType,
    MethodType,
    ModuleType,
)
from typing import Any, NamedTuple

import numpy as np
import torch

from adversarial_gym.victims.inspection.ownership import is_users, is_users_function

MISSING = "<not set>"
GENERATORS: Any = (np.random.Generator, np.random.RandomState, random.Random, torch.Generator)
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, np.generic, PurePath)
_SEQUENCES = (list, tuple, deque)
_MOST_SLOTS = 100_000  # a walk that strays into a data set still ends
_MOST_HASHED = 2**24  # values of one array, beyond which an even sample stands for it


class Slot(NamedTuple):
    """A place that holds a value: an entry of a dict or a list, or a closure's cell."""

    holder: Any
    key: Any

    def get(self) -> Any:
        """Its value, or `MISSING`."""
        with suppress(LookupError, ValueError):
            is_cell = isinstance(self.holder, CellType)
            return self.holder.cell_contents if is_cell else self.holder[self.key]
        return MISSING

    def set(self, value: Any) -> None:
        """`MISSING` empties it."""
        if isinstance(self.holder, CellType):
            self.holder.cell_contents = None if value is MISSING else value
        elif isinstance(self.holder, _Attributes):
            setattr(self.holder.owner, self.key, value)
        elif value is MISSING:
            self.holder.pop(self.key, None)
        else:
            self.holder[self.key] = value


@dataclass(frozen=True)
class _Attributes:
    """Of a class, or of an object with `__slots__`."""

    owner: Any

    def __getitem__(self, name: Any) -> Any:
        return getattr(self.owner, name, MISSING)


def walk(root: Any, closed: Container[int] = ()) -> dict[tuple[Any, ...], Slot]:
    """Every slot by its path, nearest first. Objects whose ids are `closed` are not entered."""
    found: dict[tuple[Any, ...], Slot] = {}
    waiting: deque[tuple[tuple[Any, ...], Any]] = deque([((), root)])
    seen, places = {id(root): root}, set()
    while waiting and len(found) < _MOST_SLOTS:
        path, node = waiting.popleft()
        for name, slot in children(node):
            value = slot.get()
            if isinstance(slot.holder, dict | CellType):
                if (id(slot.holder), slot.key) in places:
                    continue
                places.add((id(slot.holder), slot.key))
            found[*path, name] = slot
            if not is_data(value) and id(value) not in seen and id(value) not in closed:
                seen[id(value)] = value
                waiting.append(((*path, name), value))
    return found


def children(node: Any) -> Iterator[tuple[Any, Slot]]:
    """The slots that one object holds, by name."""
    if isinstance(node, FunctionType):
        for name, cell in zip(node.__code__.co_freevars, node.__closure__ or (), strict=True):
            yield name, Slot(cell, None)
        yield from _views(defaults=node.__defaults__, keywords=node.__kwdefaults__)
        if is_users_function(node):
            names = _names(node.__code__)
            for module in map(node.__globals__.get, names):
                if isinstance(module, ModuleType) and is_users(module.__name__):
                    yield from _entries(vars(module), names, f"{module.__name__}.")
            yield from _entries(node.__globals__, names, "global ")
    elif isinstance(node, MethodType):
        yield from _views(self=node.__self__, function=node.__func__)
    elif isinstance(node, BuiltinMethodType) and not isinstance(node.__self__, ModuleType):
        yield from _views(self=node.__self__)
    elif isinstance(node, partial):
        yield from _views(function=node.func, arguments=node.args, keywords=node.keywords)
    elif isinstance(node, dict):
        yield from _entries(node, [key for key in node if isinstance(key, str | int)])
    elif isinstance(node, _SEQUENCES):
        yield from ((index, Slot(node, index)) for index in range(len(node)))
    elif isinstance(node, torch.jit.ScriptModule):
        code = getattr(node, "code", "")
        weights = chain(node.named_parameters(recurse=False), node.named_buffers(recurse=False))
        names = sorted(
            {*dict(weights), *re.findall(r"self\.(\w+)", code)} - dict(node.named_children()).keys()
        )
        yield from ((name, Slot(_Attributes(node), name)) for name in names)
        yield from _views(code=code, **{f"child {k}": v for k, v in node.named_children()})
        return
    if isinstance(node, type):
        for base in filter(lambda base: is_users(base.__module__), node.__mro__):
            names = [n for n in vars(base) if n[:2] != "__" or n in ("__init__", "__call__")]
            yield from ((f"{base.__name__}.{n}", Slot(_Attributes(base), n)) for n in sorted(names))
    elif not isinstance(node, ModuleType):
        attributes = getattr(node, "__dict__", None)
        yield from _entries(attributes, list(attributes)) if isinstance(attributes, dict) else ()
        if is_users(type(node).__module__):
            slots = (n for base in type(node).__mro__ for n in vars(base).get("__slots__", ()))
            yield from ((n, Slot(_Attributes(node), n)) for n in slots if n[:2] != "__")
            yield from _views(type=type(node))


def is_data(value: Any) -> bool:
    """Whether it is only numbers, text and arrays, which are compared and copied whole."""
    if isinstance(value, (*_SEQUENCES, set, frozenset)):
        return all(map(is_data, value))
    return isinstance(value, (*_PLAIN, np.ndarray, torch.Tensor, *GENERATORS))


def digests(slots: Mapping[tuple[Any, ...], Slot]) -> dict[tuple[Any, ...], str]:
    """Of each slot's data or code. Other values are known by their types and their own slots."""
    return {path: digest(slot.get()) for path, slot in slots.items()}


def digest(value: Any) -> str:
    """Equal for equal data or code, in any process."""
    return hashlib.sha256(b"".join(_bytes(value))).hexdigest()[:16]


def _bytes(value: Any) -> Iterator[bytes]:
    if isinstance(value, torch.Tensor):
        with suppress(RuntimeError, TypeError):  # sparse, quantised and the like
            value = value.detach().cpu().flatten().contiguous().view(torch.uint8).numpy()
    elif isinstance(value, np.random.Generator):
        value = repr(value.bit_generator.state)
    elif isinstance(value, GENERATORS):
        value = value.getstate() if isinstance(value, random.Random) else value.get_state()
        yield from _bytes(value)
        return
    if isinstance(value, np.ndarray) and not value.dtype.hasobject:
        yield hashlib.sha256(value.flat[:: 1 + value.size // _MOST_HASHED].tobytes()).digest()
    elif isinstance(value, FunctionType):
        yield from _bytes(value.__code__)
    elif isinstance(value, GeneratorType) and value.gi_frame is not None:
        yield from _bytes(list(value.gi_frame.f_locals.values()))
    elif isinstance(value, CodeType):
        yield value.co_code
        yield from (part for each in (*value.co_consts, value.co_names) for part in _bytes(each))
    elif isinstance(value, set | frozenset):
        yield repr(sorted(map(digest, value))).encode()
    elif isinstance(value, _SEQUENCES):
        yield f"[{len(value)}]".encode()
        yield from (part for each in value if is_data(each) for part in _bytes(each))
    elif isinstance(value, _PLAIN) or type(value).__module__ == "itertools":
        yield repr(value).partition(" object at ")[0].encode()
    else:
        yield (value if isinstance(value, type) else type(value)).__qualname__.encode()


def _views(**values: Any) -> Iterator[tuple[str, Slot]]:
    """What cannot be assigned to."""
    return ((f"<{name}>", Slot((value,), 0)) for name, value in values.items() if value is not None)


def _entries(holder: dict[Any, Any], keys: Any, prefix: str = "") -> Iterator[tuple[Any, Slot]]:
    return ((f"{prefix}{key}", Slot(holder, key)) for key in keys if key in holder)


def _names(code: CodeType) -> list[str]:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    return [*code.co_names, *(name for each in inner for name in _names(each))]
