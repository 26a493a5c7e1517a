"""A batch of imagined episodes."""

import torch
from torch import Tensor

from adversarial_gym.world_model.model import WorldModel


class Dream:
    """`images` are the observations now, as uint8 `(B, C, H, W)` on the CPU."""

    def __init__(self, model: WorldModel, starts: Tensor) -> None:
        self._model, self.images = model, starts.clone()
        self._stacks = self._encode(starts)
        self._cache = model.dynamics.transformer.empty_cache(len(starts), model.device)

    def restart(self, rows: Tensor, starts: Tensor) -> None:
        """`rows` is a mask."""
        self.images[rows] = starts
        rows = rows.to(self._model.device)
        self._stacks[rows], self._cache.filled[rows] = self._encode(starts), 0

    @torch.no_grad()
    def step(
        self, actions: Tensor, sampler: torch.Generator | None = None
    ) -> tuple[Tensor, Tensor]:
        """From actions as `ActionCodec` has them, to the rewards and whether each episode ends."""
        model = self._model
        values, rewards, ends = model.dynamics.predict(
            self._stacks, actions.to(model.device), self._cache, sampler
        )
        self._stacks = torch.cat([self._stacks[:, 1:], values[:, None]], 1)
        self.images = torch.cat([self.images[:, model.channels :], model.frames(values)], 1)
        return rewards.cpu(), ends.cpu()

    def _encode(self, images: Tensor) -> Tensor:
        return self._model.frame_values(images.unflatten(1, (-1, self._model.channels)))
