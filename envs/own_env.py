"""Wrap your own env, and train SEBA against your own policy. It takes under a minute."""

import gymnasium as gym
import numpy as np

import adversarial_gym as ag


class FindTheLight(gym.Env):
    """One half of a dim picture is slightly brighter. Naming it earns 1."""

    observation_space = gym.spaces.Box(0, 255, (16, 16, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._steps = 0
        return self._draw(), {}

    def step(self, action: int) -> tuple:
        self._steps += 1
        reward = float(action == self._side)
        return self._draw(), reward, False, self._steps == 20, {}

    def _draw(self) -> np.ndarray:
        self._side = int(self.np_random.integers(2))
        image = self.np_random.integers(60, 64, (16, 16, 3), np.uint8)
        image[:, 8 * self._side : 8 * self._side + 8] += 8
        return image


def policy(image: np.ndarray) -> int:
    return int(image[:, 8:].mean() > image[:, :8].mean())


if __name__ == "__main__":
    env = ag.AdversarialObservationWrapper(FindTheLight(), "sign-noise", epsilon=8 / 255)
    observation, info = env.reset(seed=0)
    print(f"largest change: {info['attack_linf'] * 255:.0f}/255")

    seba = ag.train_seba(FindTheLight, policy, env_steps=1_000, victim_queries=16_000)
    for name, attack in {"clean": None, "sign-noise": "sign-noise", "seba": seba}.items():
        print(f"{name}: {ag.evaluate(FindTheLight, policy, attack).mean:.1f}")
