"""The spaces that a saved network was trained on, in a form that a manifest can hold."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.layout import ImageLayout


class EnvSpaces:
    """An env's image and actions. Other entries of a `Dict` observation are left out."""

    def __init__(self, description: dict[str, Any]) -> None:
        self.description = description
        space = build_space(description["image"])
        for name in reversed(description["path"]):
            space = spaces.Dict({name: space})
        self.layout = ImageLayout(space, description["axes"])
        self.codec = action_codec(build_space(description["actions"]))

    @classmethod
    def of(cls, env: Any, layout: str | None = None, key: str | None = None) -> "EnvSpaces":
        """Those of a live env."""
        found = ImageLayout(env.observation_space, layout, key)
        if not isinstance(actions := env.action_space, spaces.Discrete | spaces.Box):
            raise UsageError(f"This needs a Discrete or Box action space, not {actions}.")
        description = {
            "image": describe_space(found.space),
            "path": list(found.path),
            "axes": found.axes,
            "actions": describe_space(actions),
        }
        return cls(description)

    def images(self, batch: Any, owner: str) -> Tensor:
        """A batch of observations, as tensors, to images. Gradients pass."""
        for name in self.layout.path:
            batch = batch[name]
        if batch.shape[1:] != self.layout.space.shape:
            raise UsageError(
                f"{owner} takes {self.layout.space.shape} observations, "
                f"not {tuple(batch.shape[1:])}."
            )
        return self.layout.to_images(self.layout.to_planes(batch))


def describe_space(space: Any) -> dict[str, Any]:
    """As JSON."""
    if isinstance(space, spaces.Dict):
        return {"dict": [[key, describe_space(entry)] for key, entry in space.items()]}
    if isinstance(space, spaces.Tuple):
        return {"tuple": list(map(describe_space, space))}
    if isinstance(space, spaces.Discrete):
        return {"n": int(space.n), "start": int(space.start)}
    if isinstance(space, spaces.MultiDiscrete):
        return {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
    if isinstance(space, spaces.MultiBinary):
        return {"buttons": np.asarray(space.n).tolist()}
    if not isinstance(space, spaces.Box):
        raise UsageError(
            f"A network cannot read {space}. Drop it, for instance with "
            "gymnasium.wrappers.FilterObservation."
        )
    bounds = {"low": _shorten(space.low), "high": _shorten(space.high)}
    return {"shape": list(space.shape), "dtype": str(space.dtype), **bounds}


def _shorten(bound: np.ndarray) -> Any:
    return bound.flat[0].item() if (bound == bound.flat[0]).all() else bound.tolist()


def build_space(description: Mapping[str, Any]) -> spaces.Space:
    """The inverse of `describe_space`."""
    if "dict" in description:
        return spaces.Dict([(key, build_space(entry)) for key, entry in description["dict"]])
    if "tuple" in description:
        return spaces.Tuple(map(build_space, description["tuple"]))
    if "nvec" in description:
        return spaces.MultiDiscrete(description["nvec"], start=description["start"])
    if "buttons" in description:
        return spaces.MultiBinary(description["buttons"])
    if "n" in description:
        return spaces.Discrete(description["n"], start=description["start"])
    shape, dtype = tuple(description["shape"]), description["dtype"]
    low, high = (np.full(shape, description[side], dtype) for side in ("low", "high"))
    return spaces.Box(low, high, shape, dtype)
