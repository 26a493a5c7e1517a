"""A trained world model: its networks, its checkpoint, and the episodes that it imagines."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from adversarial_gym.spaces.descriptions import EnvSpaces
from adversarial_gym.world_model.config import WorldModelConfig
from adversarial_gym.world_model.dynamics import Dynamics
from adversarial_gym.world_model.tokenizer import Tokenizer

KIND = "world-model"
_FRAMES_AT_ONCE = 64


class WorldModel(nn.Module):
    """Made by `train_world_model`, and run by `WorldModelEnv`. `training_record` says how."""

    def __init__(self, spaces: EnvSpaces, channels: int, config: WorldModelConfig) -> None:
        super().__init__()
        self.spaces, self.channels, self.config = spaces, channels, config
        planes, height, width = spaces.layout.shape
        self.tokenizer = Tokenizer((channels, height, width), config)
        self.dynamics = Dynamics(planes // channels, spaces.codec.size, config)
        self.starts = torch.zeros(0, planes, height, width, dtype=torch.uint8)
        self.training_record: dict[str, Any] = {}

    @property
    def device(self) -> torch.device:
        """That of its networks."""
        return self.tokenizer.background.device

    @torch.no_grad()
    def frame_values(self, frames: Tensor) -> Tensor:
        """uint8 `(..., c, H, W)` to their tokens, as values `(..., digits)`."""
        batches = frames.flatten(0, -4).split(_FRAMES_AT_ONCE)
        digits = torch.cat([self.tokenizer.encode(batch.to(self.device)) for batch in batches])
        return self.tokenizer.to_values(digits).unflatten(0, frames.shape[:-3])

    @torch.no_grad()
    def frames(self, values: Tensor) -> Tensor:
        """The inverse of `frame_values`, on the CPU."""
        batches = self.tokenizer.to_tokens(values).flatten(0, -2).split(_FRAMES_AT_ONCE)
        frames = torch.cat([self.tokenizer.decode(batch).cpu() for batch in batches])
        return frames.unflatten(0, values.shape[:-1])

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint that `WorldModelEnv` opens."""
        details = {
            "interface": self.spaces.description,
            "channels": self.channels,
            "network": asdict(self.config),
            "training": self.training_record,
        }
        weights = {name: _stored(name, tensor) for name, tensor in self.state_dict().items()}
        save_checkpoint(folder, KIND, details, {**weights, "starts": self.starts})

    def round_as_stored(self) -> None:
        """So that saving changes no imagined pixel."""
        self.load_state_dict({name: _stored(name, t) for name, t in self.state_dict().items()})

    @classmethod
    def load(cls, folder: PathLike) -> "WorldModel":
        """Frozen, and on the CPU."""
        manifest, weights = load_checkpoint(folder, KIND)
        with blame_checkpoint(folder), torch.random.fork_rng(devices=[]):
            config = WorldModelConfig(**manifest["network"])
            model = cls(EnvSpaces(manifest["interface"]), manifest["channels"], config)
            model.starts, model.training_record = weights.pop("starts"), manifest["training"]
            model.load_state_dict(weights)
        return model.requires_grad_(False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "WorldModel":
        return self  # Gymnasium copies and compares specs, and a copy would be unequal


def _stored(name: str, tensor: Tensor) -> Tensor:
    return tensor if name.endswith("reward_moments") else tensor.half()  # rewards may be huge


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
