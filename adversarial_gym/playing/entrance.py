"""From a user's env factory and agent, as they have them, to an engine. Each is examined once."""

import copy
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from itertools import islice, repeat
from typing import Any

import torch
from torch import nn

from adversarial_gym.playing.batched import BatchedEnvs
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.envs import Envs, FirstRow, SingleEnvs, random_policy
from adversarial_gym.playing.factories import Factory
from adversarial_gym.playing.rollout import roll_out
from adversarial_gym.playing.starts import Starts, examine, rows_are_alike
from adversarial_gym.playing.testbed import Testbed
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.image_search import leaves
from adversarial_gym.spaces.whole_games import layers
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.adapters.sb3.policies import taking_raw_pixels
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.inspection.memory import declare_memory, variations
from adversarial_gym.victims.states import find_state_axis, mixes_rows
from adversarial_gym.victims.victim import Victim

MAX_BATCH = 4096
_ROWS_ON_A_CPU = 16  # in each process. More gain little there
_ROWS_ON_A_GPU = 64  # and on a CPU for small images, where Python's share of a call is the most
_SMALL_IMAGE = 3 * 32 * 32  # values
_STEPS_FOR_MEMORY = 24


@contextmanager
def open_engine(
    make_env: Callable[[], Any],
    policy: Any,
    *,
    batch: int | None = None,
    device: str | None = None,
    seed: int = 0,
    may_step: bool = True,
    examines: bool | None = None,
    max_queries: int | None = None,
    **placement: Any,
) -> Iterator[Engine]:
    """`placement` is the rest of `Testbed`, and `batch` caps the rows.

    A trainer's steps are budgeted, so it may not step. Unless it `examines` how episodes start,
    it plays one row. By default it does wherever there could be more. `max_queries` caps all
    calls to the agent, those made here too, on the counter `engine.testbed.victim.queries`.
    """
    if batch is not None:
        require_count(1, MAX_BATCH, batch=batch)
    victim = as_victim(policy)
    if max_queries is not None:
        require_count(1, max_queries=max_queries)
        victim = copy.copy(victim)
        victim.queries = Counter("queries of the agent", max_queries)
    factory = Factory(make_env, victim.training_env)
    device = str(resolve_device(device or victim.device))
    testbed = Testbed(factory, victim, device=device, batch=batch, **placement)
    with ExitStack() as stack:
        envs = stack.enter_context(open_envs_of(testbed))
        if factory.is_read_by([victim.policy, victim.scores]):
            envs.limit, testbed = 1, replace(testbed, batch=1)
        if examines is None:
            examines = may_step and not (factory.handed_over and envs.is_alone())
        identity = identify(None, envs.env) if examines else {}
        if examines and factory.taken_apart and not rows_are_alike(envs):
            envs = BatchedEnvs(factory.taken_apart, testbed.batch)
            stack.callback(envs.restore)
        starts = examine(envs, make_env) if examines else Starts()
        adapter = next((each for each in layers(envs.env) if hasattr(each, "leaves_raw")), None)
        victim = taking_raw_pixels(victim, envs.observation_space, adapter)
        victim.bind(envs.action_space)
        victim = copy.copy(_with_memory(replace(testbed, victim=victim), envs, seed, may_step))
        victim.training_env = None
        if starts.opening is not None and envs.limit > 1:
            victim.state_axis = find_state_axis(victim, starts.opening.observations)
        if not examines or victim.may_remember or (victim.recurrent and victim.get_state is None):
            envs.limit, testbed = 1, replace(testbed, batch=1)
        yield Engine(replace(testbed, victim=victim), envs, starts, identity)


@contextmanager
def open_envs_of(testbed: Testbed) -> Iterator[Envs]:
    """In this process. Afterwards, the user's own env is as it was found, and the rest closed."""
    rows = _ROWS_ON_A_CPU if testbed.device == "cpu" else _ROWS_ON_A_GPU
    with closing(testbed.factory) as factory:
        envs = factory.open(rows, testbed.batch)
        values = sum(math.prod(x.shape or ()) for x in leaves(envs.observation_space).values())
        is_open_ended = isinstance(envs, SingleEnvs) and not (testbed.batch or factory.taken_apart)
        if is_open_ended and values <= _SMALL_IMAGE:
            envs.limit = _ROWS_ON_A_GPU
        try:
            yield envs
        finally:
            envs.restore()


def _with_memory(testbed: Testbed, envs: Envs, seed: int, may_step: bool) -> Victim:
    victim = testbed.victim
    if victim.get_state is not None or victim.inspected:
        return victim
    try:
        layout = testbed.image(envs)
    except UsageError:  # without an attack no image is needed, and an attack names this mistake
        victim = copy.copy(victim)
        victim.may_remember = True
        return victim

    def observe() -> list[Any]:
        env, guess = FirstRow(envs), random_policy(envs.action_space, 0)
        if not may_step:
            return [env.reset(seed=seed)[0]]
        steps = roll_out([env], [repeat(seed)], lambda seen: [(guess(seen[0]), None)])
        return [copy.deepcopy(step.next_observation) for step in islice(steps, _STEPS_FOR_MEMORY)]

    observations = copy.deepcopy(envs.observation_space)
    observations.seed(0)
    grey = layout.from_planes(layout.quantise(torch.full((1, *layout.shape), 0.45)))
    example = layout.replace(observations.sample(), grey[0].numpy())
    thorough = may_step and not isinstance(victim.module, nn.Module)  # a module hides nothing
    victim = copy.copy(declare_memory(victim, layout, example, observe, thorough=thorough))
    victim.mixes_rows = mixes_rows(victim, variations(example, layout))
    return victim
