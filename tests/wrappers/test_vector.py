from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv
from toys import SHAPE, Lamps, Samples, lamp_policy, lamp_victim, largest_change

import adversarial_gym as ag

FACTORIES = [lambda length=length: Lamps(length=length) for length in (2, 3, 5)]


@pytest.mark.parametrize("mode", list(AutoresetMode))
@pytest.mark.parametrize("kind", [SyncVectorEnv, partial(AsyncVectorEnv, context="fork")])
def test_every_observation_is_attacked_once_in_every_mode(kind, mode):
    envs = ag.AdversarialVectorWrapper(kind(FACTORIES, autoreset_mode=mode), "brightness")
    twins = SyncVectorEnv(FACTORIES, autoreset_mode=mode)
    assert np.array_equal(envs.reset(seed=0)[0], twins.reset(seed=0)[0] + 8)
    finals = 0
    for _ in range(12):
        seen, _, _, done, info = envs.step(np.zeros(3, int))
        clean, _, _, _, clean_info = twins.step(np.zeros(3, int))
        assert np.array_equal(seen, clean + 8)
        assert np.array_equal(envs.clean_observation, clean)
        for row in np.flatnonzero(info.get("_final_obs", [])):
            assert np.array_equal(info["final_obs"][row], clean_info["final_obs"][row] + 8)
            finals += 1
        if mode is AutoresetMode.DISABLED and done.any():
            seen, clean = (each.reset(options={"reset_mask": done})[0] for each in (envs, twins))
            assert np.array_equal(seen, clean + 8)
    assert finals == (12 if mode is AutoresetMode.SAME_STEP else 0)
    envs.close()


@pytest.mark.parametrize(
    ("mode", "expected"),
    [(AutoresetMode.NEXT_STEP, [0, 1, 2, 0, 1]), (AutoresetMode.SAME_STEP, [0, 1, 2, 0, 1, 2, 0])],
)
def test_the_predicate_sees_each_episodes_own_step(mode, expected):
    steps = []
    envs = SyncVectorEnv(FACTORIES[:1], autoreset_mode=mode)
    envs = ag.AdversarialVectorWrapper(envs, "brightness", when=lambda _, step: steps.append(step))
    envs.reset()
    for _ in range(4):
        envs.step([0])
    assert steps == expected


def test_a_partial_reset_leaves_the_other_envs_as_the_agent_saw_them():
    envs = SyncVectorEnv(FACTORIES, autoreset_mode=AutoresetMode.DISABLED)
    envs = ag.AdversarialVectorWrapper(envs, "sign-noise")
    before = envs.reset(seed=0)[0]
    after = envs.reset(options={"reset_mask": np.array([True, False, False])})[0]
    assert [np.array_equal(*pair) for pair in zip(before, after, strict=True)] == [
        False,
        True,
        True,
    ]


@pytest.mark.parametrize("name", ["pgd", "cw", "critic", "mad", "square", "simba"])
def test_a_batch_is_attacked_in_the_calls_of_one_observation(name):
    envs = ag.AdversarialVectorWrapper(SyncVectorEnv([Lamps] * 6), name, victim=lamp_victim())
    seen, info = envs.reset(seed=0)
    assert envs.step([lamp_policy(each) for each in seen])[1].sum() <= 1
    assert envs.victim_queries == 2 * info["attack_queries"].sum()
    assert np.array_equal(envs.reset(seed=0)[0], seen)


def test_dict_observations_and_some_rows():
    space = spaces.Dict(image=spaces.Box(0, 255, SHAPE, np.uint8), speed=spaces.Box(0, 1, (2,)))
    envs = SyncVectorEnv([lambda: Samples(space, 1)] * 8, autoreset_mode=AutoresetMode.SAME_STEP)
    envs = ag.AdversarialVectorWrapper(envs, "sign-noise", probability=0.5)
    envs.reset(seed=0)
    seen, *_, info = envs.step(np.zeros(8, int))
    changes = list(map(largest_change, seen["image"], envs.clean_observation["image"]))
    assert changes == list(8 * info["attack_applied"])
    assert set(changes) == {0, 8}
    assert all(final in space for final in info["final_obs"])


def test_one_recurrent_state_is_not_shared_between_envs():
    victim = ag.Victim(lamp_policy, get_state=lambda: 0, set_state=lambda state: None)
    envs = SyncVectorEnv([lambda: Lamps(discrete=False)] * 2)
    with pytest.raises(ag.AdversarialGymError, match="recurrent"):
        ag.AdversarialVectorWrapper(envs, "square", victim=victim)


def test_the_single_wrapper_points_to_the_vector_one():
    with pytest.raises(ag.AdversarialGymError, match="AdversarialVectorWrapper"):
        ag.AdversarialObservationWrapper(SyncVectorEnv(FACTORIES), "brightness")


@pytest.mark.parametrize("mode", ["sync", "async"])
def test_make_vec_matches_a_single_env_even_after_rendering(mode):
    arguments = {"id": "AdvDMC/CheetahRun-SEBA-v0", "render_quality": "fast"}
    with gym.make(**arguments) as env:
        expected = env.reset(seed=1)[0]
    forking = {"context": "fork"} if mode == "async" else {}  # torchrl changes the default
    envs = gym.make_vec(**arguments, num_envs=2, vectorization_mode=mode, vector_kwargs=forking)
    assert np.array_equal(envs.reset(seed=0)[0][1], expected)
    envs.close()
