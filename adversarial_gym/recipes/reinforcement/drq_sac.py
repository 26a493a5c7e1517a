"""DrQ (Kostrikov et al., 2021): SAC whose values are averaged over shifted copies of a frame."""

import copy
import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchrl.modules import TanhNormal

from adversarial_gym.learning.networks import follow, initialise_for_relu, mlp
from adversarial_gym.learning.replay import Replay
from adversarial_gym.recipes.networks import FEATURES, DrQNetwork, random_shift
from adversarial_gym.recipes.reinforcement.learner import Learner, OffPolicyConfig
from adversarial_gym.runtime.devices import mixed_precision
from adversarial_gym.spaces.descriptions import EnvSpaces


@dataclass(frozen=True)
class DrQConfig(OffPolicyConfig):
    views: int = 2
    """Shifted copies of each frame: the paper's K and M."""
    shift: int = 4
    target_rate: float = 0.01
    initial_temperature: float = 0.1


class DrQSAC(Learner):
    Config, discrete = DrQConfig, False

    def __init__(self, spaces: EnvSpaces, config: DrQConfig, device: torch.device) -> None:
        super().__init__(spaces, config, device)
        self.online = DrQNetwork(spaces.layout.shape, spaces.codec.size)
        initialise_for_relu(self.online.convolutions)
        self.target = copy.deepcopy(self.online).requires_grad_(False)
        self.spread = mlp(FEATURES, 64, spaces.codec.size, nn.ReLU)
        self.log_temperature = nn.Parameter(torch.tensor(math.log(config.initial_temperature)))
        self.to(device)
        self._actor_side = [
            *self.online.actor.parameters(),
            *self.spread.parameters(),
            self.log_temperature,
        ]
        trained = [parameter for parameter in self.parameters() if parameter.requires_grad]
        self.optimiser = torch.optim.Adam(trained, config.learning_rate)

    @torch.no_grad()
    def explore(self, planes: Tensor) -> Tensor:
        return self._sample(self.online.features(self.images(planes)))[0]

    def update(self, replay: Replay, progress: float) -> dict[str, float]:
        size, views = self.config.batch_size, self.config.views
        batch = replay.sample(size, "image", "action", "reward", "discount", "next")
        batch = {key: value.to(self.device) for key, value in batch.items()}
        temperature = self.log_temperature.detach().exp()
        with torch.no_grad():
            after = self._shifted(batch["next"])
            action, log_prob = self._sample(self._features(self.online, after))
            future = self.target.critics(self._features(self.target, after), action).amin(1)
            future = (future - temperature * log_prob).view(views, size).mean(0)
            goal = (batch["reward"] + batch["discount"] * future).repeat(views)
        features = self._features(self.online, self._shifted(batch["image"]))
        values = self.online.critics(features, batch["action"].repeat(views, 1))
        critic_loss = F.mse_loss(values, goal[:, None].expand_as(values))

        features = features[:size].detach()  # only the critics train the encoder
        action, log_prob = self._sample(features)
        actor_loss = (temperature * log_prob - self.online.critics(features, action).amin(1)).mean()
        entropy = -log_prob.detach().mean()
        temperature_loss = self.log_temperature.exp() * (entropy + action.shape[1])

        self.optimiser.zero_grad()
        critic_loss.backward()
        (actor_loss + temperature_loss).backward(inputs=self._actor_side)
        self.optimiser.step()
        follow(self.target, self.online, self.config.target_rate)
        return {"critic_loss": critic_loss.item(), "entropy": entropy.item()}

    def export(self) -> DrQNetwork:
        return copy.deepcopy(self.online).cpu().half().float()

    def _shifted(self, planes: Tensor) -> Tensor:
        return random_shift(planes.repeat(self.config.views, 1, 1, 1), self.config.shift)

    def _features(self, network: DrQNetwork, planes: Tensor) -> Tensor:
        with mixed_precision(self.device):
            maps = network.convolve(self.images(planes))
        return network.trunk(maps.float())

    def _sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        log_std = -5 + 7 * (self.spread(features) + 0.5).sigmoid()  # in (-5, 2)
        policy = TanhNormal(self.online.actor(features), log_std.exp())
        action = policy.rsample()
        return action, policy.log_prob(action)
