"""A trained world model: its networks, the real frames that it starts from, and its checkpoint."""

from dataclasses import asdict
from typing import Any

import torch
from torch import Tensor, nn

from adversarial_gym.core.checkpoint import (
    PathLike,
    blame_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from adversarial_gym.core.interface import Interface
from adversarial_gym.world_model.config import WorldModelConfig
from adversarial_gym.world_model.dynamics import Dynamics
from adversarial_gym.world_model.tokenizer import Tokenizer

KIND = "world-model"
_FRAMES_AT_ONCE = 64


class WorldModel(nn.Module):
    """Made by `train_world_model`, and run by `WorldModelEnv`. `training_record` says how."""

    def __init__(self, interface: Interface, channels: int, config: WorldModelConfig) -> None:
        super().__init__()
        self.interface, self.channels, self.config = interface, channels, config
        planes, height, width = interface.layout.shape
        self.tokenizer = Tokenizer((channels, height, width), config)
        self.dynamics = Dynamics(planes // channels, interface.codec.size, config)
        self.starts = torch.zeros(0, planes, height, width, dtype=torch.uint8)
        self.training_record: dict[str, Any] = {}

    @property
    def device(self) -> torch.device:
        return self.tokenizer.background.device

    @torch.no_grad()
    def frame_values(self, frames: Tensor) -> Tensor:
        """uint8 `(..., c, H, W)` to their tokens, as values `(..., digits)`."""
        batches = frames.flatten(0, -4).split(_FRAMES_AT_ONCE)
        digits = torch.cat([self.tokenizer.encode(batch.to(self.device)) for batch in batches])
        return self.tokenizer.to_values(digits).unflatten(0, frames.shape[:-3])

    @torch.no_grad()
    def frames(self, values: Tensor) -> Tensor:
        batches = self.tokenizer.to_tokens(values).flatten(0, -2).split(_FRAMES_AT_ONCE)
        frames = torch.cat([self.tokenizer.decode(batch).cpu() for batch in batches])
        return frames.unflatten(0, values.shape[:-1])

    def save(self, folder: PathLike) -> None:
        details = {
            "interface": self.interface.description,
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
        manifest, weights = load_checkpoint(folder, KIND)
        with blame_checkpoint(folder), torch.random.fork_rng(devices=[]):
            config = WorldModelConfig(**manifest["network"])
            model = cls(Interface(manifest["interface"]), manifest["channels"], config)
            model.starts, model.training_record = weights.pop("starts"), manifest["training"]
            model.load_state_dict(weights)
        return model.requires_grad_(False)

    def __deepcopy__(self, memo: dict[int, Any]) -> "WorldModel":
        return self  # Gymnasium copies and compares specs, and a copy would be unequal


def _stored(name: str, tensor: Tensor) -> Tensor:
    return tensor if name.endswith("reward_moments") else tensor.half()  # rewards may be huge
