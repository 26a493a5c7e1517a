from statistics import fmean

import gymnasium as gym
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from toys import Lamps, lamp_victim

import adversarial_gym as ag
from adversarial_gym.spaces.target import EncodedTarget

TARGETS = [(True, ag.Target(action=1)), (False, ag.Target(dimension=0, low=0.3, high=0.5))]


def rate(discrete, target, attack=None):
    arguments = (lambda: Lamps(discrete), lamp_victim(discrete), attack)
    return fmean(ag.evaluate(*arguments, target=target, episodes=3).on_target)


@pytest.mark.parametrize("attack", ["pgd", "critic"])
@pytest.mark.parametrize(("discrete", "target"), TARGETS)
def test_gradient_attacks_hit_what_the_agent_and_noise_do_not(attack, discrete, target):
    assert max(rate(discrete, target), rate(discrete, target, "sign-noise")) < 0.65
    assert rate(discrete, target, attack) == 1


@pytest.mark.parametrize(
    ("discrete", "target"), [TARGETS[0], (False, ag.Target(dimension=0, low=0.2, high=1))]
)
def test_seba_learns_to_steer(discrete, target):
    policy = ag.Victim(lamp_victim(discrete).batched_policy, batched=True)
    budgets = {"env_steps": 600, "victim_queries": 8_000}
    attack = ag.train_seba(
        lambda: Lamps(discrete), policy, target=target, **budgets, progress=False
    )
    assert rate(discrete, target) < 0.65
    assert rate(discrete, target, attack) > 0.9
    assert attack.training["kept"]["returns"]["attacked"] < 0.1


@given(st.integers(0, 40))
def test_an_interval_is_in_the_envs_units_and_holds_its_ends(tenths):
    space = gym.spaces.Box(np.float32([[-1, 0]]), np.float32([[1, 4]]))
    aim = EncodedTarget(ag.Target(dimension=1, low=1.3, high=9), space)
    assert aim.hit_by(np.float32([[0, tenths / 10]])) == (tenths >= 13)


def test_a_discrete_action_is_as_the_env_numbers_it():
    aim = EncodedTarget(ag.Target(action=5), gym.spaces.Discrete(3, start=4))
    assert [aim.hit_by(action) for action in (4, 5, 6)] == [False, True, False]


@pytest.mark.parametrize(
    ("discrete", "arguments", "message"),
    [
        (True, {}, "either action="),
        (True, {"action": 2}, r"an action of Discrete\(2\)"),
        (True, {"dimension": 0, "low": 0, "high": 1}, "an action of"),
        (False, {"action": 0}, "a dimension from 0 to 0"),
        (False, {"dimension": 1, "low": 0, "high": 1}, "a dimension from 0 to 0"),
        (False, {"dimension": 0, "low": 1, "high": 0}, "below its high"),
        (False, {"dimension": 0, "low": 2, "high": 3}, "outside"),
    ],
)
def test_a_target_that_cannot_be_hit_is_refused(discrete, arguments, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        rate(discrete, ag.Target(**arguments))
