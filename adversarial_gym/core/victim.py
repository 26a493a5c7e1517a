"""The agent under attack, and how much of it an attacker may see."""

import enum
from collections.abc import Callable
from typing import Any

from adversarial_gym.core.batches import stack
from adversarial_gym.runtime.errors import UsageError


class Access(enum.Flag):
    NONE = 0
    ACTIONS = enum.auto()
    SCORES = enum.auto()
    GRADIENTS = enum.auto()
    CRITIC = enum.auto()


class Victim:
    """An agent: call it on one observation to get one action.

    Args:
        policy: One observation to one action, both as the env has them.
        scores: One observation to a logit, Q-value or probability for each discrete action.
        batched: `True` if `policy` and `scores` take a leading batch axis instead, or a second
            callable that is the batched form of `policy`. Training is much faster with it.
        network: A differentiable function from a batch of observations, as float tensors in the
            env's own layout and range, to scores (discrete) or actions (continuous).
        critic: A function from such a batch and a batch of actions to values, differentiable in
            the actions. For discrete actions it takes the observations alone and gives Q-values.
        reset: Clears a recurrent policy's state. It is called when an episode starts.
        get_state: Returns a recurrent policy's state, which is restored after every probe.
        set_state: Puts such a state back.

    >>> Victim(lambda batch: [len(row) for row in batch], batched=True)([7, 7, 7])
    3
    """

    def __init__(
        self,
        policy: Callable[[Any], Any],
        *,
        scores: Callable[[Any], Any] | None = None,
        batched: bool | Callable[[Any], Any] = False,
        network: Callable[[Any], Any] | None = None,
        critic: Callable[..., Any] | None = None,
        reset: Callable[[], Any] | None = None,
        get_state: Callable[[], Any] | None = None,
        set_state: Callable[[Any], Any] | None = None,
        name: str | None = None,
    ) -> None:
        if not callable(policy):
            raise UsageError(
                f"The policy must be a callable from an observation to an action, not {policy!r}."
            )
        if (get_state is None) != (set_state is None):
            raise UsageError("Pass get_state= and set_state= together.")
        self.name: str = name or getattr(policy, "__qualname__", type(policy).__name__)
        self.policy = _unbatched(policy) if batched is True else policy
        self.batched_policy = policy if batched is True else batched or None
        self.scores = _unbatched(scores) if scores and batched is True else scores
        self.batched_scores = scores if batched is True else None
        self.network, self.critic = network, critic
        self.get_state, self.set_state = get_state, set_state
        self._reset = reset

    def __call__(self, observation: Any) -> Any:
        return self.policy(observation)

    def reset(self) -> None:
        """Clear a recurrent policy's state."""
        if self._reset is not None:
            self._reset()

    @property
    def recurrent(self) -> bool:
        """Whether it was given `reset` or `get_state`."""
        return self._reset is not None or self.get_state is not None

    def access(self, discrete: bool) -> Access:
        """What an attacker may see of it, in an env whose actions are discrete or not."""
        if self.recurrent and self.get_state is None:
            return Access.NONE  # a probe would advance its state, with no way to put it back
        access = Access.ACTIONS
        if self.scores is not None or not discrete:  # a continuous action is its own score
            access |= Access.SCORES
        if self.network is not None:
            access |= Access.GRADIENTS
        if self.critic is not None:
            access |= Access.CRITIC
        return access

    def __deepcopy__(self, memo: dict[int, Any]) -> "Victim":
        # Gymnasium copies and compares specs. A copy would be unequal, and another agent.
        return self

    def __repr__(self) -> str:
        return f"Victim({self.name})"


def _unbatched(function: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda observation: function(stack([observation]))[0]
