"""Two Atari DQNs that this project did not train, loaded as a user would load their own.

The weights are those of ssg-research/ad3-action-distribution-divergence-detector (commit 6f8ae73,
Apache-2.0), converted to `pong-dqn.safetensors` and `freeway-dqn.safetensors`. Point
`THIRD_PARTY_AGENTS` at their folder and, from this one, pass `--victim third_party:pong`.
"""

import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import adversarial_gym as ag


class DuelingDQN(nn.Module):
    def __init__(self, game: str) -> None:
        super().__init__()
        weights = load_file(Path(os.environ["THIRD_PARTY_AGENTS"], f"{game}-dqn.safetensors"))
        convolutions = nn.Conv2d(4, 32, 8, 4), nn.Conv2d(32, 64, 4, 2), nn.Conv2d(64, 32, 3)
        self.cnn_layer = nn.ModuleDict({f"conv{n}": c for n, c in enumerate(convolutions, 1)})
        for name in ("action_fc", "action_value", "state_value_fc", "state_value"):
            self.add_module(name, nn.Linear(*reversed(weights[f"{name}.weight"].shape)))
        self.load_state_dict(weights)

    def forward(self, images: Tensor) -> Tensor:
        for convolution in self.cnn_layer.values():
            images = convolution(images).relu()
        features = images.flatten(1)
        advantages = self.action_value(self.action_fc(features).relu())
        value = self.state_value(self.state_value_fc(features).relu())
        return value + advantages - advantages.mean(1, keepdim=True)


def __getattr__(name: str) -> object:
    """`pong` and `freeway` give all access. `freeway_actions` is a plain, unbatched callable."""
    game, _, access = name.partition("_")
    if game not in ("pong", "freeway"):
        raise AttributeError(name)
    network = DuelingDQN(game)

    @torch.no_grad()
    def policy(observation: np.ndarray) -> int:
        return int(network(torch.tensor(observation)[None] / 255).argmax())

    if access == "actions":
        return policy
    return ag.victim_from_module(network, "q-values", preprocess=lambda pixels: pixels / 255)
