"""The student's play on the engine, as steps that the agent has labelled."""

import copy
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.hardening.learner import Sequences
from adversarial_gym.hardening.sampling import STEPS_TO_AN_EPISODE
from adversarial_gym.learning.replay import Batch, stack_rows
from adversarial_gym.playing.conditions import CLEAN, Condition
from adversarial_gym.playing.engine import Engine, Request, Row
from adversarial_gym.playing.rollout import finite_reward
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import MASKS
from adversarial_gym.spaces.batches import take, to_tensors
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.chunks import Cadence

_REPLAYED = ("answer", "scores", "action", "reward")
_NOT_REPEATABLE = (
    "A change to the scene needs an env that repeats itself from a seed, and this one does not. "
    "Name other factors with factors=."
)


@dataclass
class _Lesson:
    """One episode. The agent follows its clean frames, and the student those that are shown."""

    agent: History
    env: int
    """The place of the env that plays it."""
    student: History = field(default_factory=History)
    labels: Batch = field(default_factory=dict)
    latest: Batch = field(default_factory=dict)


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
        read: Callable[[Any], Batch],
        choose: Callable[[Sequences], Tensor],
    ) -> None:
        """`read` gives what is stored of a batch, and `choose` the encoded actions for a look."""
        agent = copy.copy(engine.testbed.victim)
        self._cadence, self._remembers = agent.cadence, agent.recurrent
        agent.cadence = Cadence(1, agent.cadence.frames)  # a chunk is a label at any step
        self._policy, self._conditions = engine.playing(agent).policy(), conditions
        self._read, self._choose = read, choose
        access = agent.access(self._policy.action_space)
        self._scored = self._policy.codec.discrete and Access.SCORES in access
        self._repeatable = engine.starts.paired
        self.ended = 0
        """The episodes that have been played to their ends."""
        self._live: dict[int, _Lesson] = {}
        self._records: dict[int, list[Batch]] = {}
        """By a row's number, its steps so far, unless it is a replay."""
        self._ended = deque[tuple[int, list[Batch]]](maxlen=engine.envs.limit)
        """The seeds and steps of the latest episodes that have not been replayed."""
        self._scripts: dict[int, list[Batch]] = {}
        """By a row's number, the steps that it has still to replay, with the next one last."""
        ticks = engine.steps(self._requests(first_seed), self._decide)
        self._steps = chain.from_iterable(map(self._store, ticks))

    def collect(self, steps: int) -> Batch:
        """One episode's steps after another's. Each piece ends as terminated or truncated."""
        rows = stack_rows(sorted(islice(self._steps, steps), key=lambda step: step["place"]))
        rows["truncated"] |= torch.from_numpy(np.diff(rows["place"].numpy(), append=-1) != 1)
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
        for row in rows:
            if row.number not in self._live:
                self._live[row.number] = _Lesson(History(state=row.history.state), row.place)
            lesson = self._live[row.number]
            lesson.agent.step = lesson.student.step = row.history.step
        lessons, stored = [self._live[row.number] for row in rows], self._read(seen)
        looking = [n for n, row in enumerate(rows) if self._cadence.looks(row.history.step)]
        self._label(lessons, clean, looking if self._remembers else list(range(len(rows))))
        self._plan(lessons, stored, seen, looking)
        for index, (row, lesson) in enumerate(zip(rows, lessons, strict=True)):
            action = lesson.student.plan[row.history.step % self._cadence.steps]
            lesson.latest = take(stored, index) | lesson.labels | {"action": action}
            if script := self._scripts.get(row.number):
                lesson.latest |= {name: script[-1][name] for name in (*lesson.labels, "action")}
        return [self._policy.codec.single.decode(each.latest["action"]) for each in lessons]

    def _label(self, lessons: Sequence[_Lesson], clean: Any, asked: list[int]) -> None:
        policy = self._policy
        policy.victim.cadence.note(clean, [each.agent for each in lessons])
        if not asked:
            return
        batch, rows = take(clean, asked), [lessons[n].agent for n in asked]
        labels = {"scores": policy.scores(batch, rows).cpu()} if self._scored else {}
        labels["answer"] = policy.codec.encode_clipped(policy.decide(batch, rows))
        for place, n in enumerate(asked):
            lessons[n].labels = take(labels, place)

    def _plan(self, lessons: Sequence[_Lesson], stored: Batch, seen: Any, due: list[int]) -> None:
        reading = Cadence(1, self._cadence.frames or 1)
        reading.note(stored, [each.student for each in lessons])
        if not due:
            return
        rows = [lessons[n].student for n in due]
        look = reading.windows(take(stored, due), rows)
        look["label"] = torch.stack([lessons[n].labels["answer"] for n in due])
        look["counts"] = torch.ones(len(due), dtype=torch.bool)
        look = {key: each[:, None] for key, each in look.items()}
        look["env"] = torch.tensor([lessons[n].env for n in due])
        if self._remembers:
            look["history"] = np.array(rows)
        if isinstance(seen, dict) and MASKS in seen:
            look[MASKS] = to_tensors(seen[MASKS]).cpu()[due].reshape(len(due), -1)
        for row, plan in zip(rows, self._choose(look), strict=True):
            row.plan = plan.view(self._cadence.steps, -1)

    def _store(self, tick: Sequence[tuple[Row, Any]]) -> list[dict[str, Any]]:
        steps = []
        for row, transition in tick:
            lesson = self._live.pop(row.number) if row.done else self._live[row.number]
            step: Any = lesson.latest | {"reward": finite_reward(transition.reward)}
            step |= {"terminated": transition.terminated, "truncated": transition.truncated}
            steps.append(step | {"place": row.number * STEPS_TO_AN_EPISODE + lesson.student.step})
            self.ended += row.done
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
