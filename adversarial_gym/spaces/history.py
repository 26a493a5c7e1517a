"""What lasts an episode. It is data, so that one attack and one agent can serve many episodes."""

import enum
import hashlib
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


class _State(enum.Enum):
    CURRENT = "the agent's own"


CURRENT = _State.CURRENT
"""As a `state`: whatever the agent holds now, as in a user's own loop."""


@dataclass(eq=False)
class History:
    """What one episode has left so far."""

    seed: int | None = None
    """It keys the episode's random draws. Without one, they come from the global generators."""
    step: int = 0
    state: Any = CURRENT
    """A recurrent agent's, before this step's decision."""
    queries: int = 0
    """The probes of the agent that were made for it."""
    memory: dict[str, Any] = field(default_factory=dict)
    """The attack's own."""
    notes: dict[str, Any] = field(default_factory=dict)
    """The threat's own."""
    delivered: Tensor | None = None
    """The planes that the agent saw at the last step."""
    plan: Any = None
    """The chunk of actions that the agent is playing out."""
    frames: dict[int, Any] = field(default_factory=dict)
    """By step, the latest observations as shown, for an agent that reads several."""
    clean: Any = None
    """For such an agent, the observation under attack. It stands in for those still to come."""
    unread: int = 0
    """The steps that an attack let pass, because the agent would never have seen the change."""

    def key(self, purpose: str) -> int:
        """A seed for this step, which does not depend on the other episodes in the batch."""
        digest = hashlib.blake2s(f"{self.seed} {self.step} {purpose}".encode(), digest_size=4)
        return int.from_bytes(digest.digest())
