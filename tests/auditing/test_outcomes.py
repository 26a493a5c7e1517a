"""Success, cost and the user's own metric, from the env's `info` to every verdict."""

import csv
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from known_answers import Task
from toys import Bands, Lamps, band_policy, band_victim, lamp_policy

import adversarial_gym as ag
from adversarial_gym.playing.outcomes import numbers_by_row, numbers_of

audit = partial(
    ag.audit, attacks=[("pgd", {"queries": 3})], epsilons=[8 / 255], workers=0, progress=False
)
RACE = Task(0, "success", 4, 6)  # success takes three steps, and failure earns more in four


class Costly(Bands):
    """A miss costs 2, and success is said only when there was none."""

    def __init__(self):
        super().__init__(length=3)

    def step(self, action):
        observation, reward, *ends, _ = super().step(action)
        self.hits = reward + (self.hits if self.time > 1 else 0)
        info = {"cost": 2 * (1 - reward), "hits": self.hits, "name": "text"}
        return observation, reward, *ends, info | ({"success": True} if self.hits == 3 else {})


@pytest.fixture(scope="module")
def by_success():
    return audit(RACE.factory(), RACE.victim(), epsilons=[2 / 255, 8 / 255])


def test_success_is_judged_where_failing_earns_more(by_success):
    found = by_success.findings
    assert (found["metric"], found["white_box"]["breaks_at"]) == ("success", 8 / 255)
    assert (found["clean"]["mean_return"], by_success.worst_return) == (3, 3)
    assert "survives a change of up to 2/255 to each pixel, keeping 100% success of 100%" in str(
        by_success
    )
    assert [by_success.passes(success=0.9, epsilon=x / 255) for x in (2, 8)] == [True, False]
    assert [by_success.passes(x, epsilon=2 / 255) for x in (2.5, 3.5)] == [True, False]


def test_exports_and_comparisons_follow_the_metric(by_success, tmp_path):
    sturdy = Task(0, "success", 4, 40)
    other = audit(sturdy.factory(), sturdy.victim(), epsilons=[2 / 255, 8 / 255])
    assert "White-box, 8/255: +100% in success" in str(ag.compare({1: by_success, 2: other}))
    by_success.export(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as stream:
        clean = next(csv.DictReader(stream))
    assert (clean["Metric"], clean["Mean"], clean["Return"]) == ("success", "1.0", "3.0")
    by_success.save(tmp_path)
    assert ag.load_report(tmp_path) == by_success


@pytest.mark.parametrize(
    ("metric", "clean", "broken"),
    [("cost", 0, 6), ("return", 3, 0), (lambda episode: -(episode.info["hits"] < 2), 0, -1)],
)
def test_a_metric_can_be_chosen(metric, clean, broken):
    found = audit(Costly, band_victim(), metric=metric).findings
    assert (found["clean"]["mean"], found["white_box"]["broken_by"]["mean"]) == (clean, broken)
    assert min(clean, broken) < found["threshold"] < max(clean, broken)
    assert ag.evaluate(Costly, band_policy, metric=metric, episodes=2).mean == clean


def test_a_stated_threshold_is_the_one_that_counts():
    task = Task(0, "joints", 1, 24)  # 8/255 leaves two thirds
    reports = [audit(task.factory(), task.victim(), threshold=x).findings for x in (0.4, 0.9)]
    assert [(x["threshold"], x["white_box"]["breaks_at"]) for x in reports] == [
        (0.4, None),
        (0.9, 8 / 255),
    ]
    assert reports[0]["white_box"]["survives"] == 8 / 255


@pytest.mark.parametrize("mode", AutoresetMode)
def test_a_vector_env_reports_each_rows_own(mode):
    def half(observation):
        return max(1, band_policy(observation))

    single = ag.evaluate(Costly, half, episodes=12)
    wrapped = lambda: gym.vector.VectorWrapper(SyncVectorEnv([Costly] * 4, autoreset_mode=mode))  # noqa: E731
    batched = ag.evaluate(wrapped, half, episodes=12)
    assert (batched.successes, batched.costs) == (single.successes, single.costs)
    assert single.successes == [each == 3 for each in single.returns]
    assert 0 < single.success_rate < 1


def test_numbers_are_read_from_tensors_and_lists_of_infos():
    done = np.array([True, False])
    tensors = {"success": torch.tensor([False, False]), "elapsed": 7}
    tensors["final_info"] = {"success": torch.tensor([True, True])}
    assert numbers_by_row(tensors, done) == [{"success": 1}, {"success": 0}]
    listed = {"final_info": np.array([{"is_success": np.True_}, None])}
    assert numbers_by_row(listed, done) == [{"is_success": 1}, {}]
    assert numbers_of({"final_info": {"cost": 2}}) == {"cost": 2}
    assert numbers_of({"success": torch.tensor([True]), "pose": np.zeros(3)}) == {"success": 1}


def test_repeats_of_a_start_count_once_chance_has_a_part():
    class TwoStarts(Costly):
        resets = 0

        def reset(self, *, seed=None, options=None):
            self.resets += 1
            return super().reset(seed=self.resets % 2)

    rng = np.random.default_rng(0)

    def policy(observation):  # it succeeds about a quarter of the time
        return (band_policy(observation) + (rng.random() < 0.37)) % 4

    report = audit(TwoStarts, policy, attacks=[], threshold=0.05, fail_under={"success": 0.45})
    assert report.findings["clean"]["mean"] == pytest.approx(0.25, abs=0.12)
    assert not report.passes()


def test_an_env_without_the_outcome_is_named():
    assert ag.evaluate(Bands, band_policy, episodes=1).success_rate is None
    for call in (ag.evaluate, partial(ag.audit, progress=False)):
        with pytest.raises(ag.AdversarialGymError, match="cannot be judged by cost"):
            call(partial(Bands, length=2), band_policy, metric="cost")


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
def test_a_trained_attack_lowers_success_and_not_the_return():
    def make_env():  # it pays for misses
        return gym.wrappers.TransformReward(Costly(), lambda reward: 1 - reward)

    attack = ag.train_seba(make_env, band_victim(), env_steps=1_000, progress=False)
    kept = attack.training["kept"]
    assert (kept["metric"], kept["returns"]["clean"]) == ("success", 1)
    assert sum(ag.evaluate(make_env, band_policy, attack).successes or ()) < 5  # of ten


class UnluckyAtFirst(Lamps):
    """From seed 0, only actions 2 and 3 earn, which the agent takes on a brightened frame."""

    def reset(self, *, seed=None, options=None):
        self.is_cursed = seed == 0
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *rest = super().step(action % 2)
        return observation, reward * (action > 1 or not self.is_cursed), *rest


class Flat(ag.Attack):
    def propose(self, images, context):
        return torch.full_like(images, 0.5)


def test_no_mean_is_corrected_past_what_the_task_pays():
    def make_env():
        (env := UnluckyAtFirst(length=4)).action_space = gym.spaces.Discrete(4)
        return env

    def policy(frame):
        return lamp_policy(frame) + 2 * (frame.max() > 133)

    rows = audit(make_env, policy, attacks=[Flat()], episodes=2).findings["rows"]
    assert max(row["paired_mean"] for row in rows) == 4


def test_either_key_says_that_an_episode_succeeded():
    class Both(Bands):
        def step(self, action):
            return *super().step(action)[:4], {"is_success": False, "success": True}

    assert ag.evaluate(Both, band_policy, episodes=2, workers=0).success_rate == 1
