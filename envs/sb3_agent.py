"""Attack a Stable-Baselines3 agent, in a Gymnasium loop and in SB3's own. Needs the sb3 extra."""

from own_env import FindTheLight
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.torch_layers import FlattenExtractor
from torch import Tensor

import adversarial_gym as ag


class Contrast(FlattenExtractor):
    """Lets a small network learn this task in seconds."""

    def forward(self, images: Tensor) -> Tensor:
        pixels = super().forward(images)
        return 20 * (pixels - pixels.mean(1, keepdim=True))


if __name__ == "__main__":
    # With an agent of your own, this is PPO.load("agent.zip").
    extractor = {"features_extractor_class": Contrast}
    model = PPO(
        "MlpPolicy", FindTheLight(), n_steps=256, gamma=0.1, policy_kwargs=extractor, seed=0
    )
    model.learn(1024)

    for attack in (None, "sign-noise", "pgd"):
        print(
            f"{attack or 'clean'}: {ag.evaluate(FindTheLight, model, attack, episodes=3).mean:.1f}"
        )

    envs = ag.AdversarialVecEnv(make_vec_env(FindTheLight, 4, seed=0), "pgd", victim=model)
    print(f"pgd in a VecEnv: {evaluate_policy(model, envs, n_eval_episodes=4)[0]:.1f}")
