"""Two Atari DQNs that this project did not train, loaded as a user would load their own.

The weights are those of ssg-research/ad3-action-distribution-divergence-detector (commit 6f8ae73,
Apache-2.0), converted to `pong-dqn.safetensors` and `freeway-dqn.safetensors`. Point
`THIRD_PARTY_AGENTS` at their folder and, from this one, pass `--victim third_party:pong`.

`walker` is a DrQ-SAC agent for walker-walk at the fast rendering, trained from pixels for 304,000
env steps, in `walker-walk-drq-sac.safetensors` of the same folder.
"""

import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import adversarial_gym as ag
from adversarial_gym.recipes.reinforcement.guided import DuelingDQN


def __getattr__(name: str) -> object:
    """`pong` and `freeway` give all access. `freeway_actions` is a plain, unbatched callable."""
    if name == "walker":
        return _drq(Path(os.environ["THIRD_PARTY_AGENTS"], "walker-walk-drq-sac.safetensors"))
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


def _drq(file: Path) -> ag.Victim:
    parts: dict[str, dict[str, torch.Tensor]] = {"actor": {}, "encoder": {}}
    for name, weight in load_file(file).items():
        part, _, own_name = name.partition(".")
        parts[part][own_name] = weight.float()
    return ag.victim_from_drq(parts["actor"], encoder=parts["encoder"])
