"""On a real GPU, attacks do their harm, trainers learn, and what they save opens on a CPU."""

from contextlib import suppress
from dataclasses import replace
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.wrappers import FrameStackObservation
from photo_toys import accept, fog_for_all, stamp, write_photos
from stable_baselines3 import DQN, PPO, SAC
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper, TransformedEnv
from toys import Bands, Hinted, HintReader, LampReader, Lamps, Picture, Slider, play

import adversarial_gym as ag
from adversarial_gym.attacks.registry import ATTACK_NAMES, CONTROLS, TRAINED
from adversarial_gym.learning.loop import RunOptions
from adversarial_gym.recipes.reinforcement.train import train_victim

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
weak = pytest.mark.filterwarnings(
    "ignore::adversarial_gym.AttackWarning", "ignore::adversarial_gym.HardeningWarning"
)
GPU = "cuda"
SMALL_MODEL = ag.WorldModelConfig(tokens=2, channels=8, layers=1, width=32, context=2)


def lamp_victim(discrete=True, device=GPU):
    reader = LampReader(discrete).to(device)
    if discrete:
        return ag.victim_from_module(reader, "q-values")
    return ag.victim_from_module(reader, "actions", critic=reader.value)


def hint_victim(device=GPU):
    return ag.victim_from_module(HintReader().to(device), "q-values")


@pytest.mark.parametrize("threat", ["observation", "camera"])
@pytest.mark.parametrize("discrete", [True, False])
def test_each_attack_does_the_harm_that_it_does_on_a_cpu(discrete, threat):
    options = {"episodes": 4, "batch": 4, "threat": threat}
    for attack in sorted({*ATTACK_NAMES} - {*TRAINED}):
        here, there = (
            ag.evaluate(
                partial(Lamps, discrete, 3), lamp_victim(discrete, device), attack, **options
            )
            for device in (GPU, "cpu")
        )
        assert 0 < here.linf <= 8 / 255 + 1e-6, attack
        assert attack in CONTROLS or here.mean <= there.mean + 0.5, attack


@pytest.mark.parametrize(("discrete", "queries", "most"), [(True, 16_000, 5), (False, 12_000, 8)])
def test_seba_learns(discrete, queries, most, tmp_path):
    make_env, sizes = partial(Lamps, discrete), {"env_steps": 1000, "victim_queries": queries}
    ag.train_seba(make_env, lamp_victim(discrete), progress=False, **sizes).save(tmp_path)
    for device in (GPU, "cpu"):
        assert ag.evaluate(make_env, lamp_victim(discrete, device), tmp_path).mean < most


@weak
@pytest.mark.parametrize("objective", ["paper", "shadow-policy"])
def test_seba_imagines(objective):
    config = ag.SEBAConfig(world_model=True, world_model_updates=20)
    options = {"objective": objective, "config": config, "env_steps": 400, "progress": False}
    attack = ag.train_seba(partial(Lamps, False), lamp_victim(False), **options)
    assert ag.evaluate(partial(Lamps, False), lamp_victim(False), attack, episodes=1).linf > 0


@pytest.mark.parametrize("name", ["optimal", "pa-ad"])
def test_an_adversary_learns(name):
    make_env, victim = partial(Lamps, True, 2, (1, 8, 8)), lamp_victim()
    attack = ag.train_adversary(name, make_env, victim, env_steps=2400, progress=False)
    assert ag.evaluate(make_env, victim, attack, episodes=50).mean < 0.6


@weak
@pytest.mark.parametrize("devices", [(GPU, GPU), (GPU, "cpu"), ("cpu", GPU)])
@pytest.mark.parametrize(
    "train",
    [ag.train_seba, partial(ag.train_adversary, "pa-ad"), partial(ag.harden, samples_per_step=1)],
)
def test_a_run_resumes_on_either_device(train, devices, tmp_path):
    steps = []

    class Interrupted(Lamps):
        def step(self, action):
            steps.append(action)
            if len(steps) == 450:
                raise KeyboardInterrupt
            return super().step(action)

    options = {"env_steps": 600, "run_dir": tmp_path, "progress": False}
    with suppress(KeyboardInterrupt):
        train(partial(Interrupted, length=2), lamp_victim(device=devices[0]), **options)
    before = (tmp_path / "metrics.jsonl").read_text()
    train(partial(Interrupted, length=2), lamp_victim(device=devices[1]), **options)
    after = (tmp_path / "metrics.jsonl").read_text()
    assert 0 < len(before) < len(after)
    assert after.startswith(before)


def test_a_world_model_learns_where_actions_lead(tmp_path):
    config = replace(SMALL_MODEL, tokenizer_updates=250, transformer_updates=400)
    options = {"env_steps": 1500, "config": config, "device": GPU, "progress": False}
    ag.train_world_model(lambda: FrameStackObservation(Slider(), 2), **options).save(tmp_path)
    for device in (GPU, "cpu"):
        env, gains = ag.WorldModelEnv(tmp_path, device=device), []
        for seed in range(12):
            left, right = ((env.reset(seed=seed), env.step(action))[1][1] for action in (0, 2))
            gains.append(right - left)
        assert np.mean(gains) == pytest.approx(2 / 13, abs=0.06)


@pytest.mark.parametrize("preset", ["sprites", "iris"])
def test_a_preset_trains_and_imagines_in_batches(preset):
    config = ag.WorldModelConfig.preset(preset, tokenizer_updates=3, transformer_updates=3)
    options = {"env_steps": 400, "config": config, "device": GPU, "progress": False}
    model = ag.train_world_model(partial(Lamps, length=50), **options)
    envs = ag.WorldModelVectorEnv(model, num_envs=3, device=GPU, stochastic=True)
    envs.reset(seed=0)
    assert envs.step(envs.action_space.sample())[0] in envs.observation_space


def test_a_student_is_hardened_saved_and_exported(tmp_path):
    sizes = {"env_steps": 600, "samples_per_step": 12, "episodes": 6}
    robust = ag.harden(Hinted, hint_victim(), progress=False, **sizes)
    assert robust.proof.passed
    robust.save(tmp_path / "robust")
    robust.export(tmp_path / "robust.pt2")
    exported = torch.export.load(tmp_path / "robust.pt2").module()
    assert sum(play(Hinted(), lambda x: exported(torch.tensor(x)[None])[0].item())[1]) == 10
    for device in (GPU, "cpu"):
        assert ag.evaluate(Hinted, ag.load_victim(tmp_path / "robust", device), "pgd").mean > 9


def test_a_student_stands_natural_changes():
    def policy(frame):
        return int(np.abs(frame.mean((0, 2))[::4] - 180).argmin())

    factors = {"exposure": 1.25, "blur": 1, "sensor_noise": 0.02, "shift": (1, 0)}
    options = {"threat": "natural", "factors": factors, "env_steps": 800, "progress": False}
    assert ag.harden(partial(Bands, lead=60), policy, device=GPU, **options).proof.passed


@pytest.mark.parametrize("workers", [0, 2])
def test_an_audit_finds_the_break(workers):
    found = ag.audit(Hinted, hint_victim(), env_steps=400, workers=workers, progress=False).findings
    assert found["versions"]["device"].startswith(GPU)
    assert not found["failures"]
    assert found["white_box"]["breaks_at"] <= 2 / 255
    assert found["why"]


def test_a_natural_audit_runs():
    options = {"factors": ["exposure", "blur"], "episodes": 2, "workers": 0, "progress": False}
    assert not ag.audit(Hinted, hint_victim(), threat="natural", **options).findings["failures"]


@pytest.mark.parametrize("algorithm", [PPO, DQN, SAC])
def test_an_sb3_model_is_attacked_where_it_is(algorithm, tmp_path):
    make_env = partial(Picture, None if algorithm is SAC else gym.spaces.Discrete(3))
    small = {} if algorithm is PPO else {"buffer_size": 10}
    (model := algorithm("CnnPolicy", make_env(), device=GPU, seed=0, **small)).save(tmp_path / "a")
    own = sum(play(make_env(), lambda x: model.predict(x, deterministic=True)[0])[1])
    for agent in (model, tmp_path / "a.zip"):
        assert ag.evaluate(make_env, agent, episodes=1).mean == pytest.approx(own, abs=0.1)
        assert ag.evaluate(make_env, agent, "pgd", episodes=1).linf > 0
    assert model.device.type == GPU
    options = {"epsilons": [8 / 255], "attacks": ["pgd"], "episodes": 2, "progress": False}
    found = ag.audit(make_env, model, workers=0, **options).findings
    assert not found["failures"]
    assert not [each for each in found["warnings"] if "stochastic" in each or "policy" in each[:30]]


def test_a_torchrl_env_on_the_gpu_is_attacked():
    attack = ag.AdversarialTransform("pgd", victim=lamp_victim())
    env = TransformedEnv(GymWrapper(Lamps(), device=GPU), attack)
    env.check_env_specs()
    (data,) = (batch.clone() for batch in Collector(env, frames_per_batch=8, total_frames=8))
    assert data["observation"].device.type == GPU
    assert torch.allclose(data["attack_linf"].cpu(), torch.tensor(8 / 255))


@pytest.mark.parametrize("name", ["cheetah-run", "cheetah-run-robust", "pong", "pong-robust"])
def test_a_shipped_victim_gives_the_scores_that_it_gives_on_a_cpu(name):
    task = name.removesuffix("-robust")
    env = ag.make_atari("Pong") if task == "pong" else ag.make_dmc("cheetah", "run")
    frames = torch.tensor(env.reset(seed=0)[0])[None].float()
    here, there = (ag.load_victim(name, each).network(frames.to(each)) for each in (GPU, "cpu"))
    assert torch.allclose(here.cpu(), there, rtol=0.02, atol=0.02)


@pytest.mark.parametrize("algorithm", ["rainbow", "drq-sac"])
def test_a_victim_learns(algorithm, tmp_path):
    make_env = partial(Hinted, algorithm == "rainbow")
    settings = {"envs": 2, "round_steps": 50, "random_steps": 100, "batch_size": 32}
    settings |= {"env_steps": 1000, "discount": 0.1, "learning_rate": 1e-3, "updates_per_step": 0.7}
    settings |= {"shift": 1} if algorithm == "drq-sac" else {}
    train_victim(algorithm, make_env, settings, tmp_path, RunOptions(), device=GPU)
    assert ag.evaluate(make_env, ag.load_victim(tmp_path)).mean > 6  # a random policy: 2.5


def test_a_classifier_on_the_gpu_is_searched(tmp_path):
    classifier = torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(16 * 16 * 3, 2)).to(GPU)
    with torch.no_grad():  # class 1 if the first pixel is dark, as a stamp makes it
        classifier[1].weight.zero_()[0, 0] = 1
        classifier[1].bias.copy_(torch.tensor([0, 50]))
    photos = ag.ImageClassificationEnv(write_photos(tmp_path, "0/a.png"), size=16)
    pair = (classifier, lambda image: torch.tensor(np.array(image)).float())
    back_ends = {"editor": stamp, "proposer": fog_for_all, "verifier": accept}
    assert ag.SemanticEditWrapper(photos, pair, device=GPU, **back_ends).reset()[1]["success"]
