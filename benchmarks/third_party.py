"""Two Atari DQNs that this project did not train, loaded as a user would load their own.

The weights are those of ssg-research/ad3-action-distribution-divergence-detector (commit 6f8ae73,
Apache-2.0), converted to `pong-dqn.safetensors` and `freeway-dqn.safetensors`. Point
`THIRD_PARTY_AGENTS` at their folder and, from this one, pass `--victim third_party:pong`.
"""

import os
from pathlib import Path

import numpy as np
import torch

import adversarial_gym as ag
from adversarial_gym.victims.reinforcement.guided import DuelingDQN


def __getattr__(name: str) -> object:
    """`pong` and `freeway` give all access. `freeway_actions` is a plain, unbatched callable."""
    game, _, access = name.partition("_")
    if game not in ("pong", "freeway"):
        raise AttributeError(name)
    network = DuelingDQN(Path(os.environ["THIRD_PARTY_AGENTS"], f"{game}-dqn.safetensors"))

    @torch.no_grad()
    def policy(observation: np.ndarray) -> int:
        return int(network(torch.tensor(observation)[None] / 255).argmax())

    if access == "actions":
        return policy
    return ag.victim_from_module(network, "q-values", preprocess=lambda pixels: pixels / 255)
