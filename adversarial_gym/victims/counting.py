"""Counting what an attacker spends. A call that would pass the limit is refused before it runs."""

from collections.abc import Callable

from adversarial_gym.runtime.errors import BudgetExceededError


class Counter:
    def __init__(self, unit: str, limit: float = float("inf")) -> None:
        self.unit, self.limit, self.spent = unit, limit, 0
        self.record: Callable[[], None] | None = None
        """Called with the new total in place and before the call that it pays for."""

    @property
    def remaining(self) -> float:
        """What may still be spent."""
        return self.limit - self.spent

    def check(self, amount: int) -> None:
        """Raise if this much cannot be paid."""
        if amount > self.remaining:
            raise BudgetExceededError(
                f"{amount} more {self.unit} would exceed the budget of {self.limit:g} "
                f"({self.spent} spent)."
            )

    def spend(self, amount: int) -> None:
        """Call it before the work that it pays for."""
        self.check(amount)
        self.spent += amount
        if self.record is not None:
            self.record()
