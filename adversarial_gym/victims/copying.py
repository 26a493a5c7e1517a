"""A victim with weights and a memory of its own, which can be trained and leave the original be."""

import copy
from collections.abc import Mapping, Sequence
from types import CellType, FunctionType, ModuleType
from typing import Any

import gymnasium as gym
from torch import Tensor, nn

from adversarial_gym.victims.inspection import object_graph
from adversarial_gym.victims.inspection.ownership import is_users_function, library_objects
from adversarial_gym.victims.victim import Victim

_UNCOPYABLE = ("_io", "_thread")  # the modules of files and locks


def copy_victim(victim: Victim) -> Victim:
    """A deep copy that also enters functions, which may hold a network in a closure or a global."""
    memo = library_objects()
    memo |= {id(each): each for each in _reached(victim, memo) if _is_shared(each)}
    reached = [victim, *(each for each in _reached(victim, memo) if id(each) not in memo)]
    # torch refuses to copy a tensor in a graph, such as SB3's latest distribution.
    memo |= {id(x): x.detach().clone() for x in reached if isinstance(x, Tensor) and x.grad_fn}
    victims = [each for each in reached if isinstance(each, Victim)]
    memo |= {id(each): copy.copy(each) for each in victims}
    functions = (each for each in reached if isinstance(each, FunctionType))
    _copy_functions([x for x in functions if x.__closure__ or is_users_function(x)], memo)
    for each in victims:
        vars(memo[id(each)]).update(copy.deepcopy(vars(each), memo))
    if isinstance(victim.module, nn.Module):
        _tie(memo[id(victim)].module, victim.module, memo)
    return memo[id(victim)]


def module_of(victim: Victim) -> nn.Module | None:
    """The one that it names, or else the one that holds every other that its network reaches."""
    if isinstance(victim.module, nn.Module):
        return victim.module
    found = [x for x in _reached(victim.network, library_objects()) if isinstance(x, nn.Module)]
    return next((each for each in found if set(found) <= set(each.modules())), None)


def _tie(twin: nn.Module, module: nn.Module, memo: dict[int, Any]) -> None:
    """Parameters that share memory still do. torch and tensordict clone each on its own."""
    originals = dict(module.named_parameters(remove_duplicate=False))
    for name, each in twin.named_parameters():
        if type(original := originals.get(name)) is nn.Parameter and each is not original:
            each.data = copy.deepcopy(original.detach(), memo)


def _reached(root: Any, closed: Mapping[int, Any]) -> list[Any]:
    values = (slot.get() for slot in object_graph.walk([root], closed).values())
    return list({id(each): each for each in values}.values())


def _is_shared(value: Any) -> bool:
    return isinstance(value, type | ModuleType | gym.Env) or type(value).__module__ in _UNCOPYABLE


def _copy_functions(functions: Sequence[FunctionType], memo: dict[int, Any]) -> None:
    """Those that share a cell or their globals still do."""
    cells, scopes = dict[int, CellType](), dict[int, dict[str, Any]]()
    for each in functions:
        closure = tuple(cells.setdefault(id(cell), CellType()) for cell in each.__closure__ or ())
        scope = each.__globals__
        scope = scopes.setdefault(id(scope), dict(scope)) if is_users_function(each) else scope
        memo[id(each)] = FunctionType(each.__code__, scope, each.__name__, None, closure)
    for each in functions:
        twin = memo[id(each)]
        for name in ("__defaults__", "__kwdefaults__", "__dict__"):
            setattr(twin, name, _copied(getattr(each, name), memo))
        for (_, slot), (_, own) in zip(*map(object_graph.children, (each, twin)), strict=True):
            if isinstance(slot.holder, CellType) or slot.holder is each.__globals__:
                own.set(_copied(slot.get(), memo))


def _copied(value: Any, memo: dict[int, Any]) -> Any:
    """What cannot be copied, such as a connection, is shared."""
    known = len(memo)
    try:
        return copy.deepcopy(value, memo)
    except Exception:
        while len(memo) > known:  # half-built copies
            memo.popitem()
        return value
