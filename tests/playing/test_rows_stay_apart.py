"""Envs and agents that would give wrong returns side by side get those of a plain loop."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Discrete

import adversarial_gym as ag

SETTINGS = {"bonus": 1.0}
CUE_STEP, LAST_STEP = 30, 35


class Cue(gym.Env):
    """One late frame shows which action the last step pays for."""

    observation_space, action_space = Box(0, 255, (8, 8, 3), np.uint8), Discrete(2)

    def __init__(self, pay=1.0):
        self.pay = pay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time, self.goal = 0, int(self.np_random.integers(2))
        return self.frame(), {}

    def frame(self):
        return np.full((8, 8, 3), 101 + self.goal if self.time == CUE_STEP else 100, np.uint8)

    def step(self, action):
        self.time += 1
        paid = self.time == LAST_STEP and action == self.goal
        return self.frame(), paid * self.pay * SETTINGS["bonus"], self.time == LAST_STEP, False, {}


class SharedGoal(Cue):
    goal = property(lambda _: SharedGoal.shared, lambda _, x: setattr(SharedGoal, "shared", x))


class OneBuffer(Cue):
    buffer = np.zeros((8, 8, 3), np.uint8)

    def frame(self):
        self.buffer[:] = super().frame()
        return self.buffer


class Latch:
    choice = 0

    def __call__(self, frame):
        if (frame == frame.flat[0]).all() and frame.flat[0] in (101, 102):
            self.choice = int(frame.flat[0]) - 101
        return self.choice

    def reset(self):
        self.choice = 0


def declared_latch():
    agent = Latch()
    state = {"get_state": lambda: agent.choice, "set_state": partial(setattr, agent, "choice")}
    return ag.Victim(agent, reset=agent.reset, **state)


def returns(make_env, policy, **options):
    return ag.evaluate(make_env, policy, episodes=8, **{"workers": 0} | options).returns


@pytest.mark.parametrize("make_env", [Cue, SharedGoal, OneBuffer])
def test_envs_that_share_state_play_one_at_a_time(make_env):
    assert returns(make_env, declared_latch()) == [1] * 8


def test_memory_that_only_a_rare_frame_writes_is_not_shared():
    agent = Latch()
    assert returns(Cue, Latch()) == returns(Cue, ag.Victim(agent, reset=agent.reset)) == [1] * 8


def test_memory_is_not_shared_where_there_is_no_image():
    space = Box(0, 255, (192,), np.uint8)
    flattened = partial(gym.wrappers.TransformObservation, func=np.ravel, observation_space=space)
    assert returns(lambda: flattened(Cue()), Latch()) == [1] * 8


def test_an_agent_that_reads_its_env_gets_that_one():
    held = {}

    def make_env():
        held["env"] = Cue()
        return held["env"]

    assert returns(make_env, lambda _: getattr(held["env"], "goal", 0)) == [1] * 8


def test_a_batchs_statistics_do_not_mix_its_rows():
    class Shown(Cue):
        def frame(self):
            return np.full((8, 8, 3), 50 + 100 * self.goal, np.uint8)

    def scores(batch):
        light = torch.as_tensor(batch).float().mean()
        return torch.stack([100 - light, light - 100]).expand(len(batch), 2)

    victim = ag.Victim(lambda batch: scores(batch).argmax(1), scores=scores, batched=True)
    assert returns(Shown, victim) == [1] * 8


def test_copies_do_not_replay_a_generator_that_draws_late():
    class OwnGenerator(Cue):
        def __init__(self):
            super().__init__()
            self.rng = np.random.default_rng(5)

        def step(self, action):
            frame, _, *rest = super().step(action)
            return frame, self.rng.random() if self.time == LAST_STEP else 0, *rest

    assert len(set(returns(OwnGenerator, lambda _: 0))) == 8


@pytest.mark.parametrize("batch", [None, 1])
@pytest.mark.parametrize("kind", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_every_task_of_a_vector_env_is_played(kind, batch):
    class Task(Cue):
        def step(self, action):
            return super().step(self.goal)

    make_env = partial(kind, [partial(Task, 1.0), partial(Task, 100.0)])
    assert sorted(returns(make_env, lambda _: 0, batch=batch)) == [1] * 4 + [100] * 4


def test_a_worker_that_lacks_a_late_setting_does_not_play(monkeypatch):
    monkeypatch.setitem(SETTINGS, "bonus", 100.0)
    monkeypatch.setattr("adversarial_gym.playing.starts._MOST_STEPS", CUE_STEP + 1)
    with pytest.warns(RuntimeWarning, match="copy of the env"):
        assert returns(Cue, declared_latch(), workers=2) == [100] * 8


def test_a_perturber_rounds_into_the_budget_of_a_narrow_dtype():
    batch = torch.rand(4, 3, 8, 8, generator=torch.manual_seed(0)).bfloat16()
    perturb = ag.Perturber(Box(0, 1, (3, 8, 8)), Discrete(2), "sign-noise", epsilon=1 / 255)
    assert 0 < (perturb(batch).float() - batch.float()).abs().max() <= 1 / 255 + 1e-6
