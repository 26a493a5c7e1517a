"""From a user's env factory and agent, as they have them, to a pair that can be attacked."""

import copy
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import islice, repeat
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import nn

from adversarial_gym.playing.rollout import Testbed, build_env, roll_out
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.image_search import leaves
from adversarial_gym.threats.camera import THREATS
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.adapters.sb3.policies import UNKNOWN_STATISTICS, SB3Victim, TrainingEnv
from adversarial_gym.victims.inspection.memory import declare_memory
from adversarial_gym.victims.victim import Victim

_STEPS_FOR_MEMORY = 24


def make_testbed(
    make_env: Callable[[], Any],
    policy: Any,
    *,
    device: str | None = None,
    seed: int = 0,
    may_step: bool = True,
    **placement: Any,
) -> Testbed:
    """`placement` is the rest of `Testbed`. A trainer's steps are budgeted, so it may not step."""
    victim = as_victim(policy)
    if victim.training_env is not None:
        make_env = partial(_env_for_sb3, make_env, victim.training_env, victim.name)
        victim = copy.copy(victim)
        victim.training_env = None
    device = str(resolve_device(device or victim.device))
    env = build_env(make_env)
    try:
        testbed = Testbed(_Factory(make_env, env), victim, device=device, **placement)
        require_choice(THREATS, threat=testbed.threat)
        victim = taking_raw_pixels(victim, env.observation_space, env.unwrapped)
        victim.bind(env.action_space)
        return replace(
            testbed, victim=_with_memory(replace(testbed, victim=victim), env, seed, may_step)
        )
    except BaseException:
        env.close()
        raise


def taking_raw_pixels(victim: Victim, space: gym.Space, env: Any = None) -> Victim:
    """A model that was trained on normalised input gets it, or is refused."""
    if victim.takes_raw:
        return victim
    from_env = getattr(env, "normalisation", None)
    own, beside = getattr(victim, "statistics", None), getattr(victim, "beside", None)
    statistics = own or (from_env if from_env and from_env.learnt else beside)
    if statistics is not None:
        raw = statistics.fitted_to(space).before(victim)
        raw.takes_raw = True
        return raw
    expects = isinstance(victim, SB3Victim) and _expects_normalised(victim, space, env)
    if expects or from_env is not None:
        raise UsageError(f"{victim.name} {UNKNOWN_STATISTICS}")
    if getattr(victim, "normalised", False):  # the env has shown that only rewards were
        victim = copy.copy(victim)
        victim.takes_raw = True
    return victim


def _expects_normalised(victim: SB3Victim, space: gym.Space, env: Any) -> bool:
    trained, given = leaves(victim.module.observation_space), leaves(space)
    rescaled = any(
        given[path].dtype == np.uint8 and np.any(getattr(box, "high", 255) < 255)
        for path, box in trained.items()
        if path in given and len(box.shape) > 1 and box.dtype.kind == "f"
    )
    return rescaled or (victim.normalised and not getattr(env, "leaves_raw", False))


def _env_for_sb3(make_env: Callable[[], Any], training: TrainingEnv, name: str) -> gym.Env:
    from adversarial_gym.victims.adapters.sb3 import envs

    trained, bare = training.observation_space, make_env
    env = build_env(lambda: envs.as_in_training(build_env(bare), training))
    if envs.stacked_frames(env, trained) != 1:
        env.close()
        raise UsageError(
            f"{name} was trained on {trained}, and the env gives {env.observation_space}. "
            "Pass a factory that builds the env as it was in training."
        )
    return envs.MasksInObservation(env) if training.masked else env


def _with_memory(testbed: Testbed, env: gym.Env, seed: int, may_step: bool) -> Victim:
    victim = testbed.victim
    if victim.inspected or victim.get_state is not None:
        return victim
    try:
        layout = testbed.image(env)
    except UsageError:
        return victim  # without an attack no image is needed, and an attack names this mistake
    observations, actions = copy.deepcopy((env.observation_space, env.action_space))
    observations.seed(0)
    actions.seed(0)

    def observe() -> list[Any]:
        if not may_step:
            return [env.reset(seed=seed)[0]]
        steps = roll_out([env], [repeat(seed)], lambda _: [(actions.sample(), None)])
        return [copy.deepcopy(step.next_observation) for step in islice(steps, _STEPS_FOR_MEMORY)]

    grey = layout.from_planes(layout.quantise(torch.full((1, *layout.shape), 0.45)))
    example = layout.replace(observations.sample(), grey[0].numpy())
    thorough = may_step and not isinstance(victim.module, nn.Module)  # a module hides nothing
    return declare_memory(victim, layout, example, observe, thorough=thorough)


class _Factory:
    """Hands out the env that was inspected before it builds another: a user may have only one."""

    def __init__(self, make_env: Callable[[], Any], built: gym.Env | None = None) -> None:
        self.make_env, self._built = make_env, built

    def __call__(self) -> gym.Env:
        env, self._built = self._built, None
        return build_env(self.make_env) if env is None else env

    def __reduce__(self) -> tuple[Any, ...]:
        return _Factory, (self.make_env,)
