"""Attacks in a user's own loop."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_toys import TensorBands
from gymnasium import spaces
from stable_baselines3.common.monitor import Monitor
from stable_baselines3.common.vec_env import DummyVecEnv, VecTransposeImage
from toys import Bands, Picture, band_victim, largest_change

import adversarial_gym as ag

SPACES = Bands.observation_space, Bands.action_space


def frames():
    return TensorBands().reset(seed=0)[0]


@pytest.mark.parametrize(
    "convert",
    [lambda x: x, lambda x: x.float(), lambda x: x.numpy(), lambda x: x.double().numpy()],
    ids=["bytes", "floats", "array", "float array"],
)
def test_a_batch_comes_back_as_it_was_given_with_its_actions_changed(convert):
    victim, clean = band_victim(), convert(frames())
    perturb = ag.Perturber(*SPACES, "pgd", victim=victim, epsilon=4 / 255, queries=5)
    attacked = perturb(clean)
    assert (type(attacked), attacked.dtype) == (type(clean), clean.dtype)
    assert largest_change(attacked, clean) == 4
    assert largest_change(clean, frames()) == 0
    assert (victim.batched_policy(attacked) != victim.batched_policy(clean)).all()
    assert (perturb.victim_queries, victim.module.gain.grad) == (8 * 5, None)


def test_epsilon_may_rise_from_zero_and_costs_no_query_until_it_changes_a_pixel():
    perturb, found = ag.Perturber(*SPACES, "pgd", victim=band_victim(), epsilon=0, queries=2), []
    for levels in (0, 0.5, 1, 2.7):
        perturb.epsilon = levels / 255
        found.append((largest_change(perturb(frames()), frames()), perturb.victim_queries))
    assert found == [(0, 0), (0, 0), (1, 16), (2, 32)]


def test_draws_differ_from_call_to_call_and_repeat_from_a_seed():
    perturb = ag.Perturber(*SPACES, "sign-noise")
    perturb.seed(3)
    first, second = perturb(frames()), perturb(frames())
    perturb.seed(3)
    assert torch.equal(first, perturb(frames()))
    assert not torch.equal(first, second)


def test_other_entries_pass_through():
    space = spaces.Dict(eye=Bands.observation_space, hand=spaces.Box(0, 1, (2,)))
    hand = torch.rand(8, 2)
    attacked = ag.Perturber(space, SPACES[1], "brightness")({"eye": frames(), "hand": hand})
    assert attacked["hand"] is hand
    assert torch.equal(attacked["eye"], frames() + 8)


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        (frames()[0], "takes a batch"),
        (frames() / 255, "own range"),
        (frames() + 300.0, "outside"),
    ],
)
def test_a_mistake_is_named(batch, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        ag.Perturber(*SPACES, "brightness")(batch)


def test_sb3s_set_attr_reaches_the_attack():
    venv = VecTransposeImage(ag.AdversarialVecEnv(DummyVecEnv([Picture] * 2), "sign-noise"))
    venv.reset()
    for levels in (2, 0):
        venv.set_attr("epsilon", levels / 255)
        infos = venv.step(np.zeros((2, 1)))[3]
        assert [round(255 * info["attack_linf"]) for info in infos] == [levels] * 2
        assert venv.get_attr("epsilon") == [levels / 255] * 2
    with pytest.raises(ag.AdversarialGymError, match="without indices"):
        venv.set_attr("epsilon", 0.1, indices=0)


def test_the_vector_wrapper_takes_a_simulator_of_tensors():
    envs = ag.AdversarialVectorWrapper(TensorBands(length=1), "darkness")
    envs.reset(seed=0)
    seen, *_ = envs.step(torch.zeros(8, dtype=int))
    assert torch.equal(seen, envs.clean_observation - 8)


def test_augmented_pixels_keep_their_fractions():
    batch = frames() + 0.25
    assert torch.equal(ag.Perturber(*SPACES, "brightness")(batch), batch + 8)


def test_sb3s_set_attr_reaches_a_wrapper_beneath_its_monitor():
    def make_env():
        attacked = ag.AdversarialObservationWrapper(Bands(), "brightness", epsilon=0)
        return Monitor(gym.wrappers.NormalizeReward(attacked))  # which has an epsilon too

    venv = DummyVecEnv([make_env])
    for levels in (4, 2):
        venv.set_attr("epsilon", levels / 255)
        venv.reset()
        assert venv.reset_infos[0]["attack_linf"] == pytest.approx(levels / 255)
    assert venv.envs[0].env.epsilon == 1e-8
