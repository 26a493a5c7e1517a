"""Every ordinary action space and kind of observation, under a gradient, a score and SEBA."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from hypothesis import given
from hypothesis import strategies as st
from toys import SHAPE, LampReader, Lamps, largest_change

import adversarial_gym as ag
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.batches import stack

BOX, IMAGE = spaces.Box(-2, 2, (1,), np.float32), spaces.Box(0, 255, SHAPE, np.uint8)
ACTIONS = {  # the space, the sides that an action names, and the module's outputs from two logits
    "from one": (spaces.Discrete(2, start=1), lambda a: [a - 1], lambda x: x),
    "choices": (spaces.MultiDiscrete([2, 2], start=[0, 3]), lambda a: a - [0, 3], lambda x: (x, x)),
    "buttons": (spaces.MultiBinary(2), lambda a: a, lambda x: x[:, [1, 1]]),
    "dict": (
        spaces.Dict(side=spaces.Discrete(2), push=BOX),
        lambda a: [a["side"], a["push"][0] > 0],
        lambda x: {"push": x[:, 1:].tanh(), "side": x},
    ),
    "tuple": (spaces.Tuple([spaces.Discrete(2)] * 2), list, lambda x: [x, x]),
}
SMALL = spaces.Box(0, 1, (8, 8, 3), np.float32)
OBSERVATIONS = {  # the space, the observation from an image, and the image from a batch
    "tuple": (spaces.Tuple([BOX, IMAGE]), lambda x: (np.ones(1, np.float32), x), lambda b: b[1]),
    "tensor": (IMAGE, torch.from_numpy, lambda b: b),
    "text": (
        spaces.Dict(eye=IMAGE, mission=spaces.Text(20)),
        lambda x: {"eye": x, "mission": "go to the lamp"},
        lambda b: b["eye"] * all(each == "go to the lamp" for each in b["mission"]),
    ),
    "two cameras": (
        spaces.Dict(front=IMAGE, wrist=SMALL),
        lambda x: {"front": x, "wrist": x[:, ::2, ::2].transpose(1, 2, 0) / np.float32(255)},
        lambda b: (b["front"][..., ::2, ::2] + 255 * b["wrist"].permute(0, 3, 1, 2)) / 2,
    ),
}


class Heads(LampReader):
    def __init__(self, heads):
        super().__init__()
        self.heads = heads

    def forward(self, pixels):
        return self.heads(super().forward(pixels))


def with_actions(name):
    space, sides, heads = ACTIONS[name]

    class Env(Lamps):
        def step(self, action):
            assert action in self.action_space
            reward = np.mean(np.equal(sides(action), self.side))
            observation, _, *rest = super().step(0)
            return observation, reward, *rest

    def make_env():
        env = Env(length=4)
        env.action_space = space
        return env

    return make_env, ag.victim_from_module(Heads(heads), "logits")


def with_observations(name):
    space, observe, image = OBSERVATIONS[name]
    victim = ag.victim_from_module(LampReader(), "logits", preprocess=image)
    return lambda: TransformObservation(Lamps(length=4), observe, space), victim


CASES = {
    **{f"{name} actions": with_actions(name) for name in ACTIONS},
    **{f"{name} observations": with_observations(name) for name in OBSERVATIONS},
}


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize("attack", ["pgd", "square", "seba"])
@pytest.mark.parametrize("case", CASES)
def test_an_attack_lowers_the_return_within_epsilon(case, attack):
    make_env, victim = CASES[case]
    if attack == "seba":
        config = ag.SEBAConfig(rounds=1, discriminator=False, critic_samples_per_step=1)
        sizes = {"env_steps": 200, "victim_queries": 3000, "seed": 2}
        attack = ag.train_seba(make_env, victim, config=config, progress=False, **sizes)
    assert ag.evaluate(make_env, victim, episodes=2, batch=2).mean == 4
    found = ag.evaluate(make_env, victim, attack, episodes=4, batch=4)
    assert found.mean < 3.1
    assert 0 < found.linf <= 8 / 255 + 1e-6


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize("name", ["choices", "buttons", "dict"])
def test_the_other_attacks_take_those_actions_too(name):
    make_env, victim = with_actions(name)
    for attack in ("cw", "mad", "apgd", "steer"):
        assert ag.evaluate(make_env, victim, attack, episodes=1).mean < 2
    director = ag.train_adversary("pa-ad", make_env, victim, env_steps=200, progress=False)
    assert ag.evaluate(make_env, victim, director, episodes=1).linf > 0


@given(st.sampled_from([space for space, *_ in ACTIONS.values()]), st.integers(0, 99))
def test_an_action_survives_its_codec(space, seed):
    space.seed(seed)
    codec, action = action_codec(space), space.sample()
    again = codec.decode(codec.encode(stack([action]))[0])
    assert again in space
    np.testing.assert_allclose(*(spaces.flatten(space, each) for each in (again, action)), 1e-6)


class EitherView(LampReader):
    """Trusts the camera that sees the clearer lamp, if it reads a difference of ten levels."""

    def forward(self, views):
        logits = torch.stack([LampReader.forward(self, views[key]) for key in ("front", "wrist")])
        return (logits / (0.1 + (logits.detach().abs() - 2.5).abs())).sum(0)


def test_an_agent_that_needs_one_good_view_breaks_by_default_and_the_report_names_the_images():
    def make_env():
        space = spaces.Dict(front=IMAGE, wrist=IMAGE)
        return TransformObservation(Lamps(length=6), lambda x: {"front": x, "wrist": x}, space)

    victim = ag.victim_from_module(EitherView(), "logits")
    options = {"attacks": ["pgd"], "epsilons": [8 / 255], "workers": 0, "progress": False}
    both, one = (
        ag.audit(make_env, victim, key=key, episodes=2, **options) for key in (None, "front")
    )
    assert (
        both.findings["white_box"]["breaks_at"] == one.findings["white_box"]["survives"] == 8 / 255
    )
    assert "each pixel of front and wrist" in str(both)
    assert "Not attacked: wrist" in str(one)


def test_each_camera_keeps_its_dtype_and_its_own_epsilon():
    env = ag.AdversarialObservationWrapper(CASES["two cameras observations"][0](), "brightness")
    seen, clean = env.reset(seed=0)[0], env.clean_observation
    assert seen in env.observation_space
    assert largest_change(seen["front"], clean["front"]) == 8
    assert largest_change(seen["wrist"], clean["wrist"]) == pytest.approx(8 / 255, 1e-4)


def scaled(function):
    space = spaces.Box(0, 255, SHAPE, np.float32)
    return TransformObservation(Lamps(), lambda x: function(x.astype(np.float32)), space)


def test_pixels_in_the_unit_range_under_a_space_of_bytes_are_named():
    def make_env():
        return scaled(lambda x: x / 255)

    with pytest.raises(ag.AdversarialGymError, match=r"pixel_range=\(0, 1\)"):
        ag.evaluate(make_env, lambda _: 0, "sign-noise")
    env = ag.AdversarialObservationWrapper(make_env(), "brightness", pixel_range=(0, 1))
    assert largest_change(env.reset()[0], env.clean_observation) == pytest.approx(8 / 255, 1e-4)


def test_a_dark_start_is_no_lie():
    gains = iter([0, 0.001, 0.004])
    env = gym.wrappers.TimeLimit(scaled(lambda x: x * next(gains, 1)), 20)
    assert ag.evaluate(lambda: env, lambda _: 0, "brightness", episodes=1).lengths == [20]
