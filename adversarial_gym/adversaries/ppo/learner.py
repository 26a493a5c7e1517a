"""PPO for an adversary, whose reward is the victim's with the sign changed."""

from collections.abc import Callable
from typing import Any

import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, TensorDictModule
from torch import Tensor, nn
from torch.distributions import Distribution
from torchrl.modules import ProbabilisticActor
from torchrl.objectives import ClipPPOLoss
from torchrl.objectives.value.functional import generalized_advantage_estimate

from adversarial_gym.attacks.pa_ad import Director
from adversarial_gym.learning.loop import Metrics

_DISCOUNT, _LAMBDA = 0.97, 0.9
_EPOCHS, _BATCH_SIZE = 3, 64
_LEARNING_RATE = 1e-3


class AdversaryLearner(nn.Module):
    """`distribution` turns the actor's outputs into a distribution over its choices."""

    reward_scale: Tensor

    def __init__(self, actor: Any, distribution: Callable[..., Distribution]) -> None:
        super().__init__()
        self.actor = actor
        self.value = Director(actor.mean_image.shape, 1)  # its one output is the state's value
        self.register_buffer("reward_scale", torch.ones(()))
        self.distribution = distribution
        groups = [{"params": actor.parameters()}, {"params": self.value.parameters()}]
        self.optimisers = {"ppo": torch.optim.Adam(groups, _LEARNING_RATE)}

    def calibrate(self, images: Tensor, rewards: Tensor) -> None:
        """Centre the inputs and scale the rewards by an unattacked rollout."""
        self.actor.mean_image.copy_(images.mean(0))
        self.value.mean_image.copy_(images.mean(0))
        typical = rewards.square().mean().sqrt().item() or 1.0
        self.reward_scale.fill_(typical / (1 - _DISCOUNT))

    def update(self, steps: TensorDict) -> Metrics:
        """`steps` is consecutive: image, action, action_log_prob, reward, terminated and done."""
        self._add_advantages(steps)
        actor = ProbabilisticActor(
            TensorDictModule(self.actor, ["image"], ["outputs"]),
            in_keys=["outputs"],
            distribution_class=self.distribution,
            default_interaction_type=InteractionType.RANDOM,
            return_log_prob=True,
        )
        value = TensorDictModule(self.value, ["image"], ["state_value"])
        loss = ClipPPOLoss(actor, value, entropy_bonus=False, functional=False)
        for _ in range(_EPOCHS):
            for rows in torch.randperm(len(steps)).split(_BATCH_SIZE):
                losses = loss(steps[rows])
                self.optimisers["ppo"].zero_grad()
                (losses["loss_objective"] + losses["loss_critic"]).backward()
                self.optimisers["ppo"].step()
        return {key: losses[key].item() for key in ("loss_critic", "clip_fraction")}

    @torch.no_grad()
    def _add_advantages(self, steps: TensorDict) -> None:
        values = torch.cat([self.value(images) for images in steps["image"].split(_BATCH_SIZE)])
        done, terminated = steps["done"][:, None], steps["terminated"][:, None]
        # The frame after a cut is not kept, so the frame before it stands in.
        following = torch.where(done, values, torch.cat([values[1:], values[-1:]]))
        rewards = -steps["reward"][:, None] / self.reward_scale
        advantages, steps["value_target"] = generalized_advantage_estimate(
            _DISCOUNT, _LAMBDA, values, following, rewards, done, terminated
        )
        centred = advantages - advantages.mean()
        steps["advantage"] = centred / (centred.square().mean().sqrt() + 1e-8)
