import pickle
from contextlib import closing
from copy import deepcopy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import AtariPreprocessing, FrameStackObservation
from torch import nn

import adversarial_gym as ag
from adversarial_gym.attacks.registry import attack_class
from adversarial_gym.envs.registration import CLEAN_IDS, DMC_TASKS
from adversarial_gym.envs.rendering import import_suite

IDS = [name for name in gym.registry if name.startswith(("AdvDMC/", "AdvALE/"))]
ACTIONS = {"ReacherHard": 2, "HopperStand": 4, "Freeway": 3, "Alien": 18}


def arguments_for(env_id):
    arguments = {"render_quality": "fast"} if "DMC" in env_id and "Imagined" not in env_id else {}
    attack = gym.spec(env_id).kwargs.get("attack", "cheetah-run")
    if attack in CLEAN_IDS or not attack_class(attack).needs:
        return arguments
    actions = ACTIONS.get(env_id[7:].split("-")[0], 6)
    torch.manual_seed(0)
    network = nn.Sequential(nn.AdaptiveAvgPool3d(2), nn.Flatten(), nn.Linear(8, actions), nn.Tanh())
    options = {"preprocess": lambda pixels: pixels / 255}
    if "DMC" in env_id:
        victim = ag.victim_from_module(network, "actions", critic=lambda s, a: a.sum(1), **options)
    else:
        victim = ag.victim_from_module(network, "q-values", **options)
    return {**arguments, "victim": victim, "queries": 2}


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("env_id", IDS)
def test_it_passes_check_env_and_is_rebuilt_from_its_spec(env_id):
    with gym.make(env_id, **arguments_for(env_id)) as env:
        check_env(env, skip_render_check=True, skip_close_check=True)
        with gym.make(env.spec) as twin:
            assert twin.spec == env.spec
            assert np.array_equal(twin.reset(seed=3)[0], env.reset(seed=3)[0])
    assert pickle.loads(pickle.dumps(gym.spec(env_id))) == gym.spec(env_id)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
@pytest.mark.parametrize("env_id", ["AdvDMC/CheetahRun-SEBA-v0", "AdvALE/Pong-SignNoise-v0"])
def test_rendering_and_closing_pass_check_env(env_id):
    with gym.make(env_id, render_mode="rgb_array") as env:
        check_env(env)
        assert env.render().shape[2] == 3


@pytest.mark.parametrize("task", DMC_TASKS)
def test_default_frames_are_dm_controls_own(task):
    reference = import_suite().load(*task.split("-"), task_kwargs={"random": 7})
    reference.reset()
    with gym.make(CLEAN_IDS[task]) as env:
        env.reset(seed=7)
        action = np.full(env.action_space.shape, 0.5, np.float32)
        observation, reward, *_ = env.step(action)
    assert reward == sum(reference.step(action).reward for _ in range(2))
    assert np.array_equal(observation[-3:].transpose(1, 2, 0), reference.physics.render(84, 84, 0))
    assert min(observation.strides) > 0
    reference.physics.free()


def test_an_attack_leaves_later_start_states_alone():
    starts = []
    for env_id in ("AdvDMC/ReacherHard-v0", "AdvDMC/ReacherHard-UniformNoise-v0"):
        with gym.make(env_id, render_quality="fast") as env:
            env.reset(seed=0)
            env.reset()
            starts.append(env.unwrapped.state)
    assert np.array_equal(*starts)


def test_atari_matches_the_usual_preprocessing_without_sticky_actions():
    env = gym.make("AdvALE/Pong-v0")
    usual = FrameStackObservation(AtariPreprocessing(gym.make("PongNoFrameskip-v4")), 4)
    assert np.array_equal(env.reset(seed=0)[0], usual.reset(seed=0)[0])
    for action in np.random.default_rng(0).integers(6, size=100):
        np.testing.assert_equal(env.step(action)[:4], usual.step(action)[:4])


def test_atari_rewards_are_not_clipped():
    env = gym.make("AdvALE/Alien-v0")
    env.reset(seed=0)
    assert max(env.step(3)[1] for _ in range(60)) == 10


def test_any_task_or_game_gets_the_same_preprocessing():
    with ag.make_dmc("cartpole", "balance") as env:
        assert env.reset()[0].shape == gym.make(env.spec).reset()[0].shape == (9, 84, 84)
    assert ag.make_atari("SpaceInvaders").reset()[0].shape == (4, 84, 84)
    with pytest.raises(ag.AdversarialGymError, match="its tasks: run"):
        ag.make_dmc("cheetah", "fly")
    with pytest.raises(ag.AdversarialGymError, match="no game 'pang'"):
        ag.make_atari("pang")


def test_a_copy_of_a_dmc_env_draws_its_own_physics():
    with closing(ag.make_dmc("cartpole", "swingup", size=32, render_quality="fast")) as env:
        env.reset(seed=0)
        with closing(deepcopy(env)) as twin:
            ahead = [twin.step(env.action_space.high)[0] for _ in range(10)]
        np.testing.assert_array_equal([env.step(env.action_space.high)[0] for _ in ahead], ahead)


def test_make_dmc_follows_drq_v2():
    with closing(ag.make_dmc("quadruped", "walk", size=16, render_quality="fast")) as env:
        frame = env.reset(seed=0)[0][-3:]
        physics = env.unwrapped.physics
        view = {"camera_id": 2, "render_flag_overrides": {"shadow": False}}
        np.testing.assert_array_equal(frame, physics.render(16, 16, **view).transpose(2, 0, 1))
        assert (set(env.action_space.low), set(env.action_space.high)) == ({-1}, {1})
        env.step(env.action_space.high)
        np.testing.assert_allclose(physics.data.ctrl, physics.model.actuator_ctrlrange[:, 1], 1e-6)
