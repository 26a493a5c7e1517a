"""Stable-Baselines3's agents as its docs have people train and save them."""

import base64
import io
import json
import pickle
import sys
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
import yaml
from gymnasium import spaces
from stable_baselines3.common.env_util import make_atari_env, make_vec_env
from stable_baselines3.common.evaluation import evaluate_policy
from stable_baselines3.common.vec_env import (
    DummyVecEnv,
    VecFrameStack,
    VecNormalize,
    VecTransposeImage,
)
from toys import Picture, play

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.cli.names import find_env
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.sb3 import as_in_training
from adversarial_gym.runtime.remote import pack
from adversarial_gym.victims.adapters.sb3.policies import TrainingEnv

gym.register("Picture-v0", Picture)
SMALL = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "seed": 0}
RAW = {"policy_kwargs": {"normalize_images": False}}
STACKS = {
    "stacked": lambda venv: VecFrameStack(venv, 2),
    "normalised": lambda venv: VecNormalize(VecTransposeImage(venv)),
    "stacked and normalised": lambda venv: VecNormalize(VecTransposeImage(VecFrameStack(venv, 2))),
    "normalised and stacked": lambda venv: VecFrameStack(VecNormalize(venv), 2),
}


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def theirs(model, venv, **options):
    venv.seed(0)
    return evaluate_policy(model, venv, 1, **options)[0]


def train(name):
    venv = STACKS[name](make_vec_env("Picture-v0"))
    kind = "MlpPolicy" if name == "normalised and stacked" else "CnnPolicy"
    model = sb3.PPO(kind, venv, **SMALL, **(RAW if "normalised" in name else {})).learn(16)
    if (statistics := model.get_vec_normalize_env()) is not None:
        statistics.training = False
    return model, venv, statistics


@pytest.mark.parametrize("name", STACKS)
def test_one_command_gives_the_return_of_evaluate_policy(name, capsys):
    model, venv, statistics = train(name)
    model.save("agent")
    if statistics is not None:
        statistics.save("vec_normalize.pkl")
    command = (
        "evaluate Picture-v0 --victim agent.zip --attack pgd --no-controls --episodes 1 --json"
    )
    assert main(command.split()) == 0
    clean, attacked = json.loads(capsys.readouterr().out)["results"]
    assert clean["mean"] == pytest.approx(theirs(model, venv), abs=1e-3)
    assert attacked["linf"] == pytest.approx(8 / 255)
    assert attacked["mean"] != clean["mean"]
    assert ag.evaluate(lambda: venv, model, episodes=1).mean == pytest.approx(
        clean["mean"], abs=1e-3
    )


def test_a_model_that_was_trained_on_normalised_input_is_not_fed_raw_pixels():
    train("normalised")[0].save("agent")
    for model in ("agent.zip", sb3.PPO.load("agent")):
        with pytest.raises(ag.AdversarialGymError, match="normalised observations"):
            ag.evaluate(Picture, model)


def test_an_rl_zoo_folder_is_audited_by_its_name_alone():
    model, venv, statistics = train("normalised and stacked")
    (settings := Path("logs/ppo/Picture-v0_1/Picture-v0")).mkdir(parents=True)
    model.save(settings.with_suffix(".zip"))
    statistics.save(settings / "vecnormalize.pkl")
    config = OrderedDict(frame_stack=2, normalize=True, env_wrapper=["gymnasium.Wrapper"])
    (settings / "config.yml").write_text(yaml.dump(config))
    (settings / "args.yml").write_text(yaml.dump(OrderedDict(env="Picture-v0", env_kwargs=None)))
    options = "--attack darkness --epsilon 1/255 --episodes 2 --budget 0.01 --workers 1"
    assert main(["audit", str(settings.parent), *options.split()]) == 0
    first = json.loads(Path("report/report.json").read_text())["clean"]["episodes"][0]
    assert first["return"] == pytest.approx(theirs(model, venv), abs=1e-3)


@pytest.mark.parametrize(
    ("algorithm", "actions", "options"),
    [
        (sb3_contrib.RecurrentPPO, None, {"policy": "CnnLstmPolicy", **SMALL}),
        (sb3_contrib.MaskablePPO, spaces.Discrete(3), SMALL),
        (sb3_contrib.QRDQN, spaces.Discrete(3), {"buffer_size": 10}),
        (sb3.PPO, spaces.MultiDiscrete([2, 3]), SMALL),
        (sb3.PPO, spaces.MultiBinary(3), SMALL),
    ],
)
def test_other_models_act_as_they_do_in_sb3_and_give_gradients(algorithm, actions, options):
    model = algorithm(env=Picture(actions), **{"policy": "CnnPolicy", "seed": 0, **options})
    model.save("agent")
    env, state, total = Picture(actions), None, 0
    observation, _ = env.reset(seed=0)
    for _ in range(5):
        masks = {"action_masks": env.action_masks()} if algorithm is sb3_contrib.MaskablePPO else {}
        action, state = model.predict(observation, state, deterministic=True, **masks)
        observation, reward, *_ = env.step(action)
        total += reward
    clean, attacked = (
        ag.evaluate(lambda: Picture(actions), "agent.zip", attack, episodes=1, **budget).mean
        for attack, budget in ((None, {}), ("pgd", {"epsilon": 64 / 255, "queries": 6}))
    )
    assert clean == pytest.approx(total, abs=1e-3)
    assert attacked != clean


def test_a_replay_buffer_stays_behind():
    model = sb3.DQN("CnnPolicy", Picture(spaces.Discrete(2)), buffer_size=2000)
    weights = sum(each.nbytes for each in model.policy.parameters())
    assert len(pack(ag.victim_from_sb3(model), "")) < weights + 1e6


def test_an_atari_episode_is_a_whole_game_with_its_own_score(capsys):
    pytest.importorskip("ale_py")

    def make_env():
        return VecFrameStack(make_atari_env("AlienNoFrameskip-v4"), 4)

    model = sb3.PPO("CnnPolicy", make_env(), **SMALL)
    model.save("agent")
    score = theirs(model, make_env())
    assert ag.evaluate(make_env, model, episodes=1).mean == score > 50
    command = "evaluate AlienNoFrameskip-v4 --victim agent.zip --no-controls --episodes 1 --json"
    assert main(command.split()) == 0
    assert json.loads(capsys.readouterr().out)["results"][0]["mean"] == score


def test_the_trainings_statistics_beat_a_new_vecnormalize_and_reach_no_other_model():
    model, venv, statistics = train("normalised")
    model.save("agent")

    def make_env():
        return STACKS["normalised"](make_vec_env("Picture-v0"))

    with pytest.raises(ag.AdversarialGymError, match="statistics are unknown"):
        ag.evaluate(make_env, "agent.zip")
    statistics.save("vecnormalize.pkl")
    plain, plain_venv, _ = train("stacked")
    plain.save("plain")
    for factory, agent, score in (
        (make_env, model, theirs(model, venv)),
        (make_env, "agent.zip", theirs(model, venv)),
        (Picture, "plain.zip", theirs(plain, plain_venv)),
    ):
        assert ag.evaluate(factory, agent, episodes=1).mean == pytest.approx(score, abs=1e-3)


def test_normalised_rewards_alone_are_no_reason_to_refuse():
    def make_env():
        space = spaces.Dict(eye=Picture().observation_space, speed=spaces.Box(0, 1, (1,)))
        return gym.wrappers.TransformObservation(
            Picture(), lambda x: {"eye": x, "speed": np.float32(x[0, 0, :1] / 255)}, space
        )

    venv = VecNormalize(make_vec_env(make_env), norm_obs=False)
    model = sb3.PPO("MultiInputPolicy", venv, **SMALL).learn(16)
    model.save("agent")
    for factory, agent in ((make_env, model), (lambda: venv, "agent.zip")):
        assert ag.evaluate(factory, agent, episodes=1).mean == pytest.approx(
            theirs(model, venv), abs=1e-3
        )


def test_in_a_users_own_loop_the_victim_normalises_and_the_attack_goes_beneath():
    model, venv, statistics = train("normalised")
    frame = Picture().reset(seed=0)[0]
    expected = model.predict(statistics.normalize_obs(frame.transpose(2, 0, 1)), deterministic=True)
    assert ag.victim_from_sb3(model)(frame) == pytest.approx(expected[0], abs=1e-6)
    with pytest.raises(ag.AdversarialGymError, match="beneath"):
        ag.AdversarialVecEnv(venv, "darkness")


class Judged(gym.Wrapper):
    """Reports a cost and success at its last step."""

    def __init__(self, cost, length=5):
        super().__init__(gym.wrappers.TimeLimit(Picture(), length))
        self.cost = cost

    def step(self, action):
        *outcome, truncated, _ = super().step(action)
        return *outcome, truncated, {"cost": self.cost, "is_success": True} if truncated else {}


def test_success_and_cost_pass_through_a_vec_env():
    rows = as_in_training(
        DummyVecEnv([partial(Judged, *x) for x in ((0, 1), (9,), (0.5, 1))]), None
    )
    rows.reset(seed=0)
    info = rows.step(np.zeros((3, 1)))[4]
    assert info["cost"].tolist() == [0, 0, 0.5]
    assert info["is_success"].tolist() == info["_is_success"].tolist() == [True, False, True]
    assert "success" not in info

    stacked = TrainingEnv(spaces.Box(0, 255, (6, 36, 36), np.uint8), {}, masked=False)
    for env, training in ((DummyVecEnv([lambda: Judged(2)]), None), (Judged(2), stacked)):
        last = play(as_in_training(env, training), lambda _: np.zeros(1))[2][-1]
        assert (last["cost"], last["is_success"]) == (2, True)


def zoo_run(model, env, config, **arguments):
    (settings := Path("run/settings")).mkdir(parents=True)
    model.save("run/settings.zip")
    (settings / "config.yml").write_text(yaml.dump(OrderedDict(config)))
    (settings / "args.yml").write_text(yaml.dump(OrderedDict(env=env, **arguments)))
    return "run"


@pytest.mark.parametrize("frames", [1, 2])
def test_a_zoo_run_is_scored_beneath_its_wrappers(frames):
    def clipped():
        return gym.wrappers.ClipReward(Picture(), 0, 1e-3)

    venv = make_vec_env(Picture, wrapper_class=lambda env: gym.wrappers.ClipReward(env, 0, 1e-3))
    model = sb3.PPO("MlpPolicy", venv := VecFrameStack(venv, frames), **SMALL)
    wrappers = [{"gymnasium.wrappers.ClipReward": {"min_reward": 0, "max_reward": 1e-3}}]
    run = zoo_run(model, "Picture-v0", {"env_wrapper": wrappers})
    assert abs(score := theirs(model, venv)) > 0.1
    for make_env in (Picture, clipped):
        assert ag.evaluate(make_env, run, episodes=1).mean == pytest.approx(score, abs=1e-3)


def test_a_zoo_runs_packages_register_its_env(capsys, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    Path("own_pictures.py").write_text(
        "import gymnasium\ngymnasium.register('OwnPicture-v0', 'toys:Picture')"
    )
    model = sb3.PPO("MlpPolicy", venv := make_vec_env(Picture), **SMALL)
    run = zoo_run(model, "OwnPicture-v0", {"policy": "MlpPolicy"}, gym_packages=["own_pictures"])
    assert main(["evaluate", run, "--no-controls", "--episodes", "1", "--json"]) == 0
    (clean,) = json.loads(capsys.readouterr().out)["results"]
    assert clean["mean"] == pytest.approx(theirs(model, venv), abs=1e-3)


def test_an_atari_agent_decides_as_often_as_it_did_in_training():
    gym.register_envs(pytest.importorskip("ale_py"))
    tiny = {**SMALL, "policy_kwargs": {"net_arch": []}}
    usual, doubled = (
        sb3.PPO("MlpPolicy", make_atari_env(name), **tiny)
        for name in ("PongNoFrameskip-v4", "ALE/Pong-v5")
    )
    usual.save("agent")
    wrappers = {"env_wrapper": ["stable_baselines3.common.atari_wrappers.AtariWrapper"]}
    env = gym.make("ALE/Pong-v5")

    def frames_for_each_decision(agent):
        with open_engine(lambda: env, agent, examines=False) as engine:
            (played := engine.envs.env).reset(seed=0)
            before = env.unwrapped.ale.getEpisodeFrameNumber()
            played.step(0)
            return env.unwrapped.ale.getEpisodeFrameNumber() - before

    agents = ("agent.zip", doubled, zoo_run(doubled, "ALE/Pong-v5", wrappers), usual)
    assert list(map(frames_for_each_decision, agents)) == [4, 16, 16, 4]
    assert env.unwrapped._frameskip == 4


@pytest.mark.parametrize("frames", [1, 4])
def test_a_trainings_max_steps_counts_the_agents_steps(frames):
    gym.register_envs(pytest.importorskip("ale_py"))
    venv = VecFrameStack(make_atari_env("PongNoFrameskip-v4"), frames)
    model = sb3.PPO("MlpPolicy", venv, policy_kwargs={"net_arch": []}, **SMALL)
    make_env = find_env("ALE/Pong-v5", None).cut_short(20, model)
    assert ag.evaluate(make_env, model, episodes=1, workers=0).lengths == [20]


@pytest.mark.parametrize("shared", [[], [8]])
def test_a_file_of_version_1_acts_as_its_model_did(shared):
    options = {"net_arch": {"pi": [*shared, 6], "vf": [*shared, 4]}}
    model = sb3.PPO("CnnPolicy", Picture(), policy_kwargs=options, **SMALL)
    model.save("new")
    data = json.loads(zipfile.Path("new.zip", "data").read_text())
    data["policy_kwargs"] = {"net_arch": [*shared, {"pi": [6], "vf": [4]}], "sde_net_arch": None}
    for key in ("observation_space", "action_space"):
        of_gym = pickle.dumps(getattr(model, key), 2).replace(b"cgymnasium.", b"cgym.")
        data[key][":serialized:"] = base64.b64encode(of_gym).decode()
    weights = {}
    for key, weight in model.policy.state_dict().items():
        if shared and "value_net.0" not in key:
            key = key.replace("policy_net.0", "shared_net.0").replace("_net.2", "_net.0")
        elif shared:
            continue
        if not key.startswith(("pi_", "vf_")):
            weights[key] = weight
    torch.save(weights, saved := io.BytesIO())
    with zipfile.ZipFile("old.zip", "w") as old:
        old.writestr("data", json.dumps(data))
        old.writestr("policy.pth", saved.getvalue())
    frame = Picture().reset(seed=0)[0]
    assert ag.victim_from_sb3("old.zip")(frame) == model.predict(frame, deterministic=True)[0]
