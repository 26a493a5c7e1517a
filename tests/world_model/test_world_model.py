import json
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import FrameStackObservation
from hypothesis import given
from hypothesis import strategies as st
from torchrl.collectors import Collector
from torchrl.envs import GymWrapper
from toys import Samples, Slider, largest_change, play

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.world_model.dynamics import Dynamics
from adversarial_gym.world_model.experience import Experience, frame_channels
from adversarial_gym.world_model.learner import WorldModelLearner
from adversarial_gym.world_model.transformer import Transformer

SMALL = ag.WorldModelConfig(
    tokens=2, channels=8, layers=1, width=32, context=2, tokenizer_updates=2, transformer_updates=2
)


def train(make_env, policy=None, env_steps=100, run_dir=None, **settings):
    config = replace(SMALL, **settings)
    return ag.train_world_model(
        make_env, policy, env_steps=env_steps, config=config, run_dir=run_dir, progress=False
    )


def stacked_slider(discrete=True):
    return FrameStackObservation(Slider(discrete), 2)


def place(observation):
    return int(np.convolve(observation[-1].mean(0), np.ones(3), "valid").argmax())


@pytest.fixture(scope="module")
def model():
    return train(stacked_slider, env_steps=1500, tokenizer_updates=250, transformer_updates=400)


def check_foresight(model, moves):
    env, errors = ag.WorldModelEnv(model), []
    for seed in range(12):
        expected = place(env.reset(seed=seed)[0])
        for action, move in moves:
            expected = min(expected + move, 13)
            observation, reward, terminated, _, _ = env.step(action)
            errors.append((abs(place(observation) - expected), abs(reward - expected / 13)))
            assert not terminated
    assert (np.mean(errors, 0) < (0.3, 0.06)).all()


def test_it_learns_where_actions_lead_and_what_they_pay(model):
    check_foresight(model, [(2, 1), (2, 1), (1, 0), (0, -1), (2, 1)])


def test_it_learns_continuous_actions_with_keypoints_and_a_token_at_a_time():
    sizes = {"width": 64, "batch_size": 64, "tokenizer_updates": 300, "transformer_updates": 600}
    model = train(lambda: stacked_slider(False), None, 3000, keypoints=2, parallel=False, **sizes)
    check_foresight(model, [([1.8], 1), ([1.8], 1), ([0.0], 0), ([-1.8], -1)])


def test_it_learns_where_episodes_end():
    # Random play would reach the left edge only a handful of times.
    model = train(stacked_slider, lambda _: 0, 1500, tokenizer_updates=300, transformer_updates=500)
    for seed in range(6):
        observations, _, _ = play(ag.WorldModelEnv(model), lambda _: 0, seed)
        assert abs(len(observations) - 1 - place(observations[0])) <= 1


@pytest.mark.parametrize("stochastic", [False, True])
def test_the_env_passes_gymnasiums_checks(model, stochastic):
    env = ag.WorldModelEnv(model, stochastic=stochastic, render_mode="rgb_array")
    assert env.observation_space == stacked_slider().observation_space
    assert env.action_space == stacked_slider().action_space
    check_env(env, skip_render_check=True)
    assert env.render().shape == (16, 16, 3)


@pytest.mark.parametrize(("options", "steps"), [({}, 50), ({"horizon": 7}, 7)])
def test_it_starts_from_a_real_frame_and_truncates_at_the_horizon(model, options, steps):
    observations, rewards, _ = play(ag.WorldModelEnv(model, **options), lambda _: 2)
    assert set(np.unique(observations[0])) == {40, 220}
    assert len(rewards) == steps


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_the_batch_is_gymnasiums_vector_of_single_envs(model, mode):
    native = ag.WorldModelVectorEnv(model, 3, horizon=4, autoreset_mode=mode)
    singles = gym.vector.SyncVectorEnv(
        3 * [lambda: ag.WorldModelEnv(model, horizon=4)], autoreset_mode=mode
    )
    np.testing.assert_array_equal(native.reset(seed=5)[0], singles.reset(seed=5)[0])
    for _ in range(12):
        ours, theirs = (env.step(np.array([0, 1, 2])) for env in (native, singles))
        assert largest_change(ours[0], theirs[0]) <= 8  # a digit may round the other way
        np.testing.assert_allclose(ours[1:4], theirs[1:4], atol=0.02)
        assert ours[4].keys() == theirs[4].keys()


def test_it_runs_attacked_in_a_torchrl_collector(model):
    env = ag.AdversarialObservationWrapper(ag.WorldModelEnv(model), "brightness")
    assert set(np.unique(env.reset(seed=0)[0])) == {48, 228}
    batch = ag.WorldModelVectorEnv(model, 2, horizon=3, autoreset_mode="SameStep")
    for each, shape in ((env, (8,)), (batch, (2, 4))):
        (data,) = Collector(GymWrapper(each), frames_per_batch=8, total_frames=8)
        assert data["next", "observation"].shape == (*shape, 2, 16, 16)


def test_saving_changes_no_pixel(model, tmp_path):
    model.save(tmp_path)
    kept, loaded = (play(ag.WorldModelEnv(each), lambda _: 2) for each in (model, tmp_path))
    np.testing.assert_array_equal(kept[0], loaded[0])
    assert kept[1] == loaded[1]


@pytest.mark.parametrize(
    "space",
    [
        spaces.Box(0, 255, (18, 30, 3), np.uint8),
        spaces.Box(-1, 1, (3, 9, 9), np.float32),
        spaces.Box(0, 255, (2, 100, 12, 3), np.uint8),
        spaces.Dict(pixels=spaces.Box(0, 255, (12, 12), np.uint8)),
    ],
)
def test_any_image_space_comes_back(space):
    observations, _, _ = play(ag.WorldModelEnv(train(lambda: Samples(space), keypoints=1)))
    assert all(each in space for each in observations)


def test_an_interrupted_run_resumes_to_the_same_model(tmp_path, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):  # noqa: PT012
        patch.setattr(WorldModelLearner, "fit_dynamics", interrupt)
        train(Slider, lambda _: 2, run_dir=tmp_path)
    resumed = train(Slider, lambda _: pytest.fail("played again"), run_dir=tmp_path)
    torch.testing.assert_close(resumed.state_dict(), train(Slider, lambda _: 2).state_dict())
    with pytest.raises(ag.AdversarialGymError, match="other settings"):
        train(Slider, lambda _: 2, run_dir=tmp_path, tokens=3)


def test_the_command_trains_iriss_size(tmp_path, capsys):
    small = [
        "tokenizer_updates=1",
        "transformer_updates=1",
        "batch_size=2",
        "context=1",
        "layers=1",
    ]
    command = ["train", "world-model", "toys:Slider", "--preset", "iris", "--env-steps", "100"]
    assert main([*command, *(f"--set={s}" for s in small), f"--out={tmp_path}/m", "--json"]) == 0
    env = ag.WorldModelEnv(json.loads(capsys.readouterr().out)["out"], horizon=1)
    assert play(env)[0][1].shape == (16, 16)


def test_bad_input_is_named(model):
    env = ag.WorldModelEnv(model)
    with pytest.raises(gym.error.ResetNeeded):
        env.step(0)
    env.reset()
    for action in (3, 0.5, [0, 1], "left"):
        with pytest.raises(ag.AdversarialGymError, match="Expected an action"):
            env.step(action)
    extras = spaces.Dict(image=spaces.Box(0, 255, (9, 9), np.uint8), speed=spaces.Box(0, 1, (2,)))
    with pytest.raises(ag.AdversarialGymError, match="FilterObservation"):
        train(lambda: Samples(extras))
    with pytest.raises(ag.AdversarialGymError, match="32 GB"):
        train(Slider, env_steps=10**9)


@given(st.lists(st.integers(1, 4), min_size=1, max_size=4), st.integers(1, 5))
@torch.no_grad()
def test_the_cache_gives_what_the_whole_sequence_does(pieces, window):
    torch.manual_seed(0)
    transformer, inputs = Transformer(2, 2, 8, window), torch.randn(2, sum(pieces), 8)
    cache = transformer.empty_cache(2, inputs.device)
    transformer(torch.randn(2, 3, 8), cache)
    cache.filled[:] = 0
    outputs = torch.cat([transformer(piece, cache) for piece in inputs.split(pieces, 1)], 1)
    torch.testing.assert_close(outputs, transformer(inputs), atol=1e-5, rtol=1e-4)


@torch.no_grad()
def test_a_digits_probabilities_sum_to_one():
    dynamics = Dynamics(1, 1, replace(SMALL, tokens=1, levels=33))
    dynamics.pace.fill_(0.05)
    dynamics.spread.fill_(0.1)
    after, zeros = torch.linspace(-1, 1, 33)[:, None, None].expand(33, 1, 3), torch.zeros(33, 1)
    torch.manual_seed(0)
    loss = dynamics.losses(torch.zeros(33, 1, 1, 3), zeros[..., None], after, zeros, zeros)[
        "tokens"
    ]
    assert (-loss).exp().sum() == pytest.approx(1, abs=0.05)


@given(st.lists(st.integers(2, 5), min_size=1, max_size=4), st.integers(1, 3), st.integers(1, 3))
def test_experience_returns_each_observation_from_frames_stored_once(lengths, depth, colours):
    torch.manual_seed(0)
    episodes = [torch.randint(256, (n + depth - 1, colours, 8, 8)).byte() for n in lengths]
    clean = torch.cat(
        [e.unfold(0, depth, 1).permute(0, 4, 1, 2, 3).flatten(1, 2) for e in episodes]
    )
    done = torch.cat([torch.arange(n) == n - 1 for n in lengths])
    rows = {"clean": clean, "action": done, "reward": done, "terminated": done, "done": done}
    layout = ImageLayout(spaces.Box(0, 255, clean.shape[1:], np.uint8), "CHW")
    twice = Experience.join(2 * [Experience.of(rows, layout, frame_channels(rows))])
    assert len(twice.frames) == 2 * sum(map(len, episodes))
    assert torch.equal(twice.observations(torch.arange(len(twice))), clean.repeat(2, 1, 1, 1))
