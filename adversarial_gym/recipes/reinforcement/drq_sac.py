"""DrQ (Kostrikov et al., 2021): SAC on shifted frames, with DrQ-v2's one view and n-step returns.

An update never reads the device, so on CUDA it is captured as one graph.
"""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
import torch.nn.functional as F
from tensordict.nn import CudaGraphModule
from torch import Tensor, nn

from adversarial_gym.learning.networks import follow, initialise_for_relu, mlp
from adversarial_gym.learning.replay import Batch, Replay
from adversarial_gym.recipes.networks import FEATURES, DrQNetwork, random_shift
from adversarial_gym.recipes.reinforcement.learner import Learner, OffPolicyConfig
from adversarial_gym.runtime.devices import mixed_precision
from adversarial_gym.spaces.descriptions import EnvSpaces


@dataclass(frozen=True)
class DrQConfig(OffPolicyConfig):
    return_steps: int = 3
    views: int = 1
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

    def update(self, replay: Replay, progress: float) -> Batch:
        keys = "image", "action", "reward", "discount", "next"
        return self._step(replay.sample_on(self.device, self.config.batch_size, *keys))

    @cached_property
    def _step(self) -> Callable[[Batch], Batch]:
        """Made at the first update, after any saved state has been loaded from another device."""
        # Pixels other than bytes are scaled by bounds on the CPU, which a graph cannot upload.
        graphed = self.device.type == "cuda" and self.spaces.layout.full_bytes
        self.optimiser.param_groups[0]["capturable"] = graphed
        for state in self.optimiser.state.values():
            state["step"] = state["step"].to(self.device if graphed else "cpu")
        learn: Any = self._learn
        return CudaGraphModule(learn, warmup=3, device=self.device) if graphed else learn

    def _learn(self, batch: Batch) -> Batch:
        size, views = self.config.batch_size, self.config.views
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
        return {"critic_loss": critic_loss.detach(), "entropy": entropy}

    def export(self) -> DrQNetwork:
        return copy.deepcopy(self.online).cpu().half().float()

    def _shifted(self, planes: Tensor) -> Tensor:
        return random_shift(
            planes.expand(self.config.views, *planes.shape).flatten(0, 1), self.config.shift
        )

    def _features(self, network: DrQNetwork, planes: Tensor) -> Tensor:
        with mixed_precision(self.device):
            maps = network.convolve(self.images(planes))
        return network.trunk(maps.float())

    def _sample(self, features: Tensor) -> tuple[Tensor, Tensor]:
        log_std = -5 + 7 * (self.spread(features) + 0.5).sigmoid()  # in (-5, 2)
        noise = torch.randn_like(log_std)
        raw = self.online.actor(features) + noise * log_std.exp()
        return raw.tanh(), squashed_log_prob(raw, noise, log_std)


def squashed_log_prob(raw: Tensor, noise: Tensor, log_std: Tensor) -> Tensor:
    """Of tanh(raw). torch's distributions read the device, to check their arguments."""
    normal = -0.5 * noise.square() - log_std - 0.5 * math.log(2 * math.pi)
    return (normal - 2 * (math.log(2) - raw - F.softplus(-2 * raw))).sum(1)
