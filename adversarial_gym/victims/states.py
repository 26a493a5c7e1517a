"""The states of a recurrent victim's episodes as the state of their batch, and back."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_leaves, tree_map

from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.spaces.batches import stack, take, to_numpy
from adversarial_gym.victims.state_copies import copy_state
from adversarial_gym.victims.victim import Victim

_ROW_AXES = (0, 1)  # as in torch's cells, and in its LSTM and GRU
_ROWS = 3
_MOST_FOR_AN_AXIS = 2 * _ROWS * (2 + len(_ROW_AXES))  # queries, of actions and of scores
_MOST_FOR_MIXING = 10 * _ROWS


def join_states(states: Sequence[Any], axis: int | None) -> Any:
    """A new state, which the victim may write into."""
    if len(states) == 1:
        return copy_state(states[0])

    def join(*parts: Any) -> Any:
        concatenate: Any = torch.cat if isinstance(parts[0], torch.Tensor) else np.concatenate
        return concatenate(parts, axis)

    return tree_map(join, *states)


def split_state(state: Any, rows: int, axis: int | None) -> list[Any]:
    """The inverse of `join_states`."""
    if rows == 1:
        return [state]
    before = (slice(None),) * (axis or 0)
    return [tree_map(lambda x, n=row: x[*before, n : n + 1], state) for row in range(rows)]


def holds_floats(part: Any) -> bool:
    """Whether a leaf of a state is one that gradients could reach."""
    if isinstance(part, np.ndarray):
        return part.dtype.kind == "f"
    return isinstance(part, torch.Tensor) and part.is_floating_point()


def flat_state(state: Any) -> torch.Tensor:
    """Those leaves of one episode's state, as a vector."""
    parts = [torch.as_tensor(x).float().flatten() for x in tree_leaves(state) if holds_floats(x)]
    return torch.cat([each.to(parts[0].device) for each in parts]) if parts else torch.zeros(0)


def find_state_axis(victim: Victim, frames: Sequence[Any]) -> int | None:
    """The axis, if any, along which a batch gives the answers and the states of its rows alone.

    It takes `_ROWS` different observations, and leaves the victim as it was found.
    """
    get, put, batched = victim.get_state, victim.set_state, victim.batched_policy
    if get is None or put is None or batched is None or len(frames) < _ROWS:
        return None
    if victim.threads > 1 or victim.spare_queries < _MOST_FOR_AN_AXIS:
        return None

    def step(state: Any, observations: Sequence[Any]) -> tuple[Any, Any]:
        victim.spend(len(observations) * (2 if victim.batched_scores else 1))
        put(copy_state(state))
        with seeded_globals(0), torch.no_grad():
            batch = _as_read(victim, observations)
            scores = victim.batched_scores and victim.batched_scores(batch)
            put(copy_state(state))
            actions = batched(batch)
        return actions if scores is None else scores, copy_state(get())

    found = copy_state(get())
    try:
        victim.reset()
        first, frames = copy_state(get()), frames[:_ROWS]
        states = [step(first, [frame])[1] for frame in frames[::-1]]
        alone = [step(x, [frame]) for x, frame in zip(states, frames, strict=True)]
        for axis in _ROW_AXES:
            with suppress(Exception):  # the wrong axis may break anything
                outputs, state = step(join_states(states, axis), frames)
                expected = np.concatenate([to_numpy(each[0]) for each in alone])
                if _close((outputs, state), (expected, join_states([x[1] for x in alone], axis))):
                    return axis
    except Exception:  # real play names a broken victim's error
        return None
    finally:
        put(found)
    return None


def mixes_rows(victim: Victim, frames: Sequence[Any]) -> bool:
    """Whether the same observations get other answers in other company, as by a batch's mean."""
    batched = victim.batched_scores or victim.batched_policy
    if batched is None or victim.recurrent or victim.threads > 1:
        return False
    if victim.spare_queries < _MOST_FOR_MIXING:
        return True

    def answers(company: Any) -> Any:
        victim.spend(2 * _ROWS)
        with seeded_globals(0), torch.no_grad():
            found = batched(_as_read(victim, [*frames[:_ROWS], *[company] * _ROWS]))
        return [copy_state(take(found, row)) for row in range(_ROWS)]

    with suppress(Exception):  # real play names a broken victim's error
        usual = answers(frames[0])
        repeats = (_close(usual, answers(company)) for company in frames[:4])
        return next(repeats) and not all(repeats)
    return False


def _as_read(victim: Victim, observations: Sequence[Any]) -> Any:
    return stack(list(map(victim.cadence.at_start, observations)))


def _close(first: Any, second: Any) -> bool:
    pairs = zip(*(map(to_numpy, tree_leaves(each)) for each in (first, second)), strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4) for a, b in pairs)
