"""Train Stable-Baselines3's PPO to act under attack as it does clean. Needs the sb3 extra."""

import copy
from typing import Any

import torch
from signpost import Signpost
from stable_baselines3 import PPO
from stable_baselines3.common.distributions import kl_divergence
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import Tensor

import adversarial_gym as ag

EPSILON, STEPS = 8 / 255, 768
RISES_UNTIL = 0.5  # a share of the training
CONSISTENCY_EPOCHS = 5


class Centred(FlattenExtractor):
    """Lets a small network learn this task in seconds."""

    def forward(self, images: Tensor) -> Tensor:
        return 5 * (super().forward(images) - 0.4)


class RobustPPO(PPO):
    """After each of PPO's updates, it lowers the divergence between clean and attacked choices."""

    def train(self) -> None:
        super().train()
        perturb = ag.Perturber(
            self.observation_space, self.action_space, "pgd", victim=self.policy, queries=3
        )
        perturb.seed(self.num_timesteps)
        perturb.epsilon = EPSILON * min(1, (1 - self._current_progress_remaining) / RISES_UNTIL)
        for _ in range(CONSISTENCY_EPOCHS):
            for batch in self.rollout_buffer.get(self.batch_size):
                self.policy.optimizer.zero_grad()
                self._divergence(batch.observations, perturb(batch.observations)).backward()
                self.policy.optimizer.step()

    def _divergence(self, clean: Any, attacked: Any) -> Tensor:
        with torch.no_grad():  # SB3 has one distribution object, and overwrites it at each call
            wanted = copy.copy(self.policy.get_distribution(clean))
        return kl_divergence(wanted, self.policy.get_distribution(attacked)).mean()


if __name__ == "__main__":
    network = {"features_extractor_class": Centred, "net_arch": []}
    settings = {"n_steps": 128, "n_epochs": 4, "gamma": 0.1, "learning_rate": 3e-3, "seed": 0}
    for name, algorithm in (("plain", PPO), ("robust", RobustPPO)):
        model = algorithm("MlpPolicy", Signpost(), policy_kwargs=network, **settings).learn(STEPS)
        for attack in (None, "apgd"):
            result = ag.evaluate(Signpost, model, attack, episodes=3)
            print(f"{name}, {attack or 'clean'}: {result.mean:.1f}")
