"""The state that an adapter keeps for a recurrent network."""

from typing import Any

from adversarial_gym.victims.state_copies import copy_state
from adversarial_gym.victims.victim import Victim


class HoldsState:
    """An adapter writes the network's next state to `state` after each call."""

    initial: Any = None
    state: Any = None

    def share_state(self, victim: Victim) -> None:
        """Make the victim a recurrent one, whose state this is."""
        victim.on_reset, victim.get_state, victim.set_state = self.reset, self.get, self.set

    def reset(self) -> None:
        self.state = copy_state(self.initial)

    def get(self) -> Any:
        return self.state

    def set(self, state: Any) -> None:
        self.state = state
