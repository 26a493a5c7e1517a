"""Stored steps as a student learns from them: alone, or in their order if it has memory."""

from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.hardening.learner import Sequences
from adversarial_gym.learning.replay import Replay
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.victim import Victim

SEEN = ("image", "extras")
STEPS_TO_AN_EPISODE = 2**20  # a step's `place` is its episode's number times this, plus its own
_FEWEST_ROWS = 4
_SPANS = (16, 32, 64, 128)  # of a gradient through time. Long ones reach far, short ones are many


class _Episodes(NamedTuple):
    order: Tensor
    """The buffer's positions, one episode after another."""
    starts: Tensor
    """Where each episode starts in that order."""
    lengths: Tensor


class Sampler:
    def __init__(self, replay: Replay, agent: Victim, size: int) -> None:
        """`size` is the looks in a batch, unless episodes are too long for that."""
        self._replay, self._cadence, self._size = replay, agent.cadence, size
        self.needs_order = agent.recurrent or (agent.cadence.frames or 1) > 1
        self.batches = self._in_order() if agent.recurrent else self._shuffled()

    def refresh(self) -> None:
        """Call it when the buffer has changed."""
        vars(self).pop("_episodes", None)

    @cached_property
    def _episodes(self) -> _Episodes:
        places = self._replay.take(torch.arange(len(self._replay)), "place")["place"]
        places, order = places.sort()
        lengths = (places // STEPS_TO_AN_EPISODE).unique_consecutive(return_counts=True)[1]
        return _Episodes(order, lengths.cumsum(0) - lengths, lengths)

    def _shuffled(self) -> Iterator[Sequences]:
        while True:
            drawn = torch.randint(len(self._replay), (self._size, 1))
            if self.needs_order:
                order, starts, _ = self._episodes
                first = starts[torch.searchsorted(starts, drawn, right=True) - 1]
                yield self._take(order[self._frames(drawn, first)])
            else:
                yield self._take(drawn[..., None])

    def _in_order(self) -> Iterator[Sequences]:
        """A few episodes from their starts, a span of looks at a time. The memory carries over."""
        while True:
            order, starts, lengths = self._episodes
            looks, stride = -(-lengths // self._cadence.steps), self._cadence.steps
            span = _SPANS[int(torch.randint(len(_SPANS), ()))]
            usual = min(span, int(looks.float().mean()))
            chosen = torch.randint(len(starts), (_FEWEST_ROWS * max(1, self._size // usual // 4),))
            first, looks = starts[chosen, None], looks[chosen, None]
            histories = np.array([History() for _ in chosen])
            for times in torch.arange(int(looks.max())).split(span):
                # Rows go in pairs, one to be changed, so an ended one may have to stay.
                going = (looks[:, 0] <= times[0]).int().argsort(stable=True)
                going = going[: 2 * -(-int((looks > times[0]).sum()) // 2)]
                steps = first[going] + stride * times.minimum(looks[going] - 1)
                batch = self._take(order[self._frames(steps, first[going])])
                for history in histories:
                    history.step = stride * int(times[0])
                yield batch | {"counts": times < looks[going], "history": histories[going.numpy()]}

    def _frames(self, steps: Tensor, first: Tensor) -> Tensor:
        """An episode's first frame fills the window until there are enough."""
        ages = torch.arange(self._cadence.frames or 1).flip(0)
        return (steps[..., None] - ages).maximum(first[..., None])

    def _take(self, positions: Tensor) -> Sequences:
        """They are `(B, T, F)`."""
        found = self._replay.take(positions.flatten(), *SEEN, "label")
        batch = {key: each.unflatten(0, positions.shape) for key, each in found.items()}
        counts = torch.ones(positions.shape[:2], dtype=torch.bool)
        return batch | {"label": batch["label"][:, :, -1], "counts": counts}
