"""A victim as a function of a batch and its rows' histories. Each call is counted and checked."""

import copy
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from itertools import groupby
from typing import Any

import torch
from gymnasium import spaces
from torch import Tensor, nn

from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import VictimError
from adversarial_gym.runtime.seeding import global_state, seed_globals, seeded_globals
from adversarial_gym.spaces.actions import ActionCodec, action_codec
from adversarial_gym.spaces.batches import join, stack, take, to_tensors
from adversarial_gym.spaces.history import CURRENT, History
from adversarial_gym.victims import answers
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.gradients import unsaturate
from adversarial_gym.victims.state_copies import copy_state, differentiable_states
from adversarial_gym.victims.states import flat_state, join_states, split_state
from adversarial_gym.victims.victim import Victim

_QUIET_CALLS = 100  # after so many, a new policy no longer checks its first batch row by row

Rows = Sequence[History]
"""For each observation of a batch, the episode that it belongs to. One may come many times."""


class Policy:
    """One query is one observation. Only `act` moves an episode's state on.

    Rows go to the victim together, unless it would then answer otherwise than for each alone.
    With chunks, every answer but `act`'s is the whole chunk that a row's next look would execute.
    """

    def __init__(
        self, victim: Victim, action_space: spaces.Space, counter: Counter | None = None
    ) -> None:
        self.victim, self.action_space = victim, action_space
        self.counter = counter or Counter("victim queries")
        self.quiet_calls: dict[str, int] = {}
        """For each part, its calls that drew no random number. An engine's policies share it."""
        self._draws: dict[str, bool] = {}
        """For each part of the victim that has been called, whether it drew random numbers."""
        self._finite: dict[str, Tensor] = {}
        victim.bind(action_space)

    @cached_property
    def codec(self) -> ActionCodec:
        """Not needed to only play, so any action space can be played."""
        return action_codec(self.action_space, self.victim.chunk)

    def initial_state(self) -> Any:
        """For an episode that starts now. A victim that cannot show its state is only reset."""
        with self._keeping_state():
            self.victim.reset()
            return self._get_state()

    def act(self, batch: Any, rows: Rows) -> Any:
        """This step's actions, as the env takes them. Only the rows that look cost a query."""
        cadence = self.victim.cadence
        cadence.note(batch, rows)
        if self.victim.chunk is None:
            return self.decide(batch, rows)
        if due := [n for n, row in enumerate(rows) if cadence.looks(row.step) or row.plan is None]:
            plans = self.decide(take(batch, due), [rows[n] for n in due])
            for place, n in enumerate(due):
                rows[n].plan = take(plans, place)
        return stack([take(row.plan, row.step % cadence.steps) for row in rows])

    def decide(self, batch: Any, rows: Rows) -> Any:
        """The real decisions of rows that look."""
        self._spend(len(rows))
        return join(self._in_runs("policy", self._actions, batch, rows, advances=True))

    def actions(self, batch: Any, rows: Rows) -> Any:
        """What it would do."""
        self._count(rows)
        return join(self._in_runs("policy", self._actions, batch, rows))

    def scores(self, batch: Any, rows: Rows) -> Tensor:
        """Outputs, `(B, codec.size)`. A network serves where there is no other scorer."""
        if self.victim.scores is None:
            with torch.no_grad():
                outputs = self.network(to_tensors(batch, Tensor.float), rows)
        else:
            self._count(rows)
            raw = join(self._in_runs("scores", self._scores, batch, rows))
            outputs = self._note("scores", self.codec.outputs(raw))
        self.check()
        return outputs

    def network(self, batch: Any, rows: Rows, advances: bool = False) -> Tensor:
        """Differentiable outputs, for a batch of float tensors. It `advances` to learn in time."""
        self._count(rows)
        ask = partial(self._tensor, "network", batch, rows, advances=advances)
        raw = ask() if self.codec.discrete or not torch.is_grad_enabled() else unsaturate(ask)
        return self._note("network", self.codec.outputs(raw))

    def memory(self, batch: Any, rows: Rows) -> Tensor:
        """The `(B, S)` numbers that a recurrent network would remember after this batch."""
        victim: Any = self.victim

        def call(own: Any, size: int) -> Tensor:
            with differentiable_states():
                victim.network(own)
                states = split_state(victim.get_state(), size, victim.state_axis)
            return torch.stack(list(map(flat_state, states)))

        self._count(rows)
        with self._differentiating(victim.network):
            return join(self._in_runs("network", call, batch, rows))

    def critic(self, batch: Any, rows: Rows, *actions: Tensor) -> Tensor:
        """`(B,)` values of actions or, without any, Q-values. It is no query of the policy."""
        self.victim.spend(len(rows))
        values = self._tensor("critic", batch, rows, *actions)
        return self._note("critic", values[:, 0] if actions else self.codec.outputs(values))

    def check(self) -> None:
        """Raise if any outputs since the last check were not finite. It reads the device."""
        flags, self._finite = self._finite, {}
        for part, finite in flags.items():
            if not finite:
                raise self.error(part, "returned NaN or infinity.")

    def error(self, part: str, what: str) -> VictimError:
        """An error that names the victim, and the part of it that is at fault."""
        return VictimError(f"The victim's {part} ({self.victim.name}) {what}")

    def _spend(self, queries: int) -> None:
        self.counter.check(queries)  # so that neither is charged for what the other refuses
        self.victim.spend(queries)
        self.counter.spend(queries)

    def _count(self, rows: Rows) -> None:
        self._spend(len(rows))
        for row in rows:
            row.queries += 1

    def _note(self, part: str, values: Tensor) -> Tensor:
        finite = values.detach().isfinite().all()
        self._finite[part] = finite & self._finite.get(part, finite)
        return values

    def _actions(self, batch: Any, size: int) -> Any:
        found = self._ask(self.victim.policy, self.victim.batched_policy, batch, size)
        return self._checked(partial(answers.as_actions, space=self.action_space), found, size)

    def _scores(self, batch: Any, size: int) -> Tensor:
        found = self._ask(self.victim.scores, self.victim.batched_scores, batch, size)
        scores = self._checked(partial(answers.as_scores, codec=self.codec.single), found, size)
        return scores.flatten(1)

    def _checked(self, check: Callable[[Any, int], Any], found: Any, size: int) -> Any:
        chunk = self.victim.chunk
        return check(found, size) if chunk is None else answers.as_chunks(check, found, size, chunk)

    @torch.no_grad()
    def _ask(self, single: Any, batched: Any, batch: Any, size: int) -> Any:
        if batched is not None and (size > 1 or not self.victim.recurrent):
            return batched(batch)
        # Copies, because some policies write each answer into one buffer.
        return [copy.deepcopy(single(take(batch, row))) for row in range(size)]

    def _tensor(
        self, part: str, batch: Any, rows: Rows, *actions: Tensor, advances: bool = False
    ) -> Tensor:
        function, codec = getattr(self.victim, part), self.codec
        width = 1 if actions else codec.network_size

        def call(own: Any, size: int, *chosen: Tensor) -> Tensor:
            raw = function(own, *chosen)
            has_heads = isinstance(raw, list | tuple | Mapping) and len(codec.parts) > 1
            if has_heads or (self.victim.chunk is not None and not actions):
                raw = codec.flatten(raw)
            return answers.as_tensor(raw, size, width)

        with self._differentiating(function):
            return join(self._in_runs(part, call, batch, rows, *actions, advances=advances))

    @contextmanager
    def _differentiating(self, function: Any) -> Iterator[None]:
        with ExitStack() as held:
            held.enter_context(evaluating(function))
            if self.victim.recurrent:  # cuDNN refuses the backward pass of an RNN in eval mode
                held.enter_context(torch.backends.cudnn.flags(enabled=False))
            yield

    def _in_runs(
        self,
        part: str,
        call: Callable[..., Any],
        batch: Any,
        rows: Rows,
        *more: Tensor,
        advances: bool = False,
    ) -> list[Any]:
        """The answers for each run of rows that may be asked together."""
        may_draw = self.quiet_calls.get(part, 0) < _QUIET_CALLS
        draws = rows[0].seed is not None and self._draws.get(part, may_draw)
        key = partial(self._run_of, rows, draws)
        given = self.victim.cadence.windows(batch, rows), *more
        results, moved, found = [], False, CURRENT
        with ExitStack() as held:
            held.enter_context(self._blaming(part))
            if not (advances and rows[0].state is CURRENT):
                found = held.enter_context(self._keeping_state())
            if draws:
                held.enter_context(seeded_globals(0))
            for _, indices in groupby(range(len(rows)), key):
                first, *others = indices
                run = rows[first : first + 1 + len(others)]
                own, *rest = (
                    given if len(run) == len(rows) else take(given, slice(first, first + len(run)))
                )
                self._set_state(run, found)
                if draws:
                    seed_globals(run[0].key(_purpose(part, run[0], advances)))
                before = global_state() if draws and part not in self._draws else None
                results.append(call(own, len(run), *rest))
                moved |= before is not None and before != global_state()
                if advances:
                    self._store_state(run)
        if draws and part not in self._draws:
            self._draws[part] = moved
            self.quiet_calls[part] = 0 if moved else self.quiet_calls.get(part, 0) + len(results)
        return results

    def _run_of(self, rows: Rows, draws: bool, index: int) -> Any:
        row, victim = rows[index], self.victim
        alone = -1 - index  # a key that no other row has
        if victim.mixes_rows:
            return alone
        if victim.recurrent and (victim.state_axis is None or row.state is CURRENT or not row.step):
            return alone
        return id(row) if draws else 0

    def _get_state(self) -> Any:
        return CURRENT if self.victim.get_state is None else copy_state(self.victim.get_state())

    def _set_state(self, run: Rows, found: Any) -> None:
        if self.victim.set_state is None:
            return
        states = [found if row.state is CURRENT else row.state for row in run]
        if states[0] is not CURRENT:
            self.victim.set_state(join_states(states, self.victim.state_axis))

    def _store_state(self, run: Rows) -> None:
        if run[0].state is not CURRENT:
            states = split_state(self._get_state(), len(run), self.victim.state_axis)
            for row, state in zip(run, states, strict=True):
                row.state = state

    @contextmanager
    def _keeping_state(self) -> Iterator[Any]:
        """Gives the victim's own state, and puts it back afterwards."""
        found = self._get_state()
        try:
            yield found
        finally:
            if self.victim.set_state is not None:
                self.victim.set_state(found)

    @contextmanager
    def _blaming(self, part: str) -> Iterator[None]:
        try:
            yield
        except answers.WrongAnswerError as error:
            raise self.error(part, str(error)) from error
        except Exception as error:
            what = f"raised {type(error).__name__}: {error}"
            if part == "policy" and isinstance(self.victim.policy, nn.Module):
                what += " If it takes batches of tensors, pass victim_from_module(module, ...)."
            raise self.error(part, what) from error


def _purpose(part: str, row: History, advances: bool) -> str:
    """A search gets the same draws at each call of a step, so its answers differ by the images.

    A network gets new ones, for an attack to average over, and so does the real decision.
    """
    return "decision" if advances else f"pass {row.queries}" if part == "network" else "probe"
