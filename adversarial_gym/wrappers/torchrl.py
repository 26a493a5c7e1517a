"""Attacks and natural changes as torchrl transforms."""

import zlib
from abc import ABC, abstractmethod
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from tensordict import TensorDictBase
from torchrl.data import (
    Binary,
    Bounded,
    Categorical,
    Composite,
    MultiCategorical,
    MultiOneHot,
    OneHot,
    TensorSpec,
    Unbounded,
)
from torchrl.envs import Transform

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.wrappers.change import Change, NaturalChange
from adversarial_gym.wrappers.perturber import Controls, Perturber


class _ImageTransform(Transform, ABC):
    """Changes one image entry of a `TransformedEnv`, batched or not, on reset and on every step."""

    def __init__(self, key: Any, arguments: dict[str, Any]) -> None:
        super().__init__()
        self._key, self._arguments = key, arguments
        self._change: Change | None = None
        self._keys: dict[Any, Any] = {}
        self._steps, self._history = np.zeros(1, np.int64), 0

    def transform_observation_spec(self, spec: Composite) -> Composite:
        if self._key is None:
            self._key = "pixels" if "pixels" in spec else "observation"
        if self._key not in spec:
            raise UsageError(f"The env has no {self._key!r}. Choose key= from {list(spec.keys())}.")
        return spec

    def transform_output_spec(self, output_spec: Composite) -> Composite:
        output_spec = super().transform_output_spec(output_spec)
        if self._change is None and self.parent is not None:
            batch_axes = len(self.parent.batch_size)
            observations = output_spec["full_observation_spec"]
            image = _box(observations[self._key], batch_axes)
            if len(image.shape) > 1 and not (image.bounded_below | image.bounded_above).any():
                # ToTensorImage's spec loses its bounds. Pixels outside them are still refused.
                image = spaces.Box(0, 1, image.shape, image.dtype.type)
            self._keys = {_name(key): key for key in observations.keys(True, True)}
            entries = {
                name: _box(observations[key], batch_axes)
                for name, key in self._keys.items()
                if isinstance(observations[key], Bounded | Unbounded)
                and observations[key].dtype != torch.bool
                and observations[key].ndim > batch_axes + 1
            }
            space = spaces.Dict(entries | {_name(self._key): image})
            self._change = self._build(space, _action_space(self.parent.action_spec, batch_axes))
            self._steps = np.zeros(self.parent.batch_size.numel(), np.int64)
        return output_spec

    def _reset(self, before: TensorDictBase, after: TensorDictBase) -> TensorDictBase:
        self._built()
        flags = None if before is None else before.get("_reset", None)
        rows = np.ones(len(self._steps), bool) if flags is None else flags.cpu().numpy().ravel()
        self._steps[rows] = 0
        if rows.all():
            self._history = 0
        return self._perturb(after, rows)

    def _call(self, data: TensorDictBase) -> TensorDictBase:
        self._built()
        self._steps += 1
        return self._perturb(data, np.ones(len(self._steps), bool))

    def forward(self, data: TensorDictBase) -> TensorDictBase:
        raise UsageError(
            f"{type(self).__name__} belongs in a TransformedEnv, not in a replay buffer."
        )

    def _perturb(self, data: TensorDictBase, rows: np.ndarray) -> TensorDictBase:
        change, clean = self._built(), data[self._key]
        images = (*change.layout.images, *change.layout.companions)
        # An attack takes the one image alone, and a natural change a dict of them.
        keys = [self._keys[image.path[0]] if image.path else self._key for image in images]
        flat = [data[key].reshape(len(rows), *data[key].shape[data.ndim :]) for key in keys]
        batch = dict(zip(map(_name, keys), flat, strict=True)) if images[0].path else flat[0]
        # torchrl never tells a transform the seed. Seeding from the episode's images so far
        # makes `set_seed` repeat the attack all the same.
        self._history = zlib.crc32(clean.cpu().numpy().tobytes(), self._history)
        change.seed(self._history)
        batch, report = change.of_rows(batch, self._steps, rows)
        for image, key in zip(images, keys, strict=True):
            data[key] = image.entry(batch).view(data[key].shape)
        if isinstance(self._change, Perturber):
            linf = torch.from_numpy(report.get("attack_linf", np.zeros(len(rows), np.float32)))
            data["attack_linf"] = linf.view(*data.shape, 1).to(clean.device)
        return data

    @abstractmethod
    def _build(self, images: spaces.Dict, actions: spaces.Space) -> Change: ...

    def _built(self) -> Change:
        if self._change is None:
            self.container.output_spec  # noqa: B018
        assert self._change is not None
        return self._change


class AdversarialTransform(_ImageTransform, Controls):
    """Attacks one image entry of a `TransformedEnv`, batched or not, on reset and on every step.

    It takes `AdversarialObservationWrapper`'s arguments, and adds `"attack_linf"` to the
    observations. `key` defaults to `"pixels"`, or else `"observation"`. Append it last. A victim
    is shown that entry alone, so only pass one that reads nothing else.
    """

    def __init__(self, attack: AttackLike, *, key: Any = None, **arguments: Any) -> None:
        super().__init__(key, arguments)
        self._source = attack

    def transform_observation_spec(self, spec: Composite) -> Composite:
        spec["attack_linf"] = Unbounded((*spec.shape, 1), device=spec.device)
        return super().transform_observation_spec(spec)

    def _build(self, images: spaces.Dict, actions: spaces.Space) -> Change:
        perturber = Perturber(images[_name(self._key)], actions, self._source, **self._arguments)
        perturber.refuse_shared_state()
        return perturber


class NaturalShiftTransform(_ImageTransform):
    """`NaturalShiftWrapper` for a `TransformedEnv`. `key` is as for `AdversarialTransform`.

    That camera's depth and masks move with it. For a change to the scene, wrap the Gymnasium env.
    """

    def __init__(self, *, key: Any = None, **arguments: Any) -> None:
        super().__init__(key, arguments)

    def _build(self, images: spaces.Dict, actions: spaces.Space) -> Change:
        return NaturalChange(images, key=_name(self._key), **self._arguments)


def _name(key: Any) -> str:
    return key if isinstance(key, str) else "/".join(key)


def _box(spec: TensorSpec, batch_axes: int) -> spaces.Box:
    first = (0,) * batch_axes
    dtype: Any = torch.empty(0, dtype=spec.dtype).numpy().dtype
    low, high = (bound[first].cpu().numpy() for bound in (spec.space.low, spec.space.high))
    if spec.dtype.is_floating_point:  # torchrl writes "unbounded" as the dtype's extremes
        largest = np.finfo(dtype).max
        low, high = np.where(low > -largest, low, -np.inf), np.where(high < largest, high, np.inf)
    return spaces.Box(low.astype(dtype), high.astype(dtype), dtype=dtype)


def _action_space(spec: TensorSpec, batch_axes: int) -> spaces.Space:
    if type(spec) in (OneHot, Categorical):
        return spaces.Discrete(spec.n)
    if type(spec) in (MultiOneHot, MultiCategorical):
        return spaces.MultiDiscrete(np.reshape(spec.nvec, (-1, np.shape(spec.nvec)[-1]))[0])
    if type(spec) is Binary:
        return spaces.MultiBinary(list(spec.shape[batch_axes:]))
    return _box(spec, batch_axes) if isinstance(spec, Bounded | Unbounded) else spaces.Space()
