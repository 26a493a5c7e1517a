"""Calling a victim: each call is counted first, its answer checked, and a probe undone."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from itertools import repeat
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn

from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import VictimError
from adversarial_gym.spaces.actions import ActionCodec, action_codec
from adversarial_gym.spaces.batches import stack, take, to_numpy, to_tensors
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.inspection.memory import copy_state
from adversarial_gym.victims.victim import Victim


class CountedVictim:
    """Each call to a victim is counted, checked and undone. One query is one observation."""

    def __init__(
        self, victim: Victim, action_space: spaces.Space, counter: Counter | None = None
    ) -> None:
        self.victim, self.action_space = victim, action_space
        self.counter = counter or Counter("victim queries")
        victim.bind(action_space)

    @cached_property
    def codec(self) -> ActionCodec:
        """Not needed to only play, so any action space can be played."""
        return action_codec(self.action_space)

    def act(self, observation: Any) -> Any:
        """A real decision, which advances a recurrent policy."""
        self.counter.spend(1)
        with self.blaming("policy"):
            action = self.victim(observation)
        return take(self._checked_actions([action], 1, self.action_space), 0)

    def act_on_each(self, observations: Sequence[Any]) -> Sequence[Any]:
        """Real decisions of a victim that has no state."""
        actions = self.actions(stack(observations), len(observations))
        return [take(actions, row) for row in range(len(observations))]

    def actions(self, batch: Any, size: int, states: Sequence[Any] | None = None) -> Any:
        """What the victim would do; from `states`, if recurrent, or else from its current one."""
        victim = self.victim
        answers = self._ask("policy", victim.policy, victim.batched_policy, batch, size, states)
        return self._checked_actions(answers, size, self.action_space)

    def scores(self, batch: Any, size: int) -> Tensor:
        """Outputs, `(size, codec.size)`. A network serves where there is no other scorer."""
        victim = self.victim
        if victim.scores is None:
            with torch.no_grad():
                return self.network(to_tensors(batch, Tensor.float), size)
        answers = self._ask("scores", victim.scores, victim.batched_scores, batch, size, None)
        with self.blaming("scores"):
            if isinstance(answers, _Rows) and isinstance(answers[0], Mapping):
                answers = stack(answers)
            if isinstance(answers, Mapping):
                answers = self.codec.flatten(to_tensors(answers, Tensor.float))
        raw = self._as_array("scores", answers, (size, self.codec.network_size))
        return self._outputs("scores", torch.from_numpy(raw).float())

    def network(self, batch: Any, size: int) -> Tensor:
        """Differentiable outputs, for a batch of float tensors."""
        self.counter.spend(size)
        return self._outputs("network", self._call("network", size, self.codec.network_size, batch))

    def critic(self, size: int, batch: Any, *actions: Tensor) -> Tensor:
        """`(size,)` values of actions or, without any, Q-values. It is no query of the policy."""
        values = self._call(
            "critic", size, 1 if actions else self.codec.network_size, batch, *actions
        )
        return self._finite("critic", values[:, 0]) if actions else self._outputs("critic", values)

    def snapshot(self) -> Any:
        """A copy of a recurrent policy's state."""
        get_state = self.victim.get_state
        return None if get_state is None else copy_state(get_state())

    @contextmanager
    def from_state(self, state: Any = None) -> Iterator[None]:
        """Undo whatever the block does to a recurrent policy's state."""
        get_state, set_state = self.victim.get_state, self.victim.set_state
        if get_state is None or set_state is None:
            yield
            return
        before = self.snapshot()
        set_state(copy_state(before if state is None else state))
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
            answers = _Rows()
            for row in range(size):
                with self.from_state(None if states is None else states[row]):
                    # A copy, because some policies write each answer into one buffer.
                    answers.append(copy.deepcopy(single(take(batch, row))))
            return answers

    def _call(self, part: str, size: int, width: int, *arguments: Any) -> Tensor:
        function = getattr(self.victim, part)
        # cuDNN refuses the backward pass of an RNN in eval mode.
        kernels = (
            torch.backends.cudnn.flags(enabled=False) if self.victim.recurrent else nullcontext()
        )
        with self.blaming(part), self.from_state(), evaluating(function), kernels:
            raw = function(*arguments)
            several = isinstance(raw, list | tuple | Mapping) and len(self.codec.parts) > 1
            raw = self.codec.flatten(raw) if several else raw
        if not isinstance(raw, Tensor) or raw.numel() != size * width:
            found = tuple(raw.shape) if isinstance(raw, Tensor) else type(raw).__name__
            raise self.error(part, f"returned {found}, not a tensor of shape {(size, width)}.")
        return raw.reshape(size, width).float()

    def _outputs(self, part: str, raw: Tensor) -> Tensor:
        return self._finite(part, self.codec.outputs(raw))

    def _finite(self, part: str, values: Tensor) -> Tensor:
        if not values.isfinite().all():
            raise self.error(part, "returned NaN or infinity.")
        return values

    def _checked_actions(self, answers: Any, size: int, space: Any) -> Any:
        if isinstance(space, spaces.Dict | spaces.Tuple):
            keys: Any = list(space.keys()) if isinstance(space, spaces.Dict) else range(len(space))
            try:
                by_row = isinstance(answers, list)
                entries = [
                    [each[key] for each in answers] if by_row else answers[key] for key in keys
                ]
            except (LookupError, TypeError) as error:
                raise self.error("policy", f"returned no action of {space}.") from error
            checked = map(self._checked_actions, entries, repeat(size), (space[k] for k in keys))
            return dict(zip(keys, checked, strict=True)) if isinstance(keys, list) else (*checked,)
        if space.shape is None:  # text and the like are the env's to check
            return answers
        actions = self._as_array("policy", answers, (size, *space.shape))
        if not np.isfinite(actions).all():
            raise self.error("policy", "returned NaN or infinity.")
        if isinstance(space, spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
            index = actions - getattr(space, "start", 0)
            counts = getattr(space, "nvec", space.n if isinstance(space, spaces.Discrete) else 2)
            wrong = (index % 1 != 0) | (index < 0) | (index >= counts)
            if wrong.any():
                first = actions[wrong.reshape(size, -1).any(1)][0]
                raise self.error("policy", f"returned {first}, not one of {space}.")
        return actions.astype(space.dtype)

    def _as_array(self, part: str, answers: Any, shape: tuple[int, ...]) -> np.ndarray:
        try:
            array = np.array([to_numpy(answer) for answer in answers], dtype=np.float64)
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
        return array.reshape(shape)


class _Rows(list[Any]):
    """Answers that were asked for one at a time."""


def _squeezed(shape: tuple[int, ...]) -> list[int]:
    return [length for length in shape if length != 1]
