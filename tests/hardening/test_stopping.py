"""Training goes on while it gains, stops when it is done, and keeps its best student."""

import copy
from functools import partial

import pytest
import torch
from hardening_toys import Reader
from toys import Hinted

import adversarial_gym as ag
from adversarial_gym.hardening import checks, dagger, run

pytestmark = pytest.mark.usefixtures("few_episodes")


@pytest.fixture
def harden(monkeypatch, no_proof):
    """With a first plan of 200 steps, and checks of two seeds that may follow every 100."""
    monkeypatch.setitem(run._PLANNED_STEPS, "own", 200)
    monkeypatch.setattr(dagger, "_STEPS_BETWEEN_CHECKS", 100)
    monkeypatch.setattr(checks, "_MOST_SEEDS", 2)
    victim = ag.victim_from_module(Reader(), "q-values")
    options = {"network": "own", "epsilon": 2 / 255, "max_steps": 4, "progress": False}
    return partial(ag.harden, Hinted, victim, **options)


def test_it_stops_once_nothing_is_left_to_gain(harden, monkeypatch):
    monkeypatch.setitem(run._PLANNED_STEPS, "own", 1600)
    training = harden(samples_per_step=6).training
    assert training["kept_at"] == training["env_steps"] < 1600
    assert training["checks"][-1] == {
        "env_steps": training["env_steps"],
        "clean": 4,
        "changed": 4,
    }


@pytest.mark.parametrize(
    ("returns", "steps", "kept"),
    [([0, 1, 2, 3], 8, -1), ([3, 1], 4, 0), ([3, 3], 4, -1)],
)
def test_it_goes_on_while_it_gains_and_keeps_the_best(returns, steps, kept, harden, monkeypatch):
    play, script, weights = checks.Checks._play, iter(returns), []

    def scripted(self, engine, conditions, count, cut):
        played = play(self, engine, conditions, count, cut)
        if len(played) > count:  # a student's, clean and then changed
            weights.append(copy.deepcopy(engine.testbed.victim.module.state_dict()))
            for episode, reward in zip(played, [4] * count + [next(script)] * count, strict=True):
                episode.rewards = [reward]
        return played

    monkeypatch.setattr(checks.Checks, "_play", scripted)
    robust = harden(samples_per_step=1)
    assert robust.training["env_steps"] == 96 * steps
    assert robust.training["kept_at"] == robust.training["checks"][kept]["env_steps"]
    torch.testing.assert_close(robust.module.state_dict(), weights[kept], rtol=0, atol=0)


def test_a_run_that_has_stopped_is_not_trained_further(harden, tmp_path):
    first, again = (harden(samples_per_step=1, env_steps=400, run_dir=tmp_path) for _ in range(2))
    assert first.training == again.training
    assert first.training["checks"]
    torch.testing.assert_close(first.module.state_dict(), again.module.state_dict())
