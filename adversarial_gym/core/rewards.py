"""Rewards that training can use."""

import math
from typing import SupportsFloat

from adversarial_gym.core.errors import UsageError


def finite_reward(reward: SupportsFloat) -> float:
    if not math.isfinite(value := float(reward)):
        raise UsageError(f"The env returned a reward of {reward}, which cannot be learnt from.")
    return value
