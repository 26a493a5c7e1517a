import numpy as np
from stable_baselines3 import PPO
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from toys import Lamps

import adversarial_gym as ag


def make_envs():
    envs = DummyVecEnv([lambda n=n: Lamps(length=n, shape=(3, 36, 36)) for n in (2, 3)])
    envs.seed(0)
    return envs


def test_observations_and_terminal_observations_are_attacked():
    envs, twins = ag.AdversarialVecEnv(make_envs(), "brightness"), make_envs()
    assert np.array_equal(envs.reset(), twins.reset() + 8)
    for _ in range(2):
        seen, _, _, infos = envs.step(np.zeros(2, int))
        clean, _, _, clean_infos = twins.step(np.zeros(2, int))
        assert np.array_equal(seen, clean + 8)
    last, clean_last = (each[0]["terminal_observation"] for each in (infos, clean_infos))
    assert np.array_equal(last, clean_last + 8)
    assert all(info["attack_applied"] for info in infos)


def test_the_seed_repeats_the_noise_above_a_frame_stack():
    envs = ag.AdversarialVecEnv(VecFrameStack(make_envs(), 2), "sign-noise")
    first = envs.reset()
    envs.seed(0)
    assert np.array_equal(envs.reset(), first)
    assert envs.get_attr("length") == [2, 3]


def test_sb3_trains_under_attack():
    envs = ag.AdversarialVecEnv(make_envs(), "sign-noise")
    model = PPO("CnnPolicy", envs, n_steps=8, batch_size=16, n_epochs=1).learn(16)
    assert model.rollout_buffer.observations.min() == 120 - 8
