"""Arrangements in which the agent would never see the attack."""

import ale_py
import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import AddRenderObservation, AtariPreprocessing
from torchrl.envs import GymWrapper

import adversarial_gym as ag

CHEETAH = {"id": "AdvDMC/CheetahRun-Brightness-v0", "render_quality": "fast"}


def test_beneath_atari_preprocessing():
    gym.register_envs(ale_py)
    env = ag.AdversarialObservationWrapper(gym.make("PongNoFrameskip-v4"), "sign-noise")
    with pytest.raises(ag.AdversarialGymError, match="AtariPreprocessing reads the emulator"):
        AtariPreprocessing(env).reset()


@pytest.mark.parametrize("wrap", [AddRenderObservation, lambda e: GymWrapper(e, from_pixels=True)])
def test_pixels_taken_from_render(wrap):
    with (
        gym.make(**CHEETAH, render_mode="rgb_array") as env,
        pytest.raises(ag.AdversarialGymError, match="from render"),
    ):
        wrap(env).reset()


def test_render_attacked_makes_from_pixels_work():
    with gym.make(**CHEETAH, render_attacked=True) as env:
        pixels = GymWrapper(env, from_pixels=True).reset()["pixels"].numpy()
        clean = env.clean_observation[-3:].transpose(1, 2, 0)
    assert np.array_equal(pixels, np.minimum(clean.astype(int) + 8, 255))


def test_recording_a_video_is_no_bypass():
    with gym.make(**CHEETAH, render_mode="rgb_array_list") as env:
        env.reset()
        assert len(env.render()) == 1
