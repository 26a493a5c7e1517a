"""What an attack is: a proposal of images. The budget is enforced elsewhere."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from torch import Tensor

from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.linf import DEFAULT_EPSILON
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.access import Access


class Attack(ABC):
    """Subclass it and write `propose`. One attack may serve many envs, so state goes in
    `context.memory`.
    """

    needs: ClassVar[Access] = Access.NONE
    uses: ClassVar[Access] = Access.NONE
    """More access, which it is handed where the victim has it."""
    mixes_budgets: ClassVar[bool] = False
    """Whether one batch may hold several budgets. It then reads `radius`, and not `epsilon`."""
    epsilon: float = DEFAULT_EPSILON
    """Used when the wrapper is given none."""

    @abstractmethod
    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        """Return attacked images. They are projected into the budget and rounded afterwards."""

    def check(self, image_shape: tuple[int, int, int]) -> None:  # noqa: B027
        """Raise `UsageError` if `(C, H, W)` images cannot be attacked."""

    def confine(self, threat: Threat) -> Threat:
        """The threat that holds it to its budget. A patch has one of its own."""
        if threat.refusal:
            raise UsageError(threat.refusal)
        return threat

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attack":
        # Gymnasium copies and compares specs, and a stateless attack need not be copied.
        return self


class BuiltIn(Attack):
    """This package's attacks, which serve every strength of a threat in one batch."""

    mixes_budgets = True


class PerStep(BuiltIn):
    """A dataclass that searches anew at each step, with `queries` of the victim."""

    queries: int

    def __post_init__(self) -> None:
        require_count(2, queries=self.queries)
