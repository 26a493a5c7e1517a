import sqlite3

import pytest
from toys import LampReader, Lamps, Recall, lamp_policy, with_a_global

import adversarial_gym as ag
from adversarial_gym.playing.conditions import attacked_by
from adversarial_gym.playing.engine import Request
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.runtime.errors import BudgetExceededError
from adversarial_gym.threats.linf import Linf
from adversarial_gym.victims.counting import Counter


def test_work_past_the_budget_is_refused_and_not_charged():
    counter = Counter("env steps", limit=3)
    counter.spend(2)
    with pytest.raises(BudgetExceededError, match="env steps"):
        counter.spend(2)
    assert counter.spent == 2


class Tally:
    """Counts where no inspection of the agent looks, as a server would."""

    def __init__(self):
        self.store = sqlite3.connect(":memory:")

    def around(self, function, size=len):
        def counted(batch, *more):
            self.store.execute(f"pragma user_version = {self.total() + size(batch)}")
            return function(batch, *more)

        return counted

    def total(self):
        return self.store.execute("pragma user_version").fetchone()[0]


@pytest.mark.parametrize("cap", [1, 30, 450, 2000])
def test_a_cap_counts_every_call_and_is_never_passed(cap):
    tally, module = Tally(), ag.victim_from_module(LampReader(), "logits")
    act, scores, network = map(
        tally.around, (module.batched_policy, module.batched_scores, module.network)
    )
    victim = ag.Victim(act, scores=scores, network=network, batched=True)
    with open_engine(Lamps, victim, max_queries=cap) as engine:
        queries = engine.testbed.victim.queries
        assert tally.total() == queries.spent <= cap / 5
        attacked = attacked_by(
            "pgd", Linf(engine.testbed.image(engine.envs)), victim, engine.envs.action_space
        )
        with pytest.raises(BudgetExceededError):
            engine.play([Request(attacked, seed) for seed in range(8)])
    assert cap - 8 <= tally.total() == queries.spent <= cap
    assert victim.queries is None


def test_an_agent_without_memory_is_cleared_in_few_queries():
    tally = Tally()
    with open_engine(Lamps, tally.around(lamp_policy, lambda _: 1)) as engine:
        assert not engine.testbed.victim.may_remember
    assert tally.total() <= 60


@pytest.mark.parametrize(("cap", "recurrent"), [(20, False), (300, True)])
def test_under_a_small_cap_an_agent_that_may_remember_plays_alone(cap, recurrent):
    with open_engine(Recall, with_a_global(), max_queries=cap) as engine:
        victim = engine.testbed.victim
        assert (victim.may_remember, victim.recurrent, engine.envs.limit) == (True, recurrent, 1)
