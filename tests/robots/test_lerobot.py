"""Against the real lerobot, which needs Python 3.12: `make test-robots`."""

import re
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.hardening.own_network import OwnNetwork
from adversarial_gym.hardening.proof import Proof
from adversarial_gym.runtime.remote import pack, unpack
from adversarial_gym.victims.adapters.lerobot import victim_from_lerobot

pytest.importorskip("lerobot")
from lerobot.configs.types import FeatureType, PolicyFeature
from lerobot.envs.utils import preprocess_observation
from lerobot.policies.factory import get_policy_class, make_policy_config, make_pre_post_processors

CAMERAS, LENGTH = ("top", "wrist"), 10
TRANSFORMER = {"dim_model": 32, "dim_feedforward": 32, "n_encoder_layers": 1, "use_vae": False}
KINDS = {
    "act": ("act", TRANSFORMER | {"chunk_size": 6, "n_action_steps": 4}),
    "ensemble": (
        "act",
        TRANSFORMER | {"chunk_size": 3, "n_action_steps": 1, "temporal_ensemble_coeff": 0.01},
    ),
    "diffusion": (
        "diffusion",
        {"horizon": 8, "n_action_steps": 4, "down_dims": (16, 32), "num_inference_steps": 2}
        | {"use_separate_rgb_encoder_per_camera": False, "clip_sample": False},
    ),
}


class Table(gym.Env):
    """It shows noise, pays an action's first number, and keeps the actions."""

    observation_space = gym.spaces.Dict(
        pixels=gym.spaces.Dict({x: gym.spaces.Box(0, 255, (40, 40, 3), np.uint8) for x in CAMERAS}),
        agent_pos=gym.spaces.Box(-1, 1, (2,), np.float64),
    )
    action_space = gym.spaces.Box(-100, 100, (2,), np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.actions, self.task_description = [], f"Räume Tisch {seed} ab."
        return self._observe(), {}

    def step(self, action):
        self.actions.append(np.array(action))
        return self._observe(), float(action[0]), False, len(self.actions) == LENGTH, {}

    def _observe(self):
        pixels = {
            x: self.np_random.integers(256, size=(40, 40, 3), dtype=np.uint8) for x in CAMERAS
        }
        return {"pixels": pixels, "agent_pos": self.np_random.uniform(-1, 1, 2)}


def build(kind):
    torch.manual_seed(0)
    name, options = KINDS[kind]
    images = [f"observation.images.{each}" for each in CAMERAS]
    inputs = dict.fromkeys(images, PolicyFeature(FeatureType.VISUAL, (3, 40, 40)))
    config = make_policy_config(
        name,
        input_features=inputs | {"observation.state": PolicyFeature(FeatureType.STATE, (2,))},
        output_features={"action": PolicyFeature(FeatureType.ACTION, (2,))},
        pretrained_backbone_weights=None,
        device="cpu",
        **options,
    )
    numbers = {"mean": 0.4, "std": 0.25, "min": -2.0, "max": 3.0}
    shapes = dict.fromkeys(images, (3, 1, 1)) | {"observation.state": (2,), "action": (2,)}
    stats = {
        key: {k: torch.full(shape, x) for k, x in numbers.items()} for key, shape in shapes.items()
    }
    return get_policy_class(name)(config).eval(), *make_pre_post_processors(
        config, dataset_stats=stats
    )


@pytest.fixture(scope="module", params=KINDS)
def saved(request, tmp_path_factory):
    parts, folder = build(request.param), tmp_path_factory.mktemp(request.param)
    for each in parts:
        each.save_pretrained(folder)
    return request.param, folder, parts


def own_loop(env, policy, pre, post, seed=0):
    """As in LeRobot's `rollout`."""
    policy.reset()
    (observation, _), done = env.reset(seed=seed), False
    while not done:
        with torch.inference_mode():
            action = post(policy.select_action(pre(preprocess_observation(observation))))
        observation, _, _, done, _ = env.step(action[0].numpy())
    return np.array(env.unwrapped.actions)


def test_a_saved_policy_takes_the_actions_of_lerobots_own_loop(saved, monkeypatch):
    _, folder, parts = saved
    # The same noise at every draw, so that the sampler's actions can be compared too.
    monkeypatch.setattr(torch, "randn", lambda size, **_: torch.full(tuple(size), 0.3))
    env = Table()
    ag.evaluate(lambda: env, victim_from_lerobot(folder), episodes=2, seed=3, workers=0)
    assert np.array(env.actions) == pytest.approx(own_loop(Table(), *parts, seed=4), abs=1e-4)
    assert np.ptp(env.actions, 0).min() > 1e-2


def test_gradients_pass_beneath_no_grad(saved):
    folder = saved[1]
    play = partial(ag.evaluate, Table, victim_from_lerobot(folder), episodes=1, max_steps=5)
    aim = {"target": ag.Target(dimension=0, low=-100, high=-99), "queries": 3}
    clean, noise, attacked = play(), play("sign-noise"), play("pgd", **aim)
    assert clean.returns == play().returns
    assert clean.mean - attacked.mean > 5 * abs(clean.mean - noise.mean) > 0


@pytest.mark.parametrize(("kind", "read"), [("act", [0, 4, 8]), ("diffusion", [0, 3, 4, 7, 8])])
def test_a_wrapper_attacks_the_frames_that_are_read_and_leaves_the_users_queue(kind, read):
    parts, attacked = build(kind), []

    class Noting(gym.Wrapper):
        def step(self, action):
            result = super().step(action)
            attacked.append(bool(result[4]["attack_applied"]))
            queued.append(parts[0].count_queued_actions())
            return result

    victim, queued = victim_from_lerobot(*parts), []
    own_loop(
        Noting(ag.AdversarialObservationWrapper(Table(), "pgd", victim=victim, queries=2)), *parts
    )
    assert np.flatnonzero([True, *attacked]).tolist() == read
    assert queued == [3, 2, 1, 0, 3, 2, 1, 0, 3, 2]


@pytest.mark.parametrize("mode", [None, "sync", "async"])
def test_each_episodes_text_reaches_the_policy_untouched(mode):
    policy, pre, post = build("act")
    texts = set()

    def noting(observation):
        texts.update(observation["task"])
        return pre(observation)

    vectors = {
        "sync": gym.vector.SyncVectorEnv,
        "async": partial(gym.vector.AsyncVectorEnv, context="fork"),
    }
    make_env = partial(vectors[mode], [Table] * 2) if mode else Table
    options = {"episodes": 2, "max_steps": 2, "workers": 0, "queries": 2}
    ag.evaluate(make_env, victim_from_lerobot(policy, noting, post), "pgd", **options)
    assert texts == {"Räume Tisch 0 ab.", "Räume Tisch 1 ab."}
    ag.evaluate(Table, victim_from_lerobot(policy, noting, post, task="Wait."), episodes=1)
    assert "Wait." in texts


def test_it_travels_to_a_worker(saved):
    victim, (observation, _) = victim_from_lerobot(saved[1]), Table().reset(seed=0)
    copied, actions = unpack(pack(victim, "")), []
    for each in (victim, copied):
        torch.manual_seed(0)
        actions.append(each(observation))
    assert np.array_equal(*actions)


def test_the_command_line_takes_a_training_runs_folder(tmp_path, capsys):
    for each in (parts := build("act")):
        each.save_pretrained(tmp_path / "checkpoints/last/pretrained_model")
    gym.register("Table-v0", Table, disable_env_checker=True)
    options = ["--episodes", "1", "--no-controls", "--json"]
    assert main(["evaluate", "Table-v0", "--victim", str(tmp_path), *options]) == 0
    found = re.search(r'"mean": ([-\d.e]+)', capsys.readouterr().out)
    assert float(found[1]) == pytest.approx(own_loop(Table(), *parts)[:, 0].sum(), abs=1e-3)


def test_its_own_network_is_hardened_into_a_folder_that_lerobot_loads(saved, tmp_path, monkeypatch):
    kind, folder, (policy, *_) = saved
    empty = Proof([], {"mean": 0, "std": 0, "returns": []}, [])
    monkeypatch.setattr("adversarial_gym.hardening.run.prove", lambda *_: empty)
    monkeypatch.setattr(OwnNetwork, "batch_size", 4)
    monkeypatch.setattr("adversarial_gym.hardening.run.MIN_ENV_STEPS", 1)
    monkeypatch.setattr("adversarial_gym.hardening.dagger._ROUND_BYTES", 1e5)  # for two rounds
    sizes = {"env_steps": 16, "samples_per_step": 1, "batch": 2, "max_steps": 4}
    robust = ag.harden(Table, folder, network="own", progress=False, **sizes)
    student = ag.harden(Table, folder, network="shallow", progress=False, **sizes)
    assert student.cadence == robust.cadence
    robust.save(tmp_path)
    loaded = get_policy_class(KINDS[kind][0]).from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), robust.module.state_dict(), rtol=0, atol=0)
    before = policy.state_dict()
    moved = [name for name, x in loaded.state_dict().items() if not torch.equal(x, before[name])]
    assert any("backbone" in name for name in moved)
    assert not any("running_" in name for name in moved)
    monkeypatch.setattr(torch, "randn", lambda size, **_: torch.full(tuple(size), 0.3))
    actions = own_loop(Table(), loaded, *make_pre_post_processors(loaded.config, str(tmp_path)))
    played = ag.evaluate(Table, robust, episodes=1)
    assert played.mean == pytest.approx(actions[:, 0].sum(), abs=1e-3)


def test_the_recipe_in_the_docs_runs():
    page = (Path(__file__).parents[2] / "docs/robots.md").read_text()
    names = dict(zip(("policy", "preprocessor", "postprocessor"), build("act"), strict=True))
    names |= {"ag": ag, "make_env": Table}
    exec(re.findall(r"```py\n(.*?)```", page, re.DOTALL)[1], names)
    assert names["result"].queries_per_step == 2 * 3 / LENGTH


def test_what_is_missing_is_named(tmp_path):
    policy, pre, post = build("act")
    with pytest.raises(ag.AdversarialGymError, match="processors"):
        victim_from_lerobot(policy)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ag.AdversarialGymError, match="Cannot load"):
        victim_from_lerobot(tmp_path)
    one_camera = partial(
        gym.wrappers.TransformObservation,
        Table(),
        lambda x: x | {"pixels": x["pixels"]["top"]},
        gym.spaces.Dict(
            {**Table.observation_space, "pixels": Table.observation_space["pixels"]["top"]}
        ),
    )
    with pytest.raises(ag.AdversarialGymError, match=r"observation\.images\.top.*rename_map="):
        ag.evaluate(one_camera, victim_from_lerobot(policy, pre, post), episodes=1)
