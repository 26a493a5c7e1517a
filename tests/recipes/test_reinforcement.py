import json
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file
from torchrl.modules import TanhNormal
from toys import Lamps

import adversarial_gym as ag
from adversarial_gym.learning.loop import RunOptions
from adversarial_gym.learning.replay import Replay
from adversarial_gym.recipes.networks import ATOMS, RainbowNetwork, gather_shifted, random_shift
from adversarial_gym.recipes.recipe import read_recipe
from adversarial_gym.recipes.reinforcement.drq_sac import DrQConfig, DrQSAC, squashed_log_prob
from adversarial_gym.recipes.reinforcement.learner import OffPolicyConfig, Transitions
from adversarial_gym.recipes.reinforcement.rainbow import project
from adversarial_gym.recipes.reinforcement.train import train_victim
from adversarial_gym.spaces.descriptions import EnvSpaces

SMALL = {"envs": 2, "round_steps": 50, "random_steps": 100, "batch_size": 16, "evaluations": 3}


class Corridor(gym.Env):
    """A bar moves one cell a step. Only the far end pays, so credit must travel back."""

    def __init__(self, discrete):
        self.discrete = discrete
        self.observation_space = gym.spaces.Dict(
            camera=gym.spaces.Box(-1, 1, (16, 20, 3)), clock=gym.spaces.Discrete(9)
        )
        self.action_space = gym.spaces.Discrete(2, start=4) if discrete else gym.spaces.Box(0, 9)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time, self.way = 2, 0, int(self.np_random.choice([-1, 1]))
        return self._draw(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        self.place += self.way if np.ravel(action)[0] > 4.5 else -self.way
        self.time += 1
        return self._draw(), float(self.place == 4), self.place in (0, 4), self.time == 4, {}

    def _draw(self):
        image = np.full((16, 20, 3), -0.5, np.float32)
        image[:, 4 * self.place : 4 * self.place + 4, 1 + self.way] = 1
        return {"camera": image, "clock": self.time}


@pytest.mark.parametrize(
    ("algorithm", "settings"),
    [
        ("rainbow", {"updates_per_step": 0.5, "return_steps": 2, "learning_rate": 1e-3}),
        ("drq-sac", {"updates_per_step": 0.7, "shift": 1, "learning_rate": 1e-3}),
    ],
)
def test_it_learns_from_pixels_and_can_be_attacked(tmp_path, algorithm, settings):
    def make_env():
        return Corridor(discrete=algorithm == "rainbow")

    settings = {**SMALL, **settings, "env_steps": 900, "discount": 0.7, "target_rate": 0.05}
    train_victim(
        algorithm, make_env, {**settings, "evaluation_episodes": 8}, tmp_path, RunOptions()
    )
    victim = ag.load_victim(tmp_path)
    assert ag.evaluate(make_env, victim, episodes=20).mean == 1  # a random policy: 0.375
    assert ag.evaluate(make_env, victim, "critic", epsilon=0.9, episodes=5).mean < 1


@pytest.mark.parametrize("algorithm", ["rainbow", "drq-sac"])
def test_an_interrupted_run_resumes(tmp_path, algorithm):
    envs = []

    class Interrupted(Lamps):
        def step(self, action):
            if sum(env.steps_taken for env in envs) == 290:
                self.steps_taken += 1
                raise KeyboardInterrupt
            return super().step(action)

    def make_env():
        envs.append(Interrupted(discrete=algorithm == "rainbow", length=10))
        return envs[-1]

    def train(**changes):
        settings = {**SMALL, "env_steps": 300, "updates_per_step": 0.05, **changes}
        return train_victim(
            algorithm, make_env, settings, tmp_path / "out", RunOptions(run_dir=tmp_path / "run")
        )

    with pytest.raises(KeyboardInterrupt):
        train()
    assert [point["env_steps"] for point in train()["curve"]] == [100, 200, 300]
    lines = (tmp_path / "run/metrics.jsonl").read_text().splitlines()
    assert [json.loads(line)["env_steps"] for line in lines] == [100, 200, 300]
    with pytest.raises(ag.AdversarialGymError, match="batch_size was 16"):
        train(batch_size=8)


@pytest.mark.parametrize(
    ("algorithm", "settings", "message"),
    [
        ("drq-sac", {}, "Use rainbow"),
        ("rainbow", {"batchsize": 3}, "no setting 'batchsize'"),
        ("rainbow", {"env_steps": 10}, "at least 3000"),
        ("ppo", {}, "must be one of"),
    ],
)
def test_a_mistake_is_named(tmp_path, algorithm, settings, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        train_victim(algorithm, Lamps, settings, tmp_path, RunOptions())


def save_teacher(file, actions=2):
    """For 36-pixel `Lamps`: it prefers the brighter side, going by one row of patches."""
    first, second = torch.full((1, 1, 8, 8), 1 / 64), torch.zeros(1, 1, 4, 4)
    second[..., 0, 0] = 1
    third = torch.zeros(2, 1, 3, 3)
    third[0, 0, 0, 0] = third[1, 0, 0, 2] = 1
    layers = {
        **{f"cnn_layer.conv{n}": each for n, each in enumerate((first, second, third), 1)},
        **{"action_fc": torch.eye(2), "action_value": 10 * torch.eye(actions, 2)},
        **{"state_value_fc": torch.eye(2), "state_value": torch.zeros(1, 2)},
    }
    weights = {f"{name}.weight": each for name, each in layers.items()}
    save_file(weights | {f"{name}.bias": torch.zeros(len(w)) for name, w in layers.items()}, file)
    return file


def test_rainbow_learns_from_a_teacher_where_no_reward_tells_it_anything(tmp_path):
    def make_env():
        return Lamps(shape=(1, 36, 36))

    def unpaid():
        return gym.wrappers.TransformReward(make_env(), lambda reward: 0.0)

    settings = {**SMALL, "env_steps": 400, "updates_per_step": 0.4, "learning_rate": 1e-3}
    train_victim(
        "rainbow",
        unpaid,
        settings,
        tmp_path / "out",
        RunOptions(),
        teacher=save_teacher(tmp_path / "t"),
    )
    assert ag.evaluate(make_env, ag.load_victim(tmp_path / "out"), episodes=3).mean == 20
    with pytest.raises(ag.AdversarialGymError, match="another number of actions"):
        train_victim(
            "rainbow",
            unpaid,
            settings,
            tmp_path,
            RunOptions(),
            teacher=save_teacher(tmp_path / "t", 3),
        )


class Countdown(Lamps):
    """Step n pays n. A life is lost at step 2, and the episode is cut off at step 5."""

    def reset(self, **arguments):
        return super().reset(**arguments)[0], {"lives": 2}

    def step(self, action):
        image, _, _, truncated, _ = super().step(action)
        return image, self.time, False, truncated, {"lives": 2 - (self.time >= 2)}


def test_returns_stop_at_a_lost_life_and_bootstrap_at_a_time_limit():
    env = Countdown(length=5)
    transitions = Transitions(
        [env], [0], EnvSpaces.of(env), OffPolicyConfig(return_steps=2, discount=0.5)
    )
    rows = transitions.play(lambda planes: torch.ones(1, 2), 5)
    assert rows["reward"].tolist() == [2, 2, 5, 6.5, 5]
    assert rows["discount"].tolist() == [0, 0, 0.25, 0.25, 0.5]
    assert torch.equal(rows["next"][2], rows["image"][4])
    assert transitions.returns == {0: 15}


@given(st.floats(-15, 15), st.floats(0, 1))
def test_projection_keeps_the_probability_and_the_clipped_mean(reward, discount):
    support = torch.linspace(-10, 10, ATOMS)
    probabilities, returns = support.cos().softmax(0)[None], reward + discount * support[None]
    projected = project(probabilities, returns)
    assert projected.min() >= 0
    assert projected.sum().item() == pytest.approx(1, abs=1e-5)
    mean = (probabilities * returns.clamp(-10, 10)).sum()
    assert (projected * support).sum().item() == pytest.approx(mean.item(), abs=1e-4)


@pytest.mark.parametrize("size", [(84, 84), (9, 31)])
def test_rainbow_sees_every_pixel(size):
    torch.manual_seed(0)
    images = torch.rand(1, 2, *size, requires_grad=True)
    RainbowNetwork((2, *size), 3)(images)[0, 0].backward()
    assert images.grad.all()


def test_an_update_of_drq_never_reads_its_device():
    """The meta device holds no values, so any read of it raises."""
    env, config, replay = Lamps(discrete=False), DrQConfig(batch_size=4), Replay(100)
    spaces = EnvSpaces.of(env)
    replay.extend(Transitions([env], [0], spaces, config).play(lambda _: torch.ones(1, 1), 9))
    metrics = DrQSAC(spaces, config, torch.device("meta")).update(replay, 0.0)
    assert {name: x.is_meta for name, x in metrics.items()} == {
        "critic_loss": True,
        "entropy": True,
    }


def test_a_gpu_shifts_as_a_cpu_does():
    images = torch.arange(6 * 2 * 5 * 7).view(6, 2, 5, 7).byte()
    torch.manual_seed(0)
    moves = torch.randint(5, (6, 2)) - 2
    torch.manual_seed(0)
    assert torch.equal(gather_shifted(images, moves), random_shift(images, 2))


def test_the_squashed_gaussian_is_torchrls():
    mean, noise, log_std = torch.randn(3, 8, 2, generator=torch.Generator().manual_seed(0)) / 2
    raw = mean + noise * log_std.exp()
    expected = TanhNormal(mean, log_std.exp()).log_prob(raw.tanh())
    torch.testing.assert_close(squashed_log_prob(raw, noise, log_std), expected, atol=1e-3, rtol=0)


def test_each_of_the_papers_tasks_has_a_recipe_for_drq_sac():
    files = Path(__file__).parents[2].glob("agents/*-drq/victim.toml")
    recipes = {file.parent.name: read_recipe(file) for file in files}
    assert len(recipes) == 5
    for name, recipe in recipes.items():
        assert name == "{domain}-{task}-drq".format(**recipe.env)
        assert DrQConfig(**recipe.settings).batch_size == 256
