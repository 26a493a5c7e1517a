"""Whether a resumed run still has its agent and its env, told without calling either.

They are known by the user's code, by their weights, and by the values that this code reads and
never writes. What it writes is a counter, a log or a memory.
"""

import inspect
import os
import re
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from enum import Enum
from functools import cached_property, partial
from numbers import Number
from types import FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import gymnasium as gym
import numpy as np
from torch import nn

from adversarial_gym.spaces.whole_games import View
from adversarial_gym.victims.inspection.bytecode import Names, names_in
from adversarial_gym.victims.inspection.object_graph import children, digest, is_data
from adversarial_gym.victims.inspection.ownership import PACKAGE, is_users, is_users_function
from adversarial_gym.victims.victim import Victim

_Named = Iterator[tuple[str, Any]]
_TIMESTAMP = 1e9  # no setting is this large, and the seconds since 1970 are
# A path, a date or an id.
_RUN_NAME = re.compile(r"^[/~]|^\w:\\|\d{4}-\d\d-\d\d|(?=\d*[a-f])[\da-f]{8}")
# These say how it is run, and not what it is.
_MODES = ("device", "num_envs", "vectorization_mode", "verbose")
_CHECKERS = (gym.wrappers.OrderEnforcing, gym.wrappers.PassiveEnvChecker)  # `gym.make` adds them
_ENTRY_POINTS = ("__call__", "forward", "reset", "step")  # called from outside the user's code
# Where Gymnasium keeps constructors' arguments and a vector's envs, and torch a script's source.
_RECORDS = ("saved_kwargs", "ezpickle_kwargs", "envs", "code")
_LONG = 100  # a longer list of plain values is hashed whole, which is faster


def identify(agent: Any, env: Any, make_env: Callable[[], Any] | None = None) -> dict[str, str]:
    """Digests that are equal in any process. Take them before the run plays.

    `agent` is a `Victim`, or a list of it and anything else that must stay the same. `env` is the
    built env, single or vector. Its factory counts only if it hides its envs in other processes.
    """
    parts = {"agent": _Survey(agent), "env": _Survey(env)}
    if not parts["env"].saw_an_env:
        parts["env"] = _Survey([env, make_env])
    identity = {"python": sys.implementation.cache_tag}
    for name, survey in parts.items():
        identity |= {f"{name} code": digest(survey.code), f"{name} values": digest(survey.values)}
    return identity


def differences(stored: Mapping[str, Any], now: Mapping[str, str]) -> list[str]:
    """What has changed, in words. Another Python compiles the same source to other code."""
    kinds = {"values": "weights or settings have"}
    if stored.get("python") == now["python"]:
        kinds["code"] = "code has"
    return [
        f"another {name}: its {words} changed"
        for name in ("agent", "env")
        for kind, words in kinds.items()
        if stored.get(f"{name} {kind}") != now[f"{name} {kind}"]
    ]


def rewritten_names(agent: Victim) -> set[str]:
    """Those that the user's code both writes and reads as it answers."""
    read, assigned, mutated = _Survey([agent.policy, agent.scores]).names
    return read & (assigned | mutated)


class _Survey:
    """Gathers sets, so that neither the adapter nor the number of envs around a value matters."""

    def __init__(self, root: Any) -> None:
        self.names, known = Names(set(_ENTRY_POINTS), set(), set()), None
        while known != (known := sum(map(len, self.names))):  # names lead to code, and it to names
            self._gather(root)

    @property
    def values(self) -> set[str]:
        return {f"{name} {_digest(value)}" for name, value in self._leaves}

    def _gather(self, root: Any) -> None:
        self.code, self._leaves, self.saw_an_env = set[str](), list[tuple[str, Any]](), False
        waiting, seen = deque([("", root)]), {}
        while waiting:
            name, value = waiting.popleft()
            if name.lstrip("_") in _MODES:
                continue
            long = isinstance(value, list | tuple) and len(value) > _LONG and is_data(value)
            if long or isinstance(value, Number | str | bytes | Enum) or _is_array(value):
                self._leaves.append((name.lstrip("_"), value))
            elif id(value) not in seen:
                seen[id(value)] = value
                waiting.extend(self._parts(name, value))

    def _parts(self, name: str, node: Any) -> _Named:
        if isinstance(node, Victim):
            yield from ((x, getattr(node, x)) for x in ("policy", "scores", "network", "critic"))
        elif isinstance(node, View):
            yield name, node.viewed
        elif isinstance(node, FunctionType):
            yield from self._function(name, node)
        elif isinstance(node, MethodType | partial):
            yield from ((name, slot.get()) for _, slot in children(node))
        elif isinstance(node, property | cached_property):
            yield name, node.fget if isinstance(node, property) else node.func
        elif isinstance(node, list | tuple | deque):
            yield from ((f"{name}[{index}]", each) for index, each in enumerate(node))
        elif isinstance(node, set | frozenset):
            yield from ((name, each) for each in node)
        elif isinstance(node, Mapping) and node is not os.environ:
            entries = ((str(key), each) for key, each in node.items() if " at 0x" not in str(key))
            yield from self._constant(entries) if name in self.names.mutated else entries
        elif isinstance(node, type):
            yield from self._class(node)
        elif type(node).__name__ == "PjitFunction":  # once pickled, `jax.jit` shows it nowhere else
            yield name, node.__getstate__()["fun"]
        elif inspect.isroutine(node):
            yield name, getattr(node, "__name__", None)
            yield name, getattr(node, "__wrapped__", getattr(node, "__self__", None))
        elif not isinstance(node, ModuleType):
            yield from self._object(name, node)

    def _function(self, name: str, function: FunctionType) -> _Named:
        held = ((key.split()[-1].split(".")[-1], slot.get()) for key, slot in children(function))
        ours = function.__globals__.get("__name__", "").startswith(PACKAGE)
        if is_users_function(function):
            self.code.add(digest(function))
            for names, more in zip(self.names, names_in(function.__code__), strict=True):
                names.update(more)
            yield from self._constant(held, "<defaults>", "<keywords>")
        elif ours or "<locals>" in function.__code__.co_qualname:
            yield from ((key, each) for key, each in held if callable(each))  # it wraps them
        else:
            yield name, function.__qualname__

    def _class(self, kind: type) -> _Named:
        bases = [base for base in kind.__mro__ if not is_users(base.__module__)]
        if bases[0] is kind and not kind.__module__.startswith(PACKAGE):
            yield "type", kind.__name__
        members = [(key.split(".")[-1], slot.get()) for key, slot in children(kind)]
        # What a constructor assigns is a setting, so only its text counts.
        self.code.update(digest(each) for key, each in members if key == "__init__")
        running = [(key, each) for key, each in members if key != "__init__"]
        # A library calls the methods that override its own.
        hooks = (key for key, _ in running if any(callable(getattr(x, key, None)) for x in bases))
        yield from self._constant(running, *hooks)

    def _object(self, name: str, node: Any) -> _Named:
        kind, home = type(node), type(node).__module__.partition(".")[0]
        held = {str(key): slot.get() for key, slot in children(node) if not _is_cached(kind, key)}
        is_module, is_env = isinstance(node, nn.Module), _is_env(node)
        if is_module or not is_users(kind.__module__):
            held.pop("training", None)  # a mode that is set for each call
        if is_module:
            held |= dict(node.named_children()) | dict(node.named_buffers(recurse=False))
            # By their whole paths, or two layers could trade places unnoticed.
            yield from node.named_parameters()
        if isinstance(node, gym.Env) and node.unwrapped is node and home != PACKAGE:
            self.saw_an_env = True
        if isinstance(node, _CHECKERS):
            yield "env", node.env
        elif is_users(kind.__module__) or isinstance(node, SimpleNamespace) or home == "argparse":
            yield "type", kind
            yield from self._constant(held.items(), *_settings(node, held))
        elif home in sys.stdlib_module_names:
            yield name, held.get("__wrapped__")
        elif is_module or is_env or home == PACKAGE:
            yield "type", kind
            yield from ((key, held[key]) for key in _settings(node, held))
        elif (jax := sys.modules.get("jax")) and not jax.tree_util.all_leaves([node]):
            yield name, jax.tree.leaves(node)  # a layer of Equinox or Flax
        else:  # beside its networks, a learner holds much that a reloaded one lacks
            networks = [key for key, each in held.items() if isinstance(each, nn.Module)]
            yield from ((key, held[key]) for key in networks or _settings(node, held))
        if is_env and (spec := held.get("spec")):
            yield "id", None if is_users(kind.__module__) else spec.id
            yield "kwargs", spec.kwargs

    def _constant(self, held: Any, *always: str) -> _Named:
        """The values that the user's code reads, or that count `always`, and that it leaves be."""
        read, assigned, mutated = self.names
        for name, value in held:
            changes = name in mutated and (
                isinstance(value, Number | list | deque | set) or _is_array(value)
            )
            if (name in read or name in always) and name not in assigned and not changes:
                yield name, value


def _settings(node: Any, held: Mapping[str, Any]) -> list[str]:
    """The attributes that its constructors name, its parts, and what it has been fitted to."""
    constructors = (inspect.unwrap(base.__init__) for base in type(node).__mro__)  # type: ignore[misc]
    codes = (each.__code__ for each in constructors if isinstance(each, FunctionType))
    names = {
        x for code in codes for x in code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    }
    names |= {*_RECORDS, *(node._buffers.keys() if isinstance(node, nn.Module) else ())}
    state = _written_by(type(node)) if _is_env(node) else set()

    def counts(key: str, value: Any) -> bool:
        fitted = key.endswith("_") and _is_array(value)  # as scikit-learn names its weights
        part = isinstance(value, nn.Module) or (_is_env(node) and _is_env(value))
        named = key in names or key.strip("_<>") in names
        return (named and key not in state) or fitted or part

    return [key for key, value in held.items() if counts(key, value)]


def _written_by(kind: type) -> set[str]:
    """The names that its methods write to once it is built."""
    members = (item for base in kind.__mro__ for item in vars(base).items())
    methods = (x for name, x in members if isinstance(x, FunctionType) and name[:2] != "__")
    found = (names_in(each.__code__) for each in methods)
    return {name for names in found for name in names.assigned | names.mutated}


def _is_cached(kind: type, name: str) -> bool:
    return isinstance(inspect.getattr_static(kind, name, None), cached_property)


def _is_env(value: Any) -> bool:
    return hasattr(type(value), "step") and hasattr(type(value), "reset")


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__")


def _digest(value: Any) -> str:
    """The same for all that merely names one run: a time, a path or an id."""
    if isinstance(value, str):
        return "" if _RUN_NAME.search(value) and "\n" not in value else value
    if isinstance(value, int | float) and value > _TIMESTAMP:
        return ""
    if isinstance(value, Number | Enum):
        return str(value)
    with suppress(Exception):  # another framework's array converts itself
        value = value if is_data(value) else np.asarray(value)
    return digest(value)
