import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import FrameStackObservation, ReshapeObservation
from stable_baselines3.common.vec_env import DummyVecEnv
from torchrl.envs import GymWrapper, TransformedEnv
from torchvision.transforms.v2.functional import adjust_contrast, affine, pad
from toys import Lamps, Samples, play

import adversarial_gym as ag
from adversarial_gym.threats.natural.factors import FACTORS

HARSH = {name: each.ladders[0][-1] for name, each in FACTORS.items() if not each.restyle}
SPACES = [
    spaces.Box(0, 255, (16, 20), np.uint8),
    spaces.Box(0, 255, (16, 20, 3), np.uint8),
    spaces.Box(-1, 1, (3, 16, 20), np.float32),
    spaces.Dict(eye=spaces.Box(0, 255, (3, 16, 16), np.uint8), depth=spaces.Box(0, 9, (12, 12))),
]


def frames(env):
    return np.array([spaces.flatten(env.observation_space, each) for each in play(env)[0]])


@pytest.mark.parametrize("space", SPACES)
def test_neutral_values_change_no_byte(space):
    neutral = {name: each.neutral for name, each in FACTORS.items()}
    assert (
        frames(ag.NaturalShiftWrapper(Samples(space), **neutral)).tobytes()
        == frames(Samples(space)).tobytes()
    )


@pytest.mark.parametrize("name", HARSH)
@pytest.mark.parametrize("space", SPACES[1:])
def test_a_factor_changes_the_pixels_and_nothing_else(space, name):
    env = ag.NaturalShiftWrapper(Samples(space), **{name: HARSH[name]})
    seen, rewards, _ = play(env)
    assert all(each in space for each in seen)
    assert rewards == play(Samples(space))[1]
    assert np.array_equal(frames(env), frames(env))
    assert not np.array_equal(frames(env), frames(Samples(space)))


@pytest.mark.parametrize("padding", ["reset", "zero"])
@pytest.mark.parametrize(("channels", "depth"), [(3, 3), (1, 4)])
def test_above_a_stack_it_does_what_it_does_beneath_one(channels, depth, padding):
    def stack(env):
        return ReshapeObservation(
            FrameStackObservation(env, depth, padding_type=padding), (depth * channels, 16, 16)
        )

    def lamps():
        return Lamps(shape=(channels, 16, 16))

    strengths = HARSH | {"delay": 2, "dropped_frames": 0.3}
    above, beneath = (
        ag.NaturalShiftWrapper(stack(lamps()), **strengths),
        stack(ag.NaturalShiftWrapper(lamps(), **strengths)),
    )
    np.testing.assert_array_equal(frames(above), frames(beneath))


def test_units_mean_what_they_say():
    def seen(**strengths):
        return np.array(play(ag.NaturalShiftWrapper(Samples(SPACES[0], 40), **strengths))[0], float)

    clean = seen()
    np.testing.assert_allclose(seen(exposure=0.5), clean / 2, atol=0.5)
    np.testing.assert_array_equal(seen(shift=(2, -1))[:, :-1, 2:], clean[:, 1:, :-2])
    np.testing.assert_array_equal(seen(delay=2), clean[[0, 0, *range(39)]])
    assert np.std(seen(sensor_noise=4 / 255) - clean) == pytest.approx(4, 0.05)
    assert (seen(occlusion=0.25) == 0).all(0).mean() == 0.25
    assert 12 < (np.diff(seen(dropped_frames=0.5), axis=0) == 0).all((1, 2)).sum() < 28
    assert np.std(seen(contrast=0.5)) == pytest.approx(clean.std() / 2, 0.02)


def test_contrast_is_torchvisions():
    clean, seen = (
        ag.NaturalShiftWrapper(Samples(SPACES[1], 2), contrast=gain).reset(seed=0)[0]
        for gain in (1, 1.4)
    )
    expected = 255 * adjust_contrast(torch.tensor(clean).permute(2, 0, 1) / 255, 1.4)
    np.testing.assert_allclose(seen, expected.permute(1, 2, 0), atol=0.51)


def test_the_vector_forms_agree_with_the_single_one():
    strengths = {"exposure": 0.7, "delay": 1}
    expected = play(ag.NaturalShiftWrapper(Lamps(), **strengths))[0][:4]
    vector = ag.NaturalShiftVectorWrapper(gym.vector.SyncVectorEnv([Lamps] * 2), **strengths)
    venv, zeros = ag.NaturalShiftVecEnv(DummyVecEnv([Lamps] * 2), **strengths), np.zeros(2, int)
    venv.seed(0)
    transformed = TransformedEnv(GymWrapper(Lamps()), ag.NaturalShiftTransform(**strengths))
    transformed.set_seed(0)
    np.testing.assert_array_equal(
        [vector.reset(seed=0)[0][0], *(vector.step(zeros)[0][0] for _ in "123")], expected
    )
    np.testing.assert_array_equal(
        [venv.reset()[0], *(venv.step(zeros)[0][0] for _ in "123")], expected
    )
    first, second, third = transformed.rollout(3)["observation"]
    assert (torch.equal(first, second), torch.equal(second, third), int(third.max())) == (
        True,
        False,
        93,
    )


@pytest.mark.filterwarnings("ignore:.*WARN")
def test_it_passes_gymnasiums_checks():
    check_env(
        ag.NaturalShiftWrapper(Lamps(), sensor_noise=0.1, occlusion=0.1), skip_render_check=True
    )


@pytest.mark.parametrize(
    ("strengths", "message"),
    [
        ({"exposur": 0.7}, "no factor 'exposur'.*exposure"),
        ({"exposure": -1}, "from 0 to 16"),
        ({"delay": 0.5}, "whole number"),
        ({"shift": 1}, "a pair"),
        ({"blur": float("nan")}, "from 0 to 32"),
        ({"light": 0.5}, "MuJoCo"),
    ],
)
def test_a_mistake_lists_what_is_allowed(strengths, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        ag.NaturalShiftWrapper(Lamps(), **strengths)


@pytest.mark.parametrize(
    ("name", "strength", "motion"),
    [
        ("rotation", 15, {"angle": 15}),
        ("zoom", 0.8, {"scale": 0.8}),
        ("shift", (1.5, -2.25), {"translate": [1.5, -2.25]}),
    ],
)
def test_a_warp_is_torchvisions_with_the_edge_repeated(name, strength, motion):
    frame = torch.rand(3, 20, 31, generator=torch.Generator().manual_seed(0))
    still = {"angle": 0, "translate": [0, 0], "scale": 1, "shear": [0, 0], "interpolation": 2}
    expected = affine(pad(frame, [9], padding_mode="edge"), **still | motion)[:, 9:-9, 9:-9]
    torch.testing.assert_close(
        FACTORS[name].change(frame[None], strength, None)[0], expected, atol=1e-4, rtol=0
    )
