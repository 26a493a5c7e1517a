"""Finding the MuJoCo model that an env draws, wherever the env keeps it."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import chain, islice
from operator import attrgetter
from types import ModuleType
from typing import Any

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.whole_games import layers

_DEPTH = 8  # of attributes: an env's list of envs, a wrapper's env, its simulator, and so on
_MOST_OBJECTS = 20_000  # a search that strays into a data set still ends
_PROPERTIES = ("unwrapped", "physics", "model", "ptr")


class Scene:
    """Where a user said that an env's model is, or else wherever it is found.

    `given` is a model, a thing that holds one, an attribute's path, or a function of the env.
    """

    def __init__(self, env: Any, given: Any = None) -> None:
        *_, base = layers(env)
        first, *_ = vars(base).get("envs") or [base]  # of a vector env
        self._given, self._base = given, getattr(first, "unwrapped", first)

    @classmethod
    def of(cls, env: Any, given: Any = None) -> "Scene | None":
        """`None` if it has no model. One that is given may not exist until the env is reset."""
        if env is None or (given is None and _find_model(*layers(env)) is None):
            return None
        scene = cls(env, given)
        if not (given is None or callable(given) or isinstance(given, str)):
            scene.given_model()
        return scene

    def given_model(self) -> Any:
        """As it is now, since a reset may have compiled a new one."""
        given = attrgetter(self._given) if isinstance(self._given, str) else self._given
        usage = (
            "scene= takes the env's MuJoCo model or its dm_control physics, the path to one such "
            'as "sim.model", or a function from the unwrapped env to one.'
        )
        try:
            holder = given(self._base) if callable(given) else given
        except (AttributeError, TypeError) as error:
            raise UsageError(f"{usage} This one failed: {error}") from error
        if (model := _find_model(holder)) is None:
            raise UsageError(f"{usage} There is none in {holder!r}.")
        return model

    def includes(self, model: Any) -> bool:
        """By its names, so that a model stands for its copies in other envs and processes."""
        return self._given is None or self.given_model().names == model.names


def _find_model(*roots: Any) -> Any:
    """The nearest to them, or `None`."""
    if (mujoco := sys.modules.get("mujoco")) is None:
        return None
    seen, level = dict[int, Any](), list(roots)
    for _ in range(_DEPTH + 1):
        fresh = {id(each): each for each in level if id(each) not in seen}
        for each in fresh.values():
            if issubclass(type(each), mujoco.MjModel):
                return each
        seen |= fresh
        level = list(islice(chain(*map(_children, fresh.values())), _MOST_OBJECTS))
    return None


def _children(node: Any) -> Iterator[Any]:
    kind = type(node)  # `isinstance` would follow a weak proxy, which may be dead
    if issubclass(kind, dict | list | tuple):
        yield from node.values() if issubclass(kind, dict) else node
    elif not issubclass(kind, type | ModuleType):
        for name in ("__dict__", *(each for each in _PROPERTIES if hasattr(kind, each))):
            with suppress(Exception):  # a property may need a reset first
                found = getattr(node, name)
                yield from found.values() if name == "__dict__" else [found]
