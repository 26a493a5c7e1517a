import pytest

from adversarial_gym.runtime.errors import BudgetExceededError
from adversarial_gym.victims.counting import Counter


def test_work_past_the_budget_is_refused_and_not_charged():
    counter = Counter("env steps", limit=3)
    counter.spend(2)
    with pytest.raises(BudgetExceededError, match="env steps"):
        counter.spend(2)
    assert counter.spent == 2
