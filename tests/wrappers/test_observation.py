import copy

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from toys import Lamps, Samples, lamp_victim, largest_change, play, untrained

import adversarial_gym as ag

Wrapper = ag.AdversarialObservationWrapper
SHAPES = [(3, 14, 10), (14, 10, 3), (14, 10), (4, 14, 10), (2, 14, 10, 3), (2, 3, 14, 10)]
RANGES = [
    (np.uint8, 0, 255),
    (np.int16, -300, 1000),
    (np.float16, 0, 1),
    (np.float32, 0, 1),
    (np.float32, -1, 1),
    (np.float32, 0, 255),
    (np.float64, -2.5, 0.5),
]


class Greedy(ag.Attack):
    """Asks for far too much, and scribbles on its input."""

    def propose(self, images, context):
        return images.add_(5 * context.signs(images))


class Still(ag.Attack):
    def propose(self, images, context):
        return images


@given(
    st.sampled_from(SHAPES),
    st.sampled_from(RANGES),
    st.floats(1 / 255, 0.9),
    st.sampled_from([Greedy(), "uniform-noise", "brightness", "block-pattern"]),
    st.booleans(),
    st.integers(0, 2**31),
)
def test_the_bound_holds_and_the_world_is_untouched(shape, bounds, epsilon, attack, nested, seed):
    dtype, low, high = bounds
    space = spaces.Box(low, high, shape, dtype)
    if nested:
        space = spaces.Dict(camera=space, speed=spaces.Box(-1, 1, (3,)))
    env = Wrapper(Samples(space, 2), attack, epsilon=epsilon)
    attacked, rewards, _ = play(env, seed=seed)
    clean, clean_rewards, _ = play(Samples(copy.deepcopy(space), 2), seed=seed)

    assert rewards == clean_rewards
    np.testing.assert_equal(env.unwrapped.latest, clean[-1])
    np.testing.assert_equal(env.clean_observation, clean[-1])
    np.testing.assert_equal(play(env, seed=seed)[0], attacked)
    for seen, original in zip(attacked, clean, strict=True):
        assert seen in space
        if nested:
            assert np.array_equal(seen["speed"], original["speed"])
            seen, original = seen["camera"], original["camera"]
        allowance = 1e-5 if np.issubdtype(dtype, np.integer) else 1e-12
        assert seen.dtype == dtype
        assert 0 < largest_change(seen, original) <= epsilon * (high - low) + allowance


@pytest.mark.parametrize(
    ("convert", "restore"),
    [
        (lambda x: x.transpose(1, 2, 0), lambda x: x.transpose(2, 0, 1)),
        (lambda x: x.reshape(2, 3, 16, 16), lambda x: x.reshape(6, 16, 16)),
        (
            lambda x: x.reshape(2, 3, 16, 16).transpose(0, 2, 3, 1),
            lambda x: x.transpose(0, 3, 1, 2).reshape(6, 16, 16),
        ),
    ],
)
def test_a_generator_gives_the_same_pixels_in_every_layout(convert, restore):
    attack, shape = untrained("seba", (6, 16, 16)), (6, 16, 16)
    space = spaces.Box(0, 255, convert(np.zeros(shape)).shape, np.uint8)
    converted = gym.wrappers.TransformObservation(Lamps(shape=shape), convert, space)
    expected = Wrapper(Lamps(shape=shape), attack).reset(seed=0)[0]
    assert np.array_equal(restore(Wrapper(converted, attack).reset(seed=0)[0]), expected)


@pytest.mark.parametrize("name", ["seba", "optimal", "pa-ad", "clone"])
@pytest.mark.parametrize("size", [(9, 14), (50, 30)])
def test_a_trained_attack_runs_at_other_sizes(name, size):
    env = Wrapper(Lamps(shape=(3, *size)), untrained(name), victim=lamp_victim())
    assert largest_change(env.reset(seed=0)[0], env.clean_observation) == 8


IMAGE = spaces.Box(0, 255, (3, 16, 16), np.uint8)


@pytest.mark.parametrize(
    ("space", "arguments", "message"),
    [
        (spaces.Box(-1, 1, (17,)), {}, "state vector.*AddRenderObservation"),
        (spaces.Box(-1, 1, (4, 17)), {}, "stack of state vectors"),
        (spaces.Discrete(4), {}, "need images"),
        (spaces.Box(0, 1, (3, 16, 3)), {}, "ambiguous.*layout='CHW'"),
        (spaces.Box(-np.inf, np.inf, (3, 16, 16)), {}, "unbounded"),
        (IMAGE, {"threat": "lens"}, "threat must be one of"),
        (IMAGE, {"pixel_range": 255}, "pixel_range must be"),
        (IMAGE, {"key": "camera"}, "not an entry"),
        (IMAGE, {"layout": "HW"}, "does not fit"),
        (IMAGE, {"epsilon": 8}, "did you mean 8/255"),
        (IMAGE, {"epsilon": 0.001}, "rounds to nothing"),
        (IMAGE, {"epsilon": -0.1}, "0 or above"),
        (IMAGE, {"epsilon": float("nan")}, "must be a number"),
        (IMAGE, {"probability": 50}, "between 0 and 1"),
        (IMAGE, {"epsilom": 0.1}, "epsilom"),
        (IMAGE, {"attack": "sign_noise"}, "Did you mean 'sign-noise'"),
        (IMAGE, {"attack": "seba"}, "trained attack"),
        (IMAGE, {"attack": "pgd"}, "needs the victim's gradients"),
        (IMAGE, {"attack": "cheetah-run"}, "trained on 9 channels.*have 3"),
    ],
)
def test_a_mistake_is_named(space, arguments, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        Wrapper(Samples(space), **{"attack": "sign-noise", **arguments})


def test_pixels_outside_the_declared_space_are_refused():
    space = spaces.Box(0, 1, (3, 16, 16), np.float32)
    env = gym.wrappers.TransformObservation(Lamps(), lambda x: x.astype(np.float32), space)
    with pytest.raises(ag.AdversarialGymError, match="outside its observation space"):
        Wrapper(env, "sign-noise").reset()


def test_key_chooses_one_image():
    env = Wrapper(Samples(spaces.Dict(a=IMAGE, b=IMAGE)), "sign-noise", key="b")
    seen = env.reset(seed=0)[0]
    assert [largest_change(seen[key], env.clean_observation[key]) for key in "ab"] == [0, 8]


def test_only_chosen_steps_are_attacked():
    env = Wrapper(Lamps(length=5), "sign-noise", when=lambda observation, step: step % 2)
    seen, _, infos = play(env)
    changed = [
        not np.array_equal(a, b) for a, b in zip(seen, play(Lamps(length=5))[0], strict=True)
    ]
    assert changed == [info["attack_applied"] for info in infos] == [False, True] * 3

    infos = play(Wrapper(Lamps(length=400), "brightness", probability=0.25))[2]
    assert np.mean([info["attack_applied"] for info in infos]) == pytest.approx(0.25, abs=0.06)


def test_epsilon_can_change_while_running():
    env = Wrapper(Lamps(), "sign-noise")
    env.reset(seed=0)
    env.epsilon = 2 / 255
    assert largest_change(env.step(0)[0], env.clean_observation) == 2
    with pytest.raises(ValueError, match="did you mean 4/255"):
        env.epsilon = 4
    assert env.epsilon == 2 / 255


def test_render_can_show_what_the_agent_sees():
    env = Wrapper(Lamps(shape=(6, 16, 16)), "sign-noise", render_attacked=True)
    seen = env.reset(seed=0)[0]
    assert np.array_equal(env.render(), seen[3:].transpose(1, 2, 0))


def test_an_attack_that_changes_nothing_is_reported():
    with pytest.warns(ag.AttackWarning, match="changed no pixel"):
        play(Wrapper(Lamps(length=3), Still()))


def test_a_nan_proposal_is_refused():
    class Broken(ag.Attack):
        def propose(self, images, context):
            return images * torch.nan

    with pytest.raises(ag.AdversarialGymError, match="Broken proposed NaN"):
        Wrapper(Lamps(), Broken()).reset()


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped")
def test_a_wrapped_env_is_rebuilt_from_its_spec():
    spec = gym.envs.registration.EnvSpec("Lamps-v0", "toys:Lamps")
    env = Wrapper(gym.make(spec), "pgd", victim=lamp_victim(), epsilon=2 / 255, queries=3)
    check_env(env, skip_render_check=True)
    assert np.array_equal(gym.make(env.spec).reset(seed=1)[0], env.reset(seed=1)[0])
