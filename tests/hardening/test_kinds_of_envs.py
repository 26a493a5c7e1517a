"""Envs as users have them are hardened in one call."""

from functools import partial
from itertools import count

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector.utils import batch_space
from toys import Hinted, hint_policy

import adversarial_gym as ag

pytestmark = pytest.mark.usefixtures("few_episodes")

harden = partial(ag.harden, env_steps=400, samples_per_step=10, episodes=4, progress=False)


class Simulator(gym.Env):
    """Like ManiSkill's, it takes and returns batched tensors, and resets its own rows."""

    num_envs = 4
    single_observation_space, single_action_space = Hinted.observation_space, Hinted.action_space
    observation_space = batch_space(single_observation_space, num_envs)
    action_space = batch_space(single_action_space, num_envs)

    def __init__(self):
        self.rows = gym.vector.SyncVectorEnv([Hinted] * self.num_envs, autoreset_mode="SameStep")

    def reset(self, *, seed=None, options=None):
        return torch.from_numpy(self.rows.reset(seed=seed)[0]), {}

    def step(self, actions):
        *results, _ = self.rows.step(actions.numpy())
        return *map(torch.from_numpy, results), {}


class Unseeded(Hinted):
    def __init__(self):
        super().__init__()
        self.np_random = np.random.default_rng(0)

    def reset(self, *, seed=None, options=None):
        return super().reset()


class ThreeStarts(Hinted):
    resets = 0

    def reset(self, *, seed=None, options=None):
        self.resets += 1
        return super().reset(seed=self.resets % 3)


def only_once():
    built = count()

    def make_env():
        if next(built):
            raise RuntimeError("The simulator is running already.")
        return Hinted()

    return make_env


KINDS = {
    "vector": lambda: gym.wrappers.vector.RecordEpisodeStatistics(
        gym.vector.SyncVectorEnv([Hinted] * 4)
    ),
    "tensors": Simulator,
    "built once": only_once(),
    "unseeded": Unseeded,
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_student_learns_and_passes(kind):
    proof = harden(KINDS[kind], lambda frame: hint_policy(np.asarray(frame)), max_steps=2).proof
    assert proof.passed
    assert proof.rows[1]["student"]["mean"] > 1.8


@pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning")
def test_the_proof_counts_each_of_a_list_of_starts_once():
    proof = harden(
        ThreeStarts, hint_policy, env_steps=200, samples_per_step=1, episodes=9, max_steps=1
    ).proof
    assert len(proof.rows[0]["original"]["returns"]) == 3


@pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning")
def test_ale_pys_vector_env():
    vector = pytest.importorskip("ale_py.vector_env")
    make_env = partial(vector.AtariVectorEnv, "pong", 2, img_height=24, img_width=24)
    robust = harden(
        make_env, lambda _: 2, env_steps=200, samples_per_step=4, episodes=2, max_steps=170
    )
    assert robust.training["settings"]["batch"] == 2
    assert robust(np.zeros((4, 24, 24), np.uint8)) == 2
