"""What the training of every attack shares."""

from functools import partial

import numpy as np
import pytest
from toys import LampReader, Lamps, lamp_policy

import adversarial_gym as ag
from adversarial_gym.adversaries import training

pytestmark = pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
train = partial(ag.train_adversary, "optimal", progress=False)


class Late(Lamps):
    """A dark corridor that is longer than any round, and then the lamps."""

    def __init__(self):
        super().__init__(length=130)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward * (self.time > 100), *rest

    def _draw(self):
        return super()._draw() * np.uint8(self.time >= 100)


def test_seba_mostly_learns_a_task_that_pays_late():
    options = {"env_steps": 1000, "victim_queries": 8000, "progress": False}
    config = ag.SEBAConfig(rounds=8, discriminator=False)
    attacks = [ag.train_seba(Late, lamp_policy, seed=n, config=config, **options) for n in range(3)]
    returns = [ag.evaluate(Late, lamp_policy, each, episodes=1).mean for each in attacks]
    assert np.median(returns) < 20  # of 30


class PaysAtTheEnd(Lamps):
    def __init__(self):
        super().__init__(length=60)

    def step(self, action):
        observation, reward, terminated, truncated, info = super().step(action)
        self.total = reward + (self.total if self.time > 1 else 0)
        return observation, self.total * truncated, terminated, truncated, info


def test_windows_grow_to_hold_a_reward_that_comes_at_the_end_and_resume_so(tmp_path):
    def wrong_in_the_dark(observation):
        return lamp_policy(observation) ^ int(observation.mean() < 119.5)

    run = partial(ag.train_seba, PaysAtTheEnd, wrong_in_the_dark, run_dir=tmp_path, progress=False)
    attack = run(env_steps=1500, victim_queries=2250)
    assert attack.training["kept"]["window"] > 60
    assert attack.training["kept"]["returns"] == {"clean": 60, "attacked": 0}
    assert ag.evaluate(PaysAtTheEnd, wrong_in_the_dark, attack, episodes=2).mean == 0
    assert run().training == attack.training


def test_a_training_that_never_met_a_reward_says_so():
    with pytest.warns(ag.AttackWarning, match="could not be judged"):
        ag.train_seba(PaysAtTheEnd, lamp_policy, env_steps=200, progress=False)


def test_a_finished_run_is_returned_only_for_the_same_weights_and_env(tmp_path):
    def reader(gain):
        module = LampReader()
        module.gain.data.fill_(gain)
        return ag.victim_from_module(module, "logits")

    class Richer(Lamps):
        def step(self, action):
            observation, reward, *rest = super().step(action)
            return observation, 2 * reward, *rest

    first = train(Lamps, reader(0.25), env_steps=200, epsilon=4 / 255, seed=3, run_dir=tmp_path)
    assert train(Lamps, reader(0.25), run_dir=tmp_path).training == first.training
    with pytest.raises(ag.AdversarialGymError, match="weights"):
        train(Lamps, reader(0.26), run_dir=tmp_path)
    with pytest.raises(ag.AdversarialGymError, match="another env"):
        train(Richer, reader(0.25), run_dir=tmp_path)


def test_images_too_large_for_memory_are_refused_before_any_step(monkeypatch):
    monkeypatch.setattr(training.psutil, "virtual_memory", lambda: type("", (), {"total": 8e9}))
    env = Lamps(shape=(9, 480, 640))
    with pytest.raises(ag.AdversarialGymError, match=r"needs about \d+ GB"):
        ag.train_seba(lambda: env, lamp_policy)
    assert env.steps_taken == 0
