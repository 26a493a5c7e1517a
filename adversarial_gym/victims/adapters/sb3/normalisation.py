"""`VecNormalize` as a part of the agent, so that ε applies to the pixels before it."""

import copy
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.victims.adapters.sb3.version_1 import unpickle
from adversarial_gym.victims.victim import Victim


@dataclass(frozen=True)
class _Entry:
    mean: np.ndarray
    deviation: np.ndarray
    stack: tuple[int, int] | None = None
    """The axis and the number of frames, if they were stacked after normalising."""


@dataclass(frozen=True)
class Normalisation:
    """Frozen statistics, by the key of a `Dict` observation or else under `None`."""

    entries: Mapping[str | None, _Entry] = field(repr=False)
    clip: float
    learnt: bool
    """Whether they have seen any play, unlike those of a new `VecNormalize`."""

    @classmethod
    def of(cls, source: Any) -> "Normalisation | None":
        """From a `VecNormalize` or its file. `None` if it leaves observations alone."""
        if isinstance(source, str | os.PathLike):
            try:
                source = unpickle(Path(source).read_bytes())
                source.venv = None
            except Exception as error:
                raise UsageError(f"Cannot read {source} as a VecNormalize: {error}") from error
        if source is None or not source.norm_obs:
            return None
        moments = source.obs_rms if isinstance(source.obs_rms, dict) else {None: source.obs_rms}
        entries = {
            key: _Entry(each.mean.copy(), np.sqrt(each.var + source.epsilon))
            for key, each in moments.items()
        }
        return cls(entries, source.clip_obs, all(each.count > 1 for each in moments.values()))

    def fitted_to(self, space: Any) -> "Normalisation":
        """For observations that have been stacked or transposed since they were normalised."""
        entries = {
            key: _fit(entry, (space if key is None else space[key]).shape)
            for key, entry in self.entries.items()
        }
        return replace(self, entries=entries)

    def __call__(self, observations: Any) -> Any:
        """One or a batch, of arrays or of tensors, through which gradients pass."""
        if not isinstance(observations, Mapping):
            return self._apply(observations, self.entries[None])
        keys = {key or "observation": entry for key, entry in self.entries.items()}
        return {**observations, **{k: self._apply(observations[k], e) for k, e in keys.items()}}

    def before(self, victim: Victim) -> Victim:
        """The victim, taking raw observations."""

        def normalising(function: Callable[..., Any]) -> Callable[..., Any]:
            def call(observations: Any, *more: Any) -> Any:
                with evaluating(function):
                    return function(self(observations), *more)

            return call

        raw = copy.copy(victim)
        for part in ("policy", "batched_policy", "scores", "batched_scores", "network", "critic"):
            if (function := getattr(victim, part)) is not None:
                setattr(raw, part, normalising(function))
        return raw

    def _apply(self, values: Any, entry: _Entry) -> Any:
        raw = values if isinstance(values, Tensor) else torch.tensor(np.array(values)).double()
        mean, deviation = (torch.from_numpy(x).to(raw) for x in (entry.mean, entry.deviation))
        result = ((raw - mean) / deviation).clamp(-self.clip, self.clip)
        if entry.stack is not None:  # SB3 pads a new episode's stack with normalised zeros
            axis, frames = entry.stack
            own = tuple(range(-entry.mean.ndim, 0))
            shown = [
                part.ne(0).any(own, keepdim=True).expand_as(part)
                for part in raw.chunk(frames, axis)
            ]
            result = result * torch.cat([*shown[:-1], torch.ones_like(shown[-1])], axis)
        return result if isinstance(values, Tensor) else result.float().numpy()


def _fit(entry: _Entry, shape: tuple[int, ...]) -> _Entry:
    orders = [None, (2, 0, 1), (1, 2, 0)] if entry.mean.ndim == 3 else [None]
    for order in orders:
        mean, deviation = (
            x.transpose(order) if order else x for x in (entry.mean, entry.deviation)
        )
        if mean.shape == shape:
            return _Entry(mean.copy(), deviation.copy())
        for axis in (-1, -mean.ndim):
            frames = shape[axis] // mean.shape[axis]
            stacked = [np.concatenate([x] * max(1, frames), axis) for x in (mean, deviation)]
            if stacked[0].shape == shape:
                return _Entry(stacked[0], stacked[1], (axis, frames))
    raise UsageError(
        f"The VecNormalize statistics are of shape {entry.mean.shape}, and the env's observations "
        f"of shape {shape}. Build the env as it was in training."
    )
