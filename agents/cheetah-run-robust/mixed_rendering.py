"""cheetah-run, where three envs in four use the fast rendering, which costs an eighth."""

from itertools import cycle

import gymnasium as gym

import adversarial_gym  # noqa: F401

_QUALITIES = cycle(["fast", "fast", "fast", "default"])


def make_env():
    return gym.make("AdvDMC/CheetahRun-v0", render_quality=next(_QUALITIES))
