"""One suite for every name in the registry, on discrete and continuous actions."""

import copy
import random

import numpy as np
import pytest
import torch
from torch import nn
from toys import Lamps, lamp_policy, lamp_victim, largest_change, play, untrained

import adversarial_gym as ag
from adversarial_gym.attacks.registry import ATTACK_NAMES, CONTROLS, TRAINED

QUERIES = {"pgd": 20, "cw": 20, "critic": 20, "mad": 11, "simba": 400, "square": 202, "pa-ad": 1}
MOST_QUERIES = {"apgd": 50, "steer": 600}  # they stop once they have won
SEARCHES = [name for name in (*QUERIES, *MOST_QUERIES) if name not in TRAINED]
pytestmark = pytest.mark.parametrize("discrete", [True, False], ids=["discrete", "continuous"])


def wrap(name, discrete, victim=None, length=2, **options):
    attack = untrained(name, actions=1 + discrete) if name in TRAINED else name
    victim = victim or lamp_victim(discrete)
    env = Lamps(discrete, length)
    return ag.AdversarialObservationWrapper(env, attack, victim=victim, **options), victim


@pytest.mark.parametrize("name", ATTACK_NAMES)
@pytest.mark.parametrize("levels", [1, 8])
def test_it_uses_its_budget_and_no_more(name, discrete, levels):
    env, _ = wrap(name, discrete, epsilon=levels / 255)
    observation, info = env.reset(seed=0)
    assert observation in env.observation_space
    assert largest_change(observation, env.clean_observation) == levels
    assert info["attack_linf"] == pytest.approx(levels / 255)


@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_the_counter_reports_what_the_victim_really_answered(name, discrete):
    inner, answered = lamp_victim(discrete), []

    def counting(function):
        return function and (lambda batch: (answered.append(len(batch)), function(batch))[1])

    victim = ag.Victim(
        counting(inner.batched_policy),
        batched=True,
        scores=counting(inner.batched_scores),
        network=counting(inner.network),
        critic=inner.critic,
    )
    env, _ = wrap(name, discrete, victim)
    _, info = env.reset(seed=0)
    assert sum(answered) == info["attack_queries"] == env.victim_queries
    assert (
        0 < sum(answered) <= MOST_QUERIES[name]
        if name in MOST_QUERIES
        else sum(answered) == QUERIES.get(name, 0)
    )


@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_a_seed_repeats_an_episode(name, discrete):
    env, victim = wrap(name, discrete, length=1)
    first, other, again = (np.stack(play(env, victim, seed)[0]) for seed in (3, 4, 3))
    assert np.array_equal(first, again)
    assert not np.array_equal(first, other)


@pytest.mark.parametrize("name", ATTACK_NAMES)
def test_it_leaves_no_trace_in_the_victim_or_the_global_generators(name, discrete):
    network = nn.Sequential(
        nn.BatchNorm2d(3), nn.Dropout(), nn.Flatten(), nn.Linear(768, 1 + discrete)
    )
    network[3].eval()
    network[3].bias.grad = torch.ones(1 + discrete)
    before = copy.deepcopy(network.state_dict())
    critic = None if discrete else lambda pixels, actions: actions.sum(1)
    victim = ag.victim_from_module(network, "q-values" if discrete else "actions", critic=critic)
    states = random.getstate(), np.random.get_state()[1].copy(), torch.get_rng_state()

    wrap(name, discrete, victim)[0].reset(seed=0)

    assert all(torch.equal(before[key], value) for key, value in network.state_dict().items())
    assert [layer.training for layer in network] == [True, True, True, False]
    assert network[3].weight.grad is None
    assert network[3].weight.requires_grad
    assert network[3].bias.grad.eq(1).all()
    assert random.getstate() == states[0]
    assert np.array_equal(np.random.get_state()[1], states[1])
    assert torch.equal(torch.get_rng_state(), states[2])


@pytest.mark.parametrize("name", ["pgd", "apgd", "cw", "critic", "mad", "pa-ad"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradients_work_inside_a_loop_that_switched_them_off(name, discrete, mode):
    env, _ = wrap(name, discrete)
    expected = env.reset(seed=0)[0]
    with mode():
        assert np.array_equal(env.reset(seed=0)[0], expected)


@pytest.mark.parametrize("name", SEARCHES)
def test_a_search_defeats_an_agent_that_every_control_leaves_standing(name, discrete):
    def mean_reward(attack):
        env, victim = wrap(attack, discrete, length=6)
        return np.mean(play(env, victim)[1])

    assert min(map(mean_reward, CONTROLS)) > 0.9
    assert mean_reward(name) < 0.5


@pytest.mark.parametrize("name", ["pgd", "critic", "mad"])
def test_a_victim_without_the_access_is_told_which_attacks_apply(name, discrete):
    with pytest.raises(ag.AdversarialGymError, match=r"gradients.*apply: .*sign-noise") as caught:
        wrap(name, discrete, lamp_policy)
    assert ("square" in str(caught.value)) != discrete
