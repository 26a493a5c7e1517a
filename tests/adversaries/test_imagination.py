import json

import gymnasium as gym
import pytest
import torch
from toys import Slider

import adversarial_gym as ag
from adversarial_gym.adversaries.seba import train
from adversarial_gym.adversaries.seba.imagination import Imagination
from adversarial_gym.adversaries.seba.shadow_policy import ShadowPolicyTrainer
from adversarial_gym.cli.main import main

pytestmark = pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
CONFIG = ag.SEBAConfig(world_model=True, world_model_updates=4, rounds=2, batch_size=128)


class Counted:
    def __init__(self):
        self.queries, self.steps = 0, 0

    def make_env(counts):
        class Env(Slider):
            def step(self, action):
                counts.steps += 1
                return super().step(action)

        return gym.wrappers.TimeLimit(Env(), 20)

    def policy(self, observation):
        self.queries += 1
        return 2

    def train(self, **options):
        options = {"env_steps": 240, "config": CONFIG, "progress": False, **options}
        return ag.train_seba(self.make_env, self.policy, **options).training["spent"]


@pytest.mark.parametrize(("queries", "imagined"), [(None, 800), (640, 200)])
def test_imagined_steps_cost_queries_and_no_env_steps(tmp_path, queries, imagined):
    counts = Counted()
    spent = counts.train(victim_queries=queries, run_dir=tmp_path)
    assert spent == {"env_steps": counts.steps, "victim_queries": counts.queries}
    assert counts.steps == 240
    assert counts.queries <= (queries or 9 * 240)
    rounds = map(json.loads, (tmp_path / "metrics.jsonl").read_text().splitlines())
    assert sum(each.get("imagined_steps", 0) for each in rounds) == pytest.approx(imagined, rel=0.2)


def test_both_stages_see_real_and_imagined_frames(monkeypatch):
    seen = {"update_critic": [], "update_generator": []}

    def watch(name, key):
        method = getattr(ShadowPolicyTrainer, name)

        def spy(self, batch, *states):
            seen[name] += torch.isin(batch[key], torch.tensor([40, 220])).flatten(1).all(1).tolist()
            return method(self, batch, *states)

        monkeypatch.setattr(ShadowPolicyTrainer, name, spy)

    watch("update_critic", "image")
    watch("update_generator", "clean")
    Counted().train()
    assert all(0.1 < sum(real) / len(real) < 0.9 for real in seen.values())


def test_the_model_and_its_data_resume(tmp_path, monkeypatch):
    learn, known = Imagination.learn, []

    def interrupt_once(self, real):
        known.append(len(self._parts))
        if known == [0, 1]:
            raise KeyboardInterrupt
        return learn(self, real)

    monkeypatch.setattr(Imagination, "learn", interrupt_once)
    config = ag.SEBAConfig(world_model=True, world_model_updates=4, rounds=3, batch_size=128)
    counts, options = Counted(), {"env_steps": 400, "config": config, "run_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        counts.train(**options)
    assert counts.train(**options)["env_steps"] == counts.steps <= 400
    assert known[:3] == [0, 1, 1]


def test_a_recurrent_victim_is_refused():
    victim = ag.Victim(lambda _: 0, get_state=lambda: 0, set_state=lambda _: None)
    with pytest.raises(ag.AdversarialGymError, match="world_model=False"):
        ag.train_seba(Slider, victim, config=CONFIG, progress=False)


def test_the_paper_preset_has_the_papers_settings(monkeypatch, tmp_path):
    def train_attack(product, make, engine, threat, budget, options, epsilon, settings, *_):
        raise SystemExit((budget.steps.limit, budget.queries.limit, settings))

    monkeypatch.setattr(train, "train_attack", train_attack)
    with pytest.raises(SystemExit) as stop:
        main(["train", "seba", "pong", "--preset", "paper", "--out", str(tmp_path / "out")])
    steps, queries, settings = stop.value.code
    assert (steps, queries) == (160_000, 800_000)
    expected = {"objective": "paper", "horizon": 4, "world_model_updates": 200_000, "rounds": 20}
    assert expected.items() <= settings.items()
    assert settings["world_model"]
