"""Peak memory of SEBA at the paper's 160,000 env steps, on cheetah-run's spaces.

The env draws a new random frame for each step instead of simulating, and the victim is a cheap
function, since neither changes what is stored. `objective="paper"` stores attacked frames as well
as clean ones, and is the worse case.

python benchmarks/seba_memory.py
"""

import resource
from collections import deque

import gymnasium as gym
import numpy as np

import adversarial_gym as ag


class Static(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (9, 84, 84), np.uint8)
    action_space = gym.spaces.Box(-1, 1, (6,), np.float32)

    def reset(self, *, seed: int | None = None, options: dict | None = None) -> tuple:
        super().reset(seed=seed)
        self._frames, self._time = deque([self._draw()] * 3, 3), 0
        return np.concatenate(self._frames), {}

    def step(self, action: np.ndarray) -> tuple:
        self._frames.append(self._draw())
        self._time += 1
        return np.concatenate(self._frames), float(action[0]), False, self._time == 500, {}

    def _draw(self) -> np.ndarray:
        return self.np_random.integers(256, size=(3, 84, 84), dtype=np.uint8)


def main() -> None:
    attack = ag.train_seba(
        Static,
        ag.Victim(lambda batch: batch[:, :6, 0, 0] / 255, batched=True),
        env_steps=160_000,
        victim_queries=240_000,  # queries are not stored
        objective="paper",
        config=ag.SEBAConfig(critic_samples_per_step=0.1),
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(f"{attack.training['spent']}: peak resident memory {peak:.2f} GB")


if __name__ == "__main__":
    main()
