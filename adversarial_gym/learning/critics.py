"""Critics for an agent that was distilled, by fitted Q evaluation on its frozen features."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.learning.networks import follow, mlp
from adversarial_gym.learning.replay import Batch

STEP_KEYS = ("action", "reward", "terminated", "truncated")
_BATCH_SIZE = 256


class TwinCritics(nn.ModuleList):
    """From features and actions to `(B, 2)` values."""

    def __init__(self, inputs: int, hidden: int) -> None:
        super().__init__(mlp(inputs, hidden, 1, nn.ReLU) for _ in range(2))

    def forward(self, features: Tensor, actions: Tensor) -> Tensor:
        joint = torch.cat([features, actions], -1)
        return torch.cat([critic(joint) for critic in self], -1)


def fit_critics(
    critics: TwinCritics,
    features: Tensor,
    own_actions: Tensor,
    steps: Batch,
    updates: int,
    discount: float,
) -> float:
    """The `steps` are episodes in order. Returns the last TD errors' root mean square."""
    # A truncated step's successor was not stored. A terminated one needs none.
    usable = (steps["terminated"] | ~steps["truncated"]).nonzero()[:, 0]
    if not len(usable):  # every episode is one step long
        steps = steps | {"terminated": steps["truncated"]}
        usable = steps["terminated"].nonzero()[:, 0]
    scale = 1 / (1 - discount)  # learnt near 1, then moved into the output layers
    target = copy.deepcopy(critics)
    optimiser = torch.optim.Adam(critics.parameters(), 1e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1.0, 0.05, updates)
    errors = []
    for _ in range(updates):
        rows = usable[torch.randint(len(usable), (_BATCH_SIZE,))]
        after = (rows + 1).clamp(max=len(features) - 1)
        with torch.no_grad():
            future = target(features[after], own_actions[after]).mean(1)
            goal = steps["reward"][rows] / scale + discount * future * ~steps["terminated"][rows]
        values = critics(features[rows], steps["action"][rows])
        loss = F.mse_loss(values, goal[:, None].expand_as(values))
        optimiser.zero_grad()
        loss.backward()
        optimiser.step()
        schedule.step()
        errors.append(loss.item())
        follow(target, critics, 0.05)
    with torch.no_grad():
        for critic in critics:
            for parameter in critic[-1].parameters():  # type: ignore[index]
                parameter *= scale
    return scale * torch.tensor(errors[-100:]).mean().sqrt().item()
