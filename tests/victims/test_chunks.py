"""Policies that give several actions for each look, or read several frames."""

from collections import deque
from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from toys import LampReader, Lamps, lamp_policy, play

import adversarial_gym as ag
from adversarial_gym.auditing.diagnosis import diagnose
from adversarial_gym.evaluation.evaluate import condition_of
from adversarial_gym.playing.engine import Request
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.spaces.actions import action_codec

CHUNK, PREDICTED, LENGTH = 8, 10, 24


class SlowLamps(Lamps):
    """The side changes only at every eighth step. With `cue`, it is shown one step before that."""

    def __init__(self, discrete=True, length=LENGTH, cue=False):
        super().__init__(discrete, length)
        self.cue = cue

    def _draw(self):
        if self.time == 0 or self.time % CHUNK == (CHUNK - 1 if self.cue else 0):
            self.lit = super()._draw()
        if self.time % CHUNK == 0:
            self.due = self.side
        self.side = self.due
        hidden = self.cue and self.time and self.time % CHUNK == 0
        return np.full_like(self.lit, 122) if hidden else self.lit.copy()

    def step(self, action):
        result = super().step(action)
        if self.cue and self.time % CHUNK == 0:
            self.side = self.due = lamp_policy(self.lit)
        return result


def planner(discrete=True, read=lambda pixels: pixels, **options):
    """Its last two actions, which are never executed, are wrong and far more sensitive."""
    reader = LampReader(discrete)
    weights = torch.tensor([1.0] * CHUNK + [-100] * (PREDICTED - CHUNK))[:, None]

    def network(batch):
        return reader(read(batch))[:, None] * weights

    def act(observation):
        outputs = network(torch.tensor(observation[None]).float())[0].detach().numpy()
        return outputs.argmax(1) if discrete else outputs

    return ag.Victim(act, network=network, chunk=CHUNK, **options)


@pytest.mark.parametrize("discrete", [True, False])
def test_pgd_does_the_same_damage_with_an_eighth_of_the_queries(discrete):
    make_env, outputs = partial(SlowLamps, discrete), "logits" if discrete else "actions"
    results = []
    for victim in (ag.victim_from_module(LampReader(discrete), outputs), planner(discrete)):
        with open_engine(make_env, victim, max_queries=10**6) as engine:
            attack = condition_of(engine, "pgd", "observation", None, {})
            before = engine.testbed.victim.queries.spent
            episodes = engine.play([Request(attack, seed) for seed in range(2)])
            results.append((episodes[0].total, engine.testbed.victim.queries.spent - before))
        assert ag.evaluate(make_env, victim, episodes=2).mean > 23
    (damage, queries), (chunked_damage, chunked_queries) = results
    assert (queries, chunked_queries) == (2 * LENGTH * 21, 2 * LENGTH * 21 // CHUNK)
    assert chunked_damage == pytest.approx(damage, abs=0.5)
    assert damage < 3


def test_the_actions_of_a_chunk_run_in_order_and_an_episode_starts_with_a_look():
    taken = []

    class Logged(Lamps):
        def step(self, action):
            taken.append(round(float(action[0]), 1))
            return super().step(action)

    victim = ag.Victim(lambda _: [[0.1], [0.2], [0.3], [0.9]], chunk=3)
    ag.evaluate(lambda: Logged(False, length=4), victim, episodes=2, batch=1, workers=0)
    assert taken[-8:] == [0.1, 0.2, 0.3, 0.1] * 2


@pytest.mark.parametrize("attack", ["steer", "square", "apgd", "cw", "mad"])
def test_every_kind_of_attack_takes_chunks(attack):
    options = {"queries": 100} if attack in ("steer", "square") else {}
    found = ag.evaluate(SlowLamps, planner(), attack, epsilon=16 / 255, episodes=1, **options)
    assert found.mean <= 8


def test_a_target_is_meant_for_every_action_of_the_chunk():
    target = ag.Target(dimension=0, low=0.2, high=0.4)
    found = ag.evaluate(partial(SlowLamps, False), planner(False), "pgd", target=target, episodes=1)
    assert found.on_target == [1]


def test_a_wrapper_attacks_only_the_frames_that_its_users_loop_reads():
    victim = planner()
    env = ag.AdversarialObservationWrapper(SlowLamps(length=20), "pgd", victim=victim)
    for _ in range(2):  # the second starts with what is left of a chunk
        _, rewards, infos = play(env, victim)
        assert [step for step, x in enumerate(infos) if x["attack_applied"]] == [0, 8, 16]
        assert (sum(rewards), sum(x["attack_queries"] for x in infos)) == (0, 60)


def test_a_policy_that_reads_two_frames_is_attacked_on_both():
    make_env, victim = partial(SlowLamps, cue=True), planner(read=lambda x: x.sum(1), frames=2)
    assert ag.evaluate(make_env, victim, episodes=4).mean == LENGTH
    assert sum(play(make_env(), victim)[1]) == LENGTH
    older = planner(read=lambda x: x[:, 0], frames=2)
    assert ag.evaluate(make_env, older, "pgd", episodes=2).mean == 0
    env = ag.AdversarialObservationWrapper(make_env(), "pgd", victim=older)
    _, rewards, infos = play(env, older)
    attacked = [step for step, x in enumerate(infos) if x["attack_applied"]]
    assert (sum(rewards), attacked) == (0, [0, 7, 8, 15, 16, 23, 24])


def test_at_the_camera_each_frame_of_the_stack_that_is_read_is_attacked():
    class Noisy(SlowLamps):
        def _draw(self):
            return super()._draw() + self.np_random.integers(2, size=self.lit.shape, dtype=np.uint8)

    stacked = gym.wrappers.FrameStackObservation(Noisy(), 3)
    env = ag.AdversarialObservationWrapper(stacked, "sign-noise", victim=planner(), threat="camera")
    attacked = [step for step, x in enumerate(play(env)[2]) if x["attack_applied"]]
    assert attacked == [0, 6, 7, 8, 14, 15, 16, 22, 23, 24]


def test_the_diagnosis_asks_only_at_looks():
    with open_engine(SlowLamps, planner(), max_queries=10**6) as engine:
        queries, attack = engine.testbed.victim.queries, ("pgd", "observation", None, {})
        before = queries.spent
        why, _ = diagnose(engine, Request(condition_of(engine, *attack), 0))
    assert (why["diverged"], [each["step"] for each in why["moments"]]) == (1, [0, 8, 16])
    assert sum(each["share"] for each in why["instead"]) == pytest.approx(1)
    assert why["victim_queries"] == queries.spent - before == 3 * (2 + 20 + 2 + 193)


@pytest.mark.parametrize("discrete", [True, False])
def test_an_undeclared_queue_is_named(discrete):
    function, queue = planner(discrete).policy, deque()

    def policy(observation):
        if not queue:
            queue.extend(function(observation)[:CHUNK])
        return queue.popleft()

    with pytest.warns(ag.AttackWarning, match=r"queue.*chunk=8\)"):
        assert ag.evaluate(partial(SlowLamps, discrete, 20), policy, episodes=3).mean > 19


@pytest.mark.parametrize(
    ("victim", "words"),
    [
        (ag.Victim(lambda _: np.zeros((8, 1))), "chunk="),
        (ag.Victim(lambda _: np.zeros((5, 1)), chunk=8), "no chunk of at least 8"),
        (ag.Victim(lambda _: 0.5, chunk=8), "no chunk of at least 8"),
    ],
)
def test_an_answer_that_does_not_fit_the_chunk_is_named(victim, words):
    with pytest.raises(ag.AdversarialGymError, match=words):
        ag.evaluate(partial(SlowLamps, False), victim, episodes=1)


def test_a_chunk_of_mixed_actions_survives_its_codec():
    space = spaces.Dict(
        arm=spaces.Box(0, 4, (2,)), grip=spaces.MultiBinary(2), tool=spaces.Discrete(3)
    )
    chunks = gym.vector.utils.batch_space(gym.vector.utils.batch_space(space, 4), 5).sample()
    codec = action_codec(space, 4)
    vectors = codec.encode(chunks)
    assert torch.equal(
        vectors[:, 9:18], codec.single.encode({k: x[:, 1] for k, x in chunks.items()})
    )
    for key, array in codec.actions(vectors).items():
        assert np.allclose(array, chunks[key], atol=1e-5)


@pytest.mark.filterwarnings("ignore:At its best")
def test_seba_pays_for_looks_and_learns():
    env, victim = SlowLamps(False, length=20), planner(False)
    budgets = {"env_steps": 4000, "victim_queries": 4000}
    seba = ag.train_seba(lambda: env, victim, epsilon=12 / 255, progress=False, **budgets)
    spent = seba.training["spent"]
    assert 3000 < env.steps_taken == spent["env_steps"] <= 4000
    assert 3000 < spent["victim_queries"] <= 4000
    assert ag.evaluate(partial(SlowLamps, False), victim, seba).mean < 16
