"""Two Atari DQNs that this project did not train, loaded as a user would load their own.

The weights are those of ssg-research/ad3-action-distribution-divergence-detector (commit 6f8ae73,
Apache-2.0), converted to `pong-dqn.safetensors` and `freeway-dqn.safetensors`. Point
`THIRD_PARTY_AGENTS` at their folder and, from this one, pass `--victim third_party:pong`.

`walker`, `cheetah` and `finger` are DrQ agents trained from pixels at the fast rendering, in the
files of the same folder that `DRQ_AGENTS` names.
"""

import os
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file

import adversarial_gym as ag
from adversarial_gym.recipes.reinforcement.guided import DuelingDQN

DRQ_AGENTS = {"walker-walk": "drq-sac", "cheetah-run": "drq-sac", "finger-spin": "drq-v2"}


def __getattr__(name: str) -> object:
    """`pong` and `freeway` give all access. `freeway_actions` is a plain, unbatched callable."""
    if task := next((each for each in DRQ_AGENTS if each.startswith(f"{name}-")), None):
        return drq(task)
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


def drq(task: str) -> ag.Victim:
    file = Path(os.environ["THIRD_PARTY_AGENTS"], f"{task}-{DRQ_AGENTS[task]}.safetensors")
    parts: dict[str, dict[str, torch.Tensor]] = {"actor": {}, "encoder": {}}
    for name, weight in load_file(file).items():
        part, _, own_name = name.partition(".")
        parts[part][own_name] = weight.float()
    return ag.victim_from_drq(parts["actor"], encoder=parts["encoder"])
