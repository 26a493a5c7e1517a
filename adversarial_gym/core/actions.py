"""One action convention: flat vectors, one-hot if discrete and in [-1, 1] if continuous."""

from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError


class ActionCodec:
    def __init__(self, space: spaces.Space) -> None:
        self.space: Any = space
        self.discrete = isinstance(space, spaces.Discrete)
        if isinstance(space, spaces.Discrete):
            self.size = int(space.n)
        elif isinstance(space, spaces.Box):
            self.size = spaces.flatdim(space)
            bounded = (space.bounded_below & space.bounded_above) & (space.high > space.low)
            low, high = np.where(bounded, space.low, -1.0), np.where(bounded, space.high, 1.0)
            self._centre = torch.tensor((high + low) / 2, dtype=torch.float32).flatten()
            self._radius = torch.tensor((high - low) / 2, dtype=torch.float32).flatten()
        else:
            raise UsageError(
                f"This needs a Discrete or Box action space, not {space}. Convert it, for "
                "instance with gymnasium.wrappers.TransformAction."
            )

    def encode(self, actions: Tensor) -> Tensor:
        """A batch of the env's actions as `(B, size)` floats."""
        if self.discrete:
            return F.one_hot(actions.long() - int(self.space.start), self.size).float()
        flat = actions.reshape(len(actions), self.size).float()
        return (flat - self._centre.to(flat.device)) / self._radius.to(flat.device)

    def scale(self, vectors: Tensor) -> Tensor:
        """The differentiable inverse of `encode`, for continuous actions."""
        flat = vectors * self._radius.to(vectors.device) + self._centre.to(vectors.device)
        return flat.reshape(len(vectors), *self.space.shape)

    def decode(self, vector: Tensor) -> Any:
        """One vector, or one row of scores, as an action of the env."""
        if self.discrete:
            return int(vector.argmax()) + int(self.space.start)
        action = self.scale(vector.cpu()[None])[0].numpy()
        return action.clip(self.space.low, self.space.high).astype(self.space.dtype)
