"""Env factories that worker processes import by name, which they cannot do from a test."""

from torchrl.envs import GymWrapper, TransformedEnv
from toys import Lamps

import adversarial_gym as ag


def wrapped_lamps():
    return GymWrapper(ag.AdversarialObservationWrapper(Lamps(length=3), "brightness"))


def transformed_lamps():
    return TransformedEnv(GymWrapper(Lamps(length=3)), ag.AdversarialTransform("brightness"))
