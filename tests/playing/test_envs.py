"""Envs as users have them."""

import itertools
from functools import cache, partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from batched_toys import TensorBands, UnevenBands, wrapped_vector
from gymnasium.vector import AutoresetMode
from stable_baselines3.common.atari_wrappers import ClipRewardEnv
from stable_baselines3.common.vec_env import DummyVecEnv
from toys import Bands, band_policy, band_victim

import adversarial_gym as ag
from adversarial_gym.playing.entrance import open_engine

audit = partial(ag.audit, attacks=["pgd"], epsilons=[2 / 255, 4 / 255], workers=0, progress=False)
VECTORS = {
    **{mode.name: partial(wrapped_vector, mode) for mode in AutoresetMode},
    "bare": lambda: gym.vector.SyncVectorEnv([UnevenBands] * 3),
    "async": lambda: gym.vector.AsyncVectorEnv([UnevenBands] * 2),
    "sb3": lambda: DummyVecEnv([UnevenBands] * 3),
}


def bracket(report):
    found = report.findings["white_box"]
    return found["survives"], found["breaks_at"]


@pytest.mark.parametrize("kind", VECTORS)
def test_a_vector_env_gives_the_episodes_of_single_ones(kind):
    victim = ag.victim_from_module(band_victim().module, "logits", sample=True)
    options = {"episodes": 7, "seed": 5, "epsilon": 3 / 255}
    alone = ag.evaluate(UnevenBands, victim, "pgd", batch=1, **options)
    assert ag.evaluate(VECTORS[kind], victim, "pgd", **options) == alone
    assert len(set(alone.lengths)) > 1


def test_a_vector_env_gives_the_findings_of_single_ones():
    vector, single = (
        audit(each, band_victim()).findings for each in (VECTORS["NEXT_STEP"], UnevenBands)
    )
    assert vector == single
    assert vector["paired"]


def test_a_simulator_of_tensors_is_built_once_and_its_agent_gets_tensors():
    built = []

    def policy(frame):
        assert isinstance(frame, torch.Tensor)
        return band_policy(frame.numpy())

    found = ag.evaluate(lambda: built.append(TensorBands()) or built[-1], policy, "darkness")
    assert (found.returns, [each.closed for each in built]) == ([4] * 10, [True])


def test_rows_that_cannot_be_seeded_are_not_paired_and_the_report_says_so():
    report = audit(TensorBands, band_victim())
    assert bracket(report) == (2 / 255, 4 / 255)
    assert not report.findings["paired"]
    assert "is not paired" in str(report)


def test_pong_plays_in_ale_pys_vector_env():
    import ale_py

    def make_envs():
        return ale_py.AtariVectorEnv("pong", 2, num_threads=1)

    options = {"episodes": 3, "max_steps": 150, "epsilon": 8 / 255}
    clean, attacked = (
        ag.evaluate(make_envs, ag.load_victim("pong"), each, **options)
        for each in ("darkness", "pong")
    )
    assert clean.lengths == [150] * 3
    assert attacked.mean < clean.mean


@pytest.mark.parametrize("how", ["closure", "cache", "wrapped anew", "batched"])
def test_the_users_own_env_is_not_closed_and_keeps_its_wrappers(how):
    class Own(Bands):
        closed = False

        def close(self):
            self.closed = True

    base = TensorBands() if how == "batched" else Own()
    env = base if how == "batched" else ClipRewardEnv(base)
    make_env = {"cache": cache(lambda: env), "wrapped anew": lambda: gym.Wrapper(env)}
    make_env = make_env.get(how, lambda: env)
    assert audit(make_env, band_victim(), attacks=[], episodes=2).findings["has_advantage"]
    assert ag.evaluate(make_env, band_victim(), episodes=1).mean == base.length
    assert not base.closed
    assert getattr(env, "env", base) is base


def test_an_audit_builds_each_env_once_and_closes_it_at_the_end():
    events = []

    class Logged(Bands):
        def __init__(self):
            super().__init__()
            events.append("build")

        def close(self):
            events.append("close")

    audit(Logged, band_victim(), batch=5)
    assert events == ["build"] * 5 + ["close"] * 5


def test_a_simulator_that_allows_only_one_plays_alone():
    count = itertools.count()

    def make_env():
        if next(count):
            raise RuntimeError("a simulator is running")
        return Bands()

    assert ag.evaluate(make_env, band_policy, "darkness").returns == [10] * 10


def test_envs_that_share_a_simulator_do_not_play_side_by_side():
    world = Bands()

    class Window(gym.Env):
        observation_space, action_space = world.observation_space, world.action_space
        reset, step = world.reset, world.step

    assert ag.evaluate(Window, band_policy).returns == [10] * 10


def test_an_env_that_draws_from_the_global_generator_repeats_in_any_batch():
    class Global(Bands):
        def pay(self, action):
            return np.random.random()

    state = np.random.get_state()[1].copy()
    few, many = (ag.evaluate(Global, band_policy, batch=rows) for rows in (2, 7))
    assert few == many
    assert len(set(few.returns)) == 10
    assert np.array_equal(state, np.random.get_state()[1])


class Rooms(Bands):
    """It ignores its seed, and goes through its rooms in turn. Only the first two are well lit."""

    def __init__(self, rooms):
        super().__init__(length=10)
        self.rooms = itertools.cycle(range(rooms))

    def reset(self, *, seed=None, options=None):
        self.room = next(self.rooms)
        self.lead = 40 + self.room if self.room < 2 else 2 + self.room % 2
        return super().reset(seed=self.room)

    def pay(self, action):
        return super().pay(action) + self.room / 1000


def test_an_env_that_walks_a_list_of_starts_goes_through_them_from_the_first():
    returns = ag.evaluate(partial(Rooms, 7), band_policy).returns
    assert returns == pytest.approx([10 + 0.01 * (number % 7) for number in range(10)])


@pytest.mark.parametrize(("rooms", "true"), [(2, (4 / 255, None)), (12, (None, 2 / 255))])
def test_a_start_that_comes_again_is_no_more_evidence(rooms, true):
    report = audit(partial(Rooms, rooms), band_victim(), max_steps=2)
    assert bracket(report) == true
    assert len(report.findings["clean"]["episodes"]) == rooms
    assert report.passes(1.8, epsilon=2 / 255) == (rooms == 2)
    assert f"goes through {rooms} starts" in str(report)


@pytest.mark.parametrize("method", ["reset", "step"])
def test_the_old_gym_api_is_named(method):
    class Old(Bands):
        def reset(self, **options):
            return super().reset(**options)[0] if method == "reset" else super().reset(**options)

        def step(self, action):
            return super().step(action)[:4]

    with pytest.raises(ag.AdversarialGymError, match=f"{method} must return"):
        ag.evaluate(Old, band_policy)


def test_each_of_gymnasiums_mujoco_envs_draws_its_own_scene_and_gets_it_back():
    def make_env():
        env = gym.make("InvertedPendulum-v5", render_mode="rgb_array", width=24, height=24)
        env.unwrapped.model.vis.quality.shadowsize = 0
        env.unwrapped.mujoco_renderer.default_cam_config = {"lookat": np.zeros(3), "distance": 2}
        return gym.wrappers.AddRenderObservation(gym.wrappers.TimeLimit(env, 2))

    def frames(batch):
        seen = []
        options = {
            "episodes": 3,
            "batch": batch,
            "watch": lambda _, frame: seen.append(frame.sum()),
        }
        ag.evaluate(make_env, lambda _: np.zeros(1), **options)
        return sorted(seen)

    assert min(alone := frames(1)) > 0
    assert frames(3) == alone
    with make_env() as own:
        before, _ = own.reset(seed=0)
        options = {"attacks": None, "epsilons": None, "factors": {"light": 0.2}, "budget": 0.01}
        audit(lambda: own, lambda _: np.zeros(1), threat="natural", **options)
        assert np.array_equal(own.reset(seed=0)[0], before)


@pytest.mark.parametrize("stream", range(8))
def test_an_env_with_few_starts_is_not_called_paired_by_luck(stream):
    class Unseeded(Bands):
        def reset(self, *, seed=None, options=None):
            return super().reset()

        def draw(self):
            self.band = int(self.own.integers(2))
            return np.full(self.observation_space.shape, 100 + self.band, np.uint8)

    def make_env():
        (env := Unseeded(length=1)).own = np.random.default_rng(stream)
        return env

    with open_engine(make_env, band_policy) as engine:
        assert not engine.starts.paired


class Measured(Bands):
    def step(self, action):
        *outcome, _ = super().step(action)
        return *outcome, {"distance": 1.5, "name": "bands"}


@pytest.mark.parametrize("count", [1, 3])
def test_a_metric_reads_any_number_in_a_vec_envs_info(count):
    def distance(episode):
        return episode.info.get("distance", 0)

    found = ag.evaluate(lambda: DummyVecEnv([Measured] * count), band_policy, metric=distance)
    assert found.mean == 1.5


def test_an_attack_inside_a_vec_env_is_reported():
    def make_env():
        return ag.AdversarialVecEnv(DummyVecEnv([Bands] * 3), "brightness")

    assert ag.evaluate(make_env, band_policy).linf == pytest.approx(8 / 255)
