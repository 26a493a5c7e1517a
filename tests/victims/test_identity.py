"""What a resumed run takes for the same agent and env, and what for another."""

import time
from functools import cached_property, partial
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.envs.registration import EnvSpec
from gymnasium.wrappers import FrameStackObservation, TimeLimit, TransformObservation
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.atari_wrappers import MaxAndSkipEnv
from stable_baselines3.common.monitor import Monitor
from torchrl.modules import QValueActor
from toys import LampReader, Lamps, lamp_policy, play

import adversarial_gym as ag
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.inspection.identity import differences, identify

SPEC = EnvSpec("Lamps-v0", Lamps)


def of_agent(agent):
    return identify(as_victim(agent), Lamps())


def of_env(env):
    return identify(ag.Victim(lamp_policy), env)


class Diarist:
    def __init__(self, threshold=0, weights=(1.0, 2.0), folder="/logs/first"):
        self.limit, self.table, self.folder = threshold, np.array(weights), folder
        self.calls, self.log, self.stats = 0, [], {"seen": 0, "gain": weights[0]}
        self.born, self.started = time.time(), time.perf_counter()
        self.rng, self.heat = np.random.default_rng(), np.zeros(2)

    @cached_property
    def total(self):
        return self.table.sum()

    def __call__(self, observation):
        self.calls += 1
        self.stats["seen"] += 1
        self.heat[0] += self.rng.random()
        age = time.perf_counter() - self.started
        self.log.append((self.folder, self.born, age))
        return int(self.stats["gain"] * self.total * observation.mean() > self.limit)


def test_counters_logs_times_and_paths_do_not_count():
    used = Diarist(folder="/logs/second")
    play(Lamps(), used)
    assert of_agent(used) == of_agent(Diarist())


def network(gain=1.0, activation=torch.nn.ReLU, stride=1, scale=255, **options):
    torch.manual_seed(0)
    module = torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3, stride), activation(), LampReader())
    module[0].weight.data *= gain
    return ag.victim_from_module(module, "logits", preprocess=lambda x: x / scale, **options)


def with_settings(**settings):
    settings = SimpleNamespace(**settings)
    return lambda observation: int(observation.mean() > settings.level)


def calling(function):
    return torch.no_grad()(lambda observation: function(observation))


def scripted(gain):
    module = torch.nn.Linear(2, 2)
    module.weight.data.fill_(gain), module.bias.data.zero_()
    return ag.victim_from_module(torch.jit.script(module), "logits")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (Diarist, partial(Diarist, threshold=1)),
        (Diarist, partial(Diarist, weights=(1.0, 2.1))),
        (network, partial(network, gain=1.001)),
        (network, partial(network, activation=torch.nn.Tanh)),
        (network, partial(network, stride=2)),
        (network, partial(network, scale=1)),
        (network, partial(network, sample=True)),
        (partial(scripted, 1), partial(scripted, 2)),
        (partial(with_settings, level=1), partial(with_settings, level=2)),
        (partial(calling, lambda x: 0), partial(calling, lambda x: int(x.max() == 255))),
        (partial(calling, np.argmax), partial(calling, np.argmin)),
    ],
)
def test_an_agent_equals_its_rebuilt_self_and_no_other(first, second):
    assert of_agent(first()) == of_agent(first())
    assert "another agent" in differences(of_agent(first()), of_agent(second()))[0]


@pytest.mark.parametrize("algorithm", [partial(PPO, n_steps=64), partial(DQN, buffer_size=200)])
def test_a_reloaded_model_is_the_same_agent(algorithm, tmp_path):
    model = algorithm("MlpPolicy", Lamps())
    untrained = of_agent(model)
    model.learn(128).save(tmp_path / "agent.zip")
    reloaded = type(model).load(tmp_path / "agent.zip")
    assert untrained != of_agent(model) == of_agent(tmp_path / "agent.zip")
    first, second = (of_agent(partial(lambda m, x: m.predict(x)[0], m)) for m in (model, reloaded))
    assert first == second


def test_playing_changes_neither_a_module_nor_an_env():
    class Recurrent(LampReader):
        def forward(self, pixels, state=None):
            return super().forward(pixels), pixels.mean()

    actor = QValueActor(LampReader(), in_keys=["pixels"], action_space="one-hot")
    for victim in (ag.victim_from_module(Recurrent(), "logits"), ag.victim_from_torchrl(actor)):
        env = Monitor(FrameStackObservation(gym.make(SPEC), 2))
        before = identify(victim, env)
        play(env, lambda stack, victim=victim: victim(stack[-1]))
        assert identify(victim, env) == before


def test_a_librarys_env_is_the_same_after_a_step():
    with gym.make("AdvDMC/CheetahRun-v0", render_quality="fast", size=16) as env:
        before = of_env(env)
        env.reset(seed=0)
        env.step(env.action_space.sample())
        assert of_env(env) == before


def flipped(axis):
    return TransformObservation(gym.make(SPEC), lambda image: np.flip(image, axis), None)


@pytest.mark.parametrize(
    ("build", "first", "second"),
    [
        (flipped, 1, 2),
        (lambda length: Lamps(length=length), 5, 6),
        (lambda steps: TimeLimit(Lamps(), steps), 5, 6),
        (lambda skip: MaxAndSkipEnv(Lamps(), skip), 2, 4),
        (gym.make, "AdvALE/Pong-v0", "AdvALE/Freeway-v0"),
        (lambda length: gym.make_vec(SPEC, 2, "sync", length=length), 5, 6),
    ],
)
def test_an_env_equals_its_rebuilt_self_and_no_other(build, first, second):
    identity = of_env(build(first))
    assert identity == of_env(build(first))
    assert "another env" in differences(identity, of_env(build(second)))[0]


def test_another_factory_of_the_same_env_is_no_change():
    victim, made = ag.Victim(lamp_policy), partial(gym.make, SPEC, length=5)
    assert identify(victim, made(), made) == identify(victim, Lamps(length=5), lambda: None)


def test_the_factory_stands_for_envs_that_cannot_be_seen():
    victim = ag.Victim(lamp_policy)
    first, second = (identify(victim, object(), partial(Lamps, length=n)) for n in (5, 6))
    assert differences(first, second)


def test_code_is_not_compared_between_pythons():
    identity = of_env(Lamps())
    assert not differences(identity | {"python": "cpython-399", "env code": ""}, identity)
    assert differences(identity | {"env code": ""}, identity)
