"""What an attack is: a proposal of images. The budget is enforced elsewhere."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from torch import Tensor

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.linf import DEFAULT_EPSILON
from adversarial_gym.victims.access import Access


def _undeclared(*arguments: Any) -> Tensor:
    raise UsageError("The attack used access to the victim that its `needs` does not declare.")


@dataclass(frozen=True)
class AttackContext:
    """All that an attack may use. Images are float32 `(B, C, H, W)` in [0, 1].

    The victim's *outputs* are `(B, A)`: a score for each discrete action, and a continuous action
    scaled to [-1, 1]. Row `i` of a batch belongs to image `i`.
    """

    epsilon: float
    rng: torch.Generator
    """On the CPU, and reseeded with the env. Draw from nothing else."""
    project: Callable[[Tensor], Tensor]
    """A proposal to the images that would be delivered for it."""
    discrete: bool = False
    query: Callable[..., Tensor] = _undeclared
    """Outputs for a proposal as delivered. Unless `scored`, discrete outputs are one-hot.

    With `row=i`, the images are any number of proposals for image `i`. With `within_budget=False`,
    they are shown as they are.
    """
    network: Callable[[Tensor], Tensor] = _undeclared
    """Differentiable outputs. Needs `GRADIENTS`."""
    critic: Callable[[Tensor], Tensor] = _undeclared
    """The `(B,)` value, in the clean state, of actions, one-hot if discrete. Needs `CRITIC`."""
    action_space: Any = None
    """The env's own."""
    actions: Any = None
    """Its `ActionCodec`, whose `parts` say which outputs belong together."""
    scored: bool = False
    """Whether `query` gives scores."""
    memory: Sequence[dict[str, Any]] = ()
    """For each image, a dict that lasts its episode."""

    def uniform(self, like: Tensor) -> Tensor:
        """Noise in [-1, 1] with the shape and device of `like`."""
        return torch.rand(like.shape, generator=self.rng).to(like.device).mul_(2).sub_(1)

    def signs(self, like: Tensor) -> Tensor:
        """Random ±1 with the shape and device of `like`."""
        # Drawing is the slow part, so each draw gives eight signs.
        words = torch.randint(-(2**63), 2**63 - 1, (like.numel() // 8 + 1,), generator=self.rng)
        signs = words.view(torch.int8)[: like.numel()] >> 7 | 1
        return signs.view(like.shape).to(like.device, torch.float32)


class Attack(ABC):
    """Subclass it and write `propose`. One attack may serve many envs, so state goes in
    `context.memory`.
    """

    needs: ClassVar[Access] = Access.NONE
    uses: ClassVar[Access] = Access.NONE
    """More access, which it is handed where the victim has it."""
    epsilon: float = DEFAULT_EPSILON
    """Used when the wrapper is given none."""

    @abstractmethod
    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        """Return attacked images. They are projected into the budget and rounded afterwards."""

    def check(self, image_shape: tuple[int, int, int]) -> None:  # noqa: B027
        """Raise `UsageError` if `(C, H, W)` images cannot be attacked."""

    def __deepcopy__(self, memo: dict[int, Any]) -> "Attack":
        # Gymnasium copies and compares specs, and a stateless attack need not be copied.
        return self
