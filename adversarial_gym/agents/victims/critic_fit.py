"""Fitted Q evaluation: critics for a finished actor, on its frozen features."""

import copy

import torch
import torch.nn.functional as F

from adversarial_gym.agents.replay import Replay
from adversarial_gym.agents.victims.drq import DrQNetwork
from adversarial_gym.core.networks import follow

_BATCH_SIZE = 256


def fit_critics(network: DrQNetwork, replay: Replay, updates: int, discount: float) -> float:
    """`replay` holds whole episodes in order. Returns the last TD errors' root mean square."""
    positions = torch.arange(len(replay))
    with torch.no_grad():
        features = torch.cat(
            [network.features(replay.take(p, "image")["image"] / 255) for p in positions.split(32)]
        )
        own_actions = network.act(features)
    steps = replay.take(positions, "action", "reward", "terminated", "truncated")
    # A truncated step's successor was not stored. A terminated one needs none.
    usable = positions[steps["terminated"] | ~steps["truncated"]]
    scale = 1 / (1 - discount)  # learnt near 1, then moved into the output layers
    target = copy.deepcopy(network)
    optimiser = torch.optim.Adam(network.critics.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, updates)
    errors = []
    for _ in range(updates):
        rows = usable[torch.randint(len(usable), (_BATCH_SIZE,))]
        after = (rows + 1).clamp(max=len(replay) - 1)
        with torch.no_grad():
            future = target.values(features[after], own_actions[after]).mean(1)
            goal = steps["reward"][rows] / scale + discount * future * ~steps["terminated"][rows]
        values = network.values(features[rows], steps["action"][rows])
        loss = F.mse_loss(values, goal[:, None].expand_as(values))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        errors.append(loss.item())
        follow(target.critics, network.critics, 0.05)
    with torch.no_grad():
        for critic in network.critics:
            for parameter in critic[-1].parameters():  # type: ignore[index]
                parameter *= scale
    return scale * torch.tensor(errors[-100:]).mean().sqrt().item()
