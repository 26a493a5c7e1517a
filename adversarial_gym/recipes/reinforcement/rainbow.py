"""Rainbow (Hessel et al., 2018), at the data-efficient size of van Hasselt et al. (2019)."""

import copy
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor, nn
from torchrl.modules import NoisyLinear, reset_noise

from adversarial_gym.learning.networks import follow, initialise_for_relu
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.recipes.networks import ATOMS, LARGEST_VALUE, RainbowNetwork
from adversarial_gym.recipes.reinforcement.learner import Learner, OffPolicyConfig
from adversarial_gym.runtime.devices import mixed_precision
from adversarial_gym.spaces.descriptions import EnvSpaces


@dataclass(frozen=True)
class RainbowConfig(OffPolicyConfig):
    envs: int = 10
    round_steps: int = 100
    random_steps: int = 2_000
    updates_per_step: float = 0.08
    batch_size: int = 64
    replay_steps: int = 200_000
    return_steps: int = 10
    clip_rewards: bool = True
    noise: float = 0.3
    target_rate: float = 0.01


class Rainbow(Learner):
    Config, discrete, prioritised = RainbowConfig, True, True

    def __init__(self, spaces: EnvSpaces, config: RainbowConfig, device: torch.device) -> None:
        super().__init__(spaces, config, device)
        noisy = partial(NoisyLinear, std_init=config.noise, use_exploration_type=False)
        self.online = RainbowNetwork(spaces.layout.shape, spaces.codec.size, linear=noisy)
        initialise_for_relu(nn.ModuleList([self.online.fine, self.online.coarse]))
        self.target = copy.deepcopy(self.online).eval().requires_grad_(False)
        self.to(device)
        self.optimiser = torch.optim.Adam(self.online.parameters(), eps=1e-5, fused=True)

    def calibrate(self, planes: Tensor) -> None:
        self.online.centre = self.images(planes).mean(0)
        self.target.centre = self.online.centre.clone()

    @torch.no_grad()
    def explore(self, planes: Tensor) -> Tensor:
        self.online.apply(reset_noise)
        return self.online(self.images(planes))

    def update(self, replay: Replay, progress: float) -> Batch:
        positions, weights = replay.prioritised_positions(
            self.config.batch_size, correction=0.4 + 0.6 * progress
        )
        batch = replay.take(positions, "image", "action", "reward", "discount", "next")
        batch = {key: value.to(self.device) for key, value in batch.items()}
        rows = torch.arange(len(positions), device=self.device)
        self.online.apply(reset_noise)
        with mixed_precision(self.device):
            with torch.no_grad():
                after = self.images(batch["next"])
                future = self.target.logits(after)[rows, self.online(after).argmax(1)].softmax(1)
            images = self.images(batch["image"])
            logits = self.online.logits(images)
            guidance = self.guidance(images, logits, progress)
        returns = batch["reward"][:, None] + batch["discount"][:, None] * self.online.support
        taken = logits[rows, batch["action"].argmax(1)]
        losses = guidance - (project(future, returns) * taken.log_softmax(1)).sum(1)
        rate = self.config.learning_rate * min(1.0, 0.1 + 2 * (1 - progress))
        self.optimiser.param_groups[0]["lr"] = rate
        self.optimiser.zero_grad()
        (weights.to(self.device) * losses).mean().backward()
        self.optimiser.step()
        replay.set_priorities(positions, losses.detach().cpu())
        follow(self.target, self.online, self.config.target_rate)
        return {"loss": losses.detach().mean()}

    def guidance(self, images: Tensor, logits: Tensor, progress: float) -> Tensor:
        """A further loss for each row, which only a teacher gives."""
        return logits.new_zeros(())

    def export(self) -> RainbowNetwork:
        network = RainbowNetwork(**self.online.arguments)
        weights = {
            name.removesuffix("_mu"): each for name, each in self.online.state_dict().items()
        }
        network.load_state_dict({name: weights[name].half() for name in network.state_dict()})
        return network


def project(probabilities: Tensor, returns: Tensor) -> Tensor:
    """Share each return's probability between the two atoms around it."""
    place = (returns / LARGEST_VALUE + 1).clamp(0, 2) * (ATOMS - 1) / 2
    below = place.floor().clamp(max=ATOMS - 2)
    upper_share = probabilities * (place - below)
    shared = torch.zeros_like(probabilities).scatter_add_(1, below.long() + 1, upper_share)
    return shared.scatter_add_(1, below.long(), probabilities - upper_share)
