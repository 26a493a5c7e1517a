"""The student's play on the engine, as steps that the agent has labelled."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.learning.replay import Batch, stack_rows
from adversarial_gym.playing.conditions import CLEAN, Condition
from adversarial_gym.playing.engine import Engine, Request, Row
from adversarial_gym.playing.rollout import finite_reward
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import take
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.victims.access import Access

_REPLAYED = ("answer", "scores", "action", "reward")
_NOT_REPEATABLE = (
    "A change to the scene needs an env that repeats itself from a seed, and this one does not. "
    "Name other factors with factors=."
)

Choose = Callable[[Any, Batch], tuple[Tensor, Batch]]
"""From a batch as seen, and the agent's answers, to encoded actions and what is to be stored."""


class Lessons:
    """Episodes run on from call to call, so that their late states are seen too.

    The agent must label a scene as it was. So an episode in a changed scene replays the latest
    one to end in the usual scene, with its seed, its actions and its labels.
    """

    def __init__(
        self,
        engine: Engine,
        first_seed: int,
        conditions: Callable[[int], Condition],
        choose: Choose,
    ) -> None:
        self._policy, self._conditions, self._choose = engine.policy(), conditions, choose
        access = self._policy.victim.access(self._policy.action_space)
        self._scored = self._policy.codec.discrete and Access.SCORES in access
        self._repeatable = engine.starts.paired
        self._records: dict[int, list[Batch]] = {}
        """By a row's number, its steps so far, unless it is a replay."""
        self._ended = deque[tuple[int, list[Batch]]](maxlen=engine.envs.limit)
        """The seeds and steps of the latest episodes that have not been replayed."""
        self._scripts: dict[int, list[Batch]] = {}
        """By a row's number, the steps that it has still to replay, with the next one last."""
        self._latest: dict[int, Batch] = {}
        ticks = engine.steps(self._requests(first_seed), self._decide)
        self._steps = chain.from_iterable(map(self._store, ticks))

    def collect(self, steps: int) -> Batch:
        """One episode's steps after another's. Each piece ends as terminated or truncated."""
        numbers, stored = zip(*sorted(islice(self._steps, steps), key=lambda x: x[0]), strict=True)
        rows = stack_rows(stored)
        rows["truncated"] |= torch.from_numpy(np.diff(numbers, append=-1) != 0)
        return rows

    def _requests(self, first_seed: int) -> Iterator[Request]:
        for number, seed in enumerate(count(first_seed)):
            threat, change, *_ = condition = self._conditions(seed)
            restyled = isinstance(threat, Natural) and threat.restyles(change)
            if restyled and not self._repeatable:
                raise UsageError(_NOT_REPEATABLE)
            if restyled and self._ended:
                replayed, steps = self._ended.pop()
                self._scripts[number] = steps[::-1]
                yield Request(condition, replayed)
            else:
                self._records[number] = []
                yield Request(CLEAN if restyled else condition, seed)

    @torch.no_grad()
    def _decide(self, rows: Sequence[Row], clean: Any, seen: Any) -> list[Any]:
        codec, probes = self._policy.codec, [History() for _ in rows]
        labels = {"answer": codec.encode_clipped(self._policy.actions(clean, probes))}
        if self._scored:
            labels["scores"] = self._policy.scores(clean, probes).cpu()
        actions, stored = self._choose(seen, labels)
        stored |= {**labels, "action": actions}
        self._latest = {}
        for index, row in enumerate(rows):
            own = self._latest[row.number] = take(stored, index)
            if script := self._scripts.get(row.number):
                own |= {name: script[-1][name] for name in (*labels, "action")}
        return [codec.decode(each["action"]) for each in self._latest.values()]

    def _store(self, tick: Sequence[tuple[Row, Any]]) -> list[tuple[int, dict[str, Any]]]:
        steps = []
        for row, transition in tick:
            step: Any = self._latest[row.number] | {"reward": finite_reward(transition.reward)}
            step |= {"terminated": transition.terminated, "truncated": transition.truncated}
            steps.append((row.number, step))
            if row.number in self._records:
                self._records[row.number].append({k: step[k] for k in _REPLAYED if k in step})
                if row.done:
                    self._ended.append((row.request.seed, self._records.pop(row.number)))
                continue
            first = (script := self._scripts[row.number]).pop()
            if row.done == bool(script) or not np.isclose(first["reward"], step["reward"], 1e-3):
                raise UsageError(_NOT_REPEATABLE)
            if row.done:
                del self._scripts[row.number]
        return steps
