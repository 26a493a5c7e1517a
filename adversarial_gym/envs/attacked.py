"""The entry point of every attacked env id."""

import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import load_env_creator

from adversarial_gym.wrappers.observation import AdversarialObservationWrapper


def make_attacked_env(clean_id: str, **arguments: Any) -> AdversarialObservationWrapper:
    """Arguments that the clean env names go to it, and the others to the wrapper."""
    spec = gym.spec(clean_id)
    make_clean = load_env_creator(str(spec.entry_point))
    names = inspect.signature(make_clean).parameters
    for_env = {name: arguments.pop(name) for name in names if name in arguments}
    env: Any = make_clean(**{**spec.kwargs, **for_env})
    try:
        return AdversarialObservationWrapper(env, **arguments)
    except Exception:
        env.close()
        raise


# `gym.make` reads this to offer the "human" and "rgb_array_list" modes.
make_attacked_env.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]
