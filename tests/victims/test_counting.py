import pytest
from toys import Lamps

from adversarial_gym.runtime.errors import BudgetExceededError
from adversarial_gym.victims.counting import CountedEnv, Counter


def test_a_step_past_the_budget_is_refused_before_it_runs():
    env = CountedEnv(Lamps(), Counter("env steps", limit=1))
    env.reset()
    env.step(0)
    with pytest.raises(BudgetExceededError, match="env steps"):
        env.step(0)
    assert env.unwrapped.steps_taken == 1
