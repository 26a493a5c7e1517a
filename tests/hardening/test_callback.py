"""Robustness is logged while SB3 trains, and the training does not notice."""

import csv
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.logger import configure
from stable_baselines3.common.vec_env import VecFrameStack, VecNormalize
from toys import Hinted

import adversarial_gym as ag
from adversarial_gym.hardening import callback
from adversarial_gym.hardening.callback import RobustnessCallback
from adversarial_gym.runtime.seeding import derive_seed

SMALL = {"policy_kwargs": {"net_arch": [8]}, "seed": 0, "batch_size": 16}


class Noisy(Hinted):
    """It draws from the global generator, as the training does."""

    def draw(self):
        return super().draw() + np.random.randint(2, size=(3, 16, 16), dtype=np.uint8)


def ppo():
    envs = VecNormalize(VecFrameStack(make_vec_env(Noisy, 2, seed=0), 2))
    return PPO("MlpPolicy", envs, n_steps=16, n_epochs=2, **SMALL)


def dqn():
    return DQN("MlpPolicy", Noisy(), buffer_size=100, learning_starts=10, **SMALL)


@pytest.mark.parametrize("build", [ppo, dqn])
def test_it_logs_keeps_the_best_and_changes_no_weight(build, tmp_path):
    plain = build().learn(96).policy.state_dict()
    (model := build()).set_logger(configure(str(tmp_path), ["csv"]))
    watching = RobustnessCallback(Noisy, every=32, episodes=2, save_best=tmp_path / "best")
    model.learn(96, callback=watching)
    torch.testing.assert_close(model.policy.state_dict(), plain, rtol=0, atol=0)
    assert [each["timesteps"] for each in watching.history] == [32, 64, 96]
    with (tmp_path / "progress.csv").open() as file:
        rows = [row for row in csv.DictReader(file) if row.get("robustness/clean")]
    for name in ("clean", "pgd", "sign-noise", "exposure_0.7", "blur_1", "worst", "mean"):
        assert [float(row[f"robustness/{name}"]) for row in rows] == [
            x[name] for x in watching.history
        ]
    best = max(reversed(watching.history), key=lambda each: each["mean"])
    assert type(model).load(tmp_path / "best/best_model.zip").num_timesteps == best["timesteps"]
    assert (tmp_path / "best/vecnormalize.pkl").exists() == (build is ppo)


def test_what_it_logs_is_what_an_evaluation_finds():
    watching = RobustnessCallback(Hinted, attacks=["pgd"], epsilon=1 / 255, factors=(), episodes=4)
    model = PPO("MlpPolicy", Hinted(), n_steps=64, gamma=0, learning_rate=0.003, **SMALL)
    model.learn(256, callback=watching)
    play = partial(ag.evaluate, Hinted, model, episodes=4, seed=watching._seeds[0])
    assert watching.history[-1]["clean"] == play().mean
    assert watching.history[-1]["pgd"] == play("pgd", epsilon=1 / 255).mean


def test_by_default_its_checks_take_under_a_tenth_of_the_time(monkeypatch):
    """On a clock by which a step of training takes 1, and a check 10."""
    watching = RobustnessCallback(Hinted, attacks=(), factors=(), episodes=1)
    model, played = (
        PPO("MlpPolicy", Hinted(), n_steps=500, n_epochs=1, **SMALL | {"batch_size": 500}),
        watching.history,
    )
    clock = lambda: model.num_timesteps + 10 * len(played)  # noqa: E731
    monkeypatch.setattr(callback, "time", type("Clock", (), {"perf_counter": clock}))
    model.learn(500, callback=watching)
    assert 2 <= len(played) <= 5


@pytest.mark.parametrize(
    ("steps", "options", "episodes"),
    [(16, {}, 2), (1024, {}, 4), (16, {"episodes": 4}, 4), (16, {"every": 99}, 4)],
)
def test_a_short_training_gets_a_shorter_check_unless_one_is_stated(steps, options, episodes):
    def number(episode):
        return episode.seed - derive_seed(0, "checks") + 1

    watching = RobustnessCallback(Hinted, attacks=(), factors=(), metric=number, **options)
    PPO("MlpPolicy", Hinted(), n_steps=steps, n_epochs=1, **SMALL).learn(steps, callback=watching)
    assert {each["clean"] for each in watching.history} == {(1 + episodes) / 2}


def test_mistakes_are_named_before_any_training():
    model = PPO("MlpPolicy", env := Hinted(), n_steps=16, **SMALL)
    for make_env, options, words in (
        (lambda: env, {}, "training's own env"),
        (Hinted, {"attacks": ["pdg"]}, "neither a folder nor an attack"),
        (Hinted, {"factors": ["fog"]}, "fog"),
    ):
        with pytest.raises(ag.AdversarialGymError, match=words):
            model.learn(16, callback=RobustnessCallback(make_env, **options))
        assert model.num_timesteps == 0


class MoreActions(Noisy):
    def __init__(self):
        super().__init__()
        self.action_space = gym.spaces.Discrete(5)


@pytest.mark.parametrize("arguments", [(MoreActions, None), (Noisy, "cost")])
def test_a_wrong_env_or_metric_is_refused_before_any_training(arguments):
    (make_env, metric), model = arguments, dqn()
    with pytest.raises(ag.AdversarialGymError):
        model.learn(96, callback=RobustnessCallback(make_env, metric=metric))
    assert model.num_timesteps == 0
