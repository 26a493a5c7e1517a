"""Counting what an attacker spends. A call that would pass the limit is refused before it runs."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from adversarial_gym.core.batches import stack, take
from adversarial_gym.core.victim import Victim
from adversarial_gym.runtime.errors import BudgetExceededError, VictimError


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


class CountedEnv(gym.Wrapper):
    """One env step per agent decision, whatever action repeat lies beneath."""

    def __init__(self, env: gym.Env, counter: Counter) -> None:
        super().__init__(env)
        self._counter = counter

    def step(self, action: Any) -> tuple[Any, Any, bool, bool, dict[str, Any]]:
        self._counter.spend(1)
        return self.env.step(action)


class CountedVictim:
    """Each call to a victim is counted, checked and undone. One query is one observation."""

    def __init__(
        self, victim: Victim, action_space: spaces.Space, counter: Counter | None = None
    ) -> None:
        self.victim, self.action_space = victim, action_space
        self.counter = counter or Counter("victim queries")

    def act(self, observation: Any) -> Any:
        """A real decision, which advances a recurrent policy."""
        self.counter.spend(1)
        with self.blaming("policy"):
            action = self.victim(observation)
        if self.action_space.shape is None:  # a Dict or Tuple of actions is the env's to check
            return action
        return self._checked_actions([action], 1)[0]

    def act_on_each(self, observations: Sequence[Any]) -> Sequence[Any]:
        """Real decisions of a victim that has no state."""
        if self.action_space.shape is None:
            return [self.act(each) for each in observations]
        return list(self.actions(stack(observations), len(observations)).numpy())

    def actions(self, batch: Any, size: int, states: Sequence[Any] | None = None) -> Tensor:
        """What the victim would do; from `states`, if recurrent, or else from its current one."""
        victim = self.victim
        answers = self._ask("policy", victim.policy, victim.batched_policy, batch, size, states)
        return torch.from_numpy(self._checked_actions(answers, size))

    def scores(self, batch: Any, size: int) -> Tensor:
        """`(size, actions)`, for discrete actions."""
        victim = self.victim
        assert victim.scores is not None
        assert isinstance(self.action_space, spaces.Discrete)
        answers = self._ask("scores", victim.scores, victim.batched_scores, batch, size, None)
        shape = (size, int(self.action_space.n))
        return torch.from_numpy(self._checked_array("scores", answers, shape)).float()

    def snapshot(self) -> Any:
        """A copy of a recurrent policy's state."""
        get_state = self.victim.get_state
        return None if get_state is None else copy.deepcopy(get_state())

    @contextmanager
    def from_state(self, state: Any = None) -> Iterator[None]:
        """Undo whatever the block does to a recurrent policy's state."""
        get_state, set_state = self.victim.get_state, self.victim.set_state
        if get_state is None or set_state is None:
            yield
            return
        before = self.snapshot()
        set_state(copy.deepcopy(before if state is None else state))
        try:
            yield
        finally:
            set_state(before)

    @contextmanager
    def blaming(self, part: str) -> Iterator[None]:
        """Name the victim in any error from the block."""
        try:
            yield
        except Exception as error:
            what = f"raised {type(error).__name__}: {error}"
            if part == "policy" and isinstance(self.victim.policy, nn.Module):
                what += " If it takes batches of tensors, pass victim_from_module(module, ...)."
            raise self.error(part, what) from error

    def error(self, part: str, what: str) -> VictimError:
        """An error that names the victim, and the part of it that is at fault."""
        return VictimError(f"The victim's {part} ({self.victim.name}) {what}")

    def _ask(
        self,
        part: str,
        single: Callable[[Any], Any],
        batched: Callable[[Any], Any] | None,
        batch: Any,
        size: int,
        states: Sequence[Any] | None,
    ) -> Any:
        self.counter.spend(size)
        with self.blaming(part), torch.no_grad():
            if batched is not None and not self.victim.recurrent:
                return batched(batch)
            answers = []
            for row in range(size):
                with self.from_state(None if states is None else states[row]):
                    # A copy, because some policies write each answer into one buffer.
                    answers.append(copy.deepcopy(single(take(batch, row))))
            return answers

    def _checked_actions(self, answers: Any, size: int) -> np.ndarray:
        space = self.action_space
        actions = self._checked_array("policy", answers, (size, *(space.shape or ())))
        if isinstance(space, spaces.Discrete):
            valid = np.isin(actions, np.arange(space.start, space.start + space.n))
            if not valid.all():
                raise self.error("policy", f"returned {actions[~valid][0]}, not one of {space}.")
        return actions.astype(space.dtype)

    def _checked_array(self, part: str, answers: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.array([_to_numpy(answer) for answer in answers], dtype=np.float64)
        except (TypeError, ValueError) as error:
            raise self.error(
                part,
                "returned something other than numbers. If it returns a pair such as "
                "(action, state), pass a callable that returns only the action.",
            ) from error
        if _squeezed(array.shape) != _squeezed(shape):
            raise self.error(
                part,
                f"returned {len(array)} of shape {array.shape[1:]} where the action space "
                f"{self.action_space} needs {shape[0]} of shape {shape[1:]}.",
            )
        if not np.isfinite(array).all():
            raise self.error(part, "returned NaN or infinity.")
        return array.reshape(shape)


def _to_numpy(answer: Any) -> Any:
    return answer.detach().cpu().numpy() if isinstance(answer, Tensor) else answer


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
