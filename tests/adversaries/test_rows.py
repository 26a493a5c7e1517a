"""Training in simulators that step many rows at once."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import Lamps, lamp_victim

import adversarial_gym as ag
from adversarial_gym.adversaries.collection import Player, unchanged
from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.threats.linf import Linf
from adversarial_gym.victims.counting import Counter

pytestmark = pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")


class TensorLamps(gym.Env):
    """As ManiSkill has them: tensors in and out, and one seed for all rows."""

    def __init__(self, length=5):
        self.rows = gym.vector.SyncVectorEnv([partial(Lamps, length=length)] * 16)
        self.observation_space, self.action_space = (
            self.rows.observation_space,
            self.rows.action_space,
        )
        self.num_envs, self.ticks = 16, 0

    def reset(self, *, seed=None, options=None):
        return torch.from_numpy(self.rows.reset(seed=seed)[0]), {}

    def step(self, actions):
        self.ticks += 1
        return *map(torch.from_numpy, self.rows.step(actions.numpy())[:4]), {}


class Uneven(Lamps):
    def reset(self, *, seed=None, options=None):
        self.length = 3 + seed % 5 if seed is not None else 3
        return super().reset(seed=seed)


def vector(mode, kind=Uneven):
    """Under a wrapper, so that its rows cannot be stepped one at a time."""
    envs = gym.vector.SyncVectorEnv([kind] * 8, autoreset_mode=mode)
    return gym.wrappers.vector.TransformReward(envs, np.asarray)


def play(make_env, steps):
    with open_engine(make_env, lamp_victim(), may_step=False) as engine:
        problem = AttackProblem(Linf(engine.testbed.image(engine.envs)), 0.1, engine.policy())
        return next(Player(engine.envs, problem, Counter("steps", steps)).play(unchanged, steps, 4))


@pytest.mark.parametrize(
    "make_env",
    [
        *(partial(vector, mode) for mode in AutoresetMode),
        partial(gym.vector.SyncVectorEnv, [Uneven] * 8),
        partial(DummyVecEnv, [Uneven] * 8),
    ],
)
def test_rows_play_the_episodes_that_a_single_env_would(make_env):
    alone, together = (play(each, 100) for each in (Uneven, make_env))
    for key in ("clean", "action", "reward", "done"):
        assert torch.equal(alone.rows[key][:80], together.rows[key][:80])
    assert len(together.victim_states) == 100
    assert (together.rows["order"].diff() > 1).any()
    assert together.mean_return() == pytest.approx(5, abs=0.3)


def test_a_window_reaches_as_deep_into_a_long_episode():
    assert play(partial(TensorLamps, length=500), 100).mean_return() == 100


@pytest.mark.parametrize("make_env", [TensorLamps, partial(vector, AutoresetMode.NEXT_STEP)])
def test_seba_learns_from_rows(make_env):
    budgets = {"env_steps": 600, "victim_queries": 6000}
    config, victim = ag.SEBAConfig(rounds=4, discriminator=False), lamp_victim()
    attack = ag.train_seba(make_env, victim, config=config, progress=False, **budgets)
    assert all(
        0.9 * budgets[name] < n <= budgets[name] for name, n in attack.training["spent"].items()
    )
    assert ag.evaluate(Lamps, victim, attack).mean < 13  # 20 unattacked


@pytest.mark.parametrize("name", ["optimal", "pa-ad"])
def test_an_adversary_steps_the_simulator_far_less_often_than_it_counts(name):
    env = TensorLamps()
    attack = ag.train_adversary(name, lambda: env, lamp_victim(), env_steps=1000, progress=False)
    assert 4 * env.ticks < attack.training["spent"]["env_steps"] <= 1000
