"""The engine, or only its envs, in another process, which must show that its copies are true.

A module is imported anew there, so whatever a script changed in it, such as weights, is lost.
"""

from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from torch.utils._pytree import tree_leaves

from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.entrance import open_envs_of
from adversarial_gym.playing.envs import Envs, Transition
from adversarial_gym.playing.starts import Starts, examine
from adversarial_gym.playing.testbed import Testbed
from adversarial_gym.runtime.errors import UsageError, WorkerDiedError
from adversarial_gym.runtime.remote import pack, unpack
from adversarial_gym.runtime.workers import Process, Worker, held_open, hosted, outcome
from adversarial_gym.spaces.batches import stack, take, to_numpy
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.inspection.identity import differences, identify
from adversarial_gym.victims.victim import Victim

_ROUNDING = 1e-3  # between two machines' kernels


class UntrueCopyError(UsageError):
    """Another process would have measured another agent, or another env."""


def host_engine(
    engine: Engine, any_gpu: bool = False, with_agent: bool = True
) -> Callable[[], None]:
    """A function that builds a copy of the engine in the worker that runs it."""
    testbed, spec = engine.testbed, b""
    if any_gpu and testbed.device.startswith("cuda"):  # an actor sees only its own GPU
        testbed = replace(testbed, device="cuda:0")
    with suppress(KeyError, AttributeError, UsageError):  # an id that the user's script registered
        spec = pack(gym.registry[engine.envs.env.spec.id], "")
    if not with_agent:
        testbed = replace(testbed, victim=Victim(tuple))
    payload = pack(testbed, "Use workers=0.", any_gpu)
    frames = engine.starts.opening.observations if engine.starts.opening and with_agent else []
    answers = _answers(engine, frames)
    if not _agree(answers, _answers(engine, frames)):
        frames, answers = [], []  # it draws from a generator of its own
    identities = engine.as_built, identify(testbed.victim, None)
    return partial(_open, payload, spec, engine.starts, identities, frames, answers)


def on_hosted(job: Callable[[Engine], Any]) -> Any:
    """Run a job on the worker's engine."""
    return job(hosted["engine"])


class ProcessEnvs(Envs):
    """Single envs, shared out between processes. It serves an engine whose agent is on a GPU."""

    def __init__(self, engine: Engine, processes: int) -> None:
        super().__init__()
        local = engine.envs
        self.observation_space, self.action_space = local.observation_space, local.action_space
        self.env, self._host = local.env, host_engine(engine, with_agent=False)
        self.limit = (
            local.limit if local.limit > 1 else min(processes, engine.testbed.batch or processes)
        )
        self._workers: list[Worker] = [Process() for _ in range(processes)]
        try:
            for future in [worker.submit(self._host) for worker in self._workers]:
                outcome(future)
        except BaseException:
            self.close()
            raise

    def vacancies(self, busy: Collection[int], wanted: int) -> list[int]:
        count, rows = len(self._workers), range(min(self.limit, len(busy) + wanted))
        built = self._share_out(_build, rows, [row // count + 1 for row in rows])
        self.limit = min([self.limit, *(row for row in rows if not built[row])])
        return [row for row in rows if row < self.limit and row not in busy][:wanted]

    def reset(
        self, rows: Sequence[int], seeds: Sequence[int | None], conditions: Sequence[Condition]
    ) -> list[Any]:
        scenes = [Condition(each.threat, each.strength) for each in conditions]
        return self._share_out(partial(_call, "reset"), rows, seeds, scenes)

    def step(self, rows: Sequence[int], actions: Sequence[Any]) -> list[Transition]:
        return self._share_out(partial(_call, "step"), rows, actions)

    def close(self) -> None:
        """Stop the processes."""
        for worker in self._workers:
            worker.close()

    def _share_out(self, function: Any, rows: Sequence[int], *columns: Sequence[Any]) -> list[Any]:
        count, futures, found, death = len(self._workers), {}, dict[int, Any](), None
        for index, worker in enumerate(self._workers):
            if own := [n for n, row in enumerate(rows) if row % count == index]:
                arguments = [
                    [rows[n] // count for n in own],
                    *([x[n] for n in own] for x in columns),
                ]
                futures[index] = own, worker.submit(partial(function, *arguments))
        for index, (own, future) in futures.items():
            try:
                found |= zip(own, outcome(future), strict=True)
            except WorkerDiedError as error:  # its episodes are lost, and a new one takes its place
                self._workers[index].close()
                self._workers[index], death = Process(), error
                outcome(self._workers[index].submit(self._host))
        if death is not None:
            raise death
        return [found[n] for n in range(len(rows))]


def _build(rows: Sequence[int], counts: Sequence[int]) -> list[bool]:
    return [row in hosted["engine"].envs.vacancies((), max(counts)) for row in rows]


def _call(method: str, *arguments: Any) -> Any:
    return getattr(hosted["engine"].envs, method)(*arguments)


def _open(
    payload: bytes, spec: bytes, original: Starts, identities: Any, frames: list[Any], answers: Any
) -> None:
    testbed: Testbed = unpack(payload)
    if spec:
        gym.registry.setdefault((registered := unpack(spec)).id, registered)
    envs = held_open.enter_context(open_envs_of(testbed))
    own = identify(None, envs.env), identify(testbed.victim, None)
    starts = examine(envs, testbed.factory.make_env)
    engine = hosted["engine"] = Engine(testbed, envs, starts, own[0])
    other_env, other_agent = map(differences, identities, own)
    first, second = original.opening, starts.opening
    same_env = first and second and first.matches(second, original.look_alike) and not other_env
    if other_agent or not (same_env and _agree(answers, _answers(engine, frames))):
        raise UntrueCopyError(
            f"A copy of the {'agent' if same_env else 'env'} in another process behaves "
            "differently. To use more processes, set it up where its module is imported, and not "
            "afterwards."
        )


def _answers(engine: Engine, frames: Sequence[Any]) -> list[np.ndarray]:
    """The agent's actions and scores on each frame."""
    if not frames:
        return []
    policy = engine.policy()
    batch, rows = stack(frames), [History(0, state=policy.initial_state()) for _ in frames]
    found = [policy.actions(batch, rows)]
    if policy.victim.scores:
        found.append(policy.scores(batch, rows))
    leaves = (tree_leaves(take(tuple(found), row)) for row in range(len(frames)))
    return [np.concatenate([np.ravel(to_numpy(x)) for x in each], dtype=float) for each in leaves]


def _agree(first: Any, second: Any) -> bool:
    """On most frames, since rounding may tip a close choice."""
    close = [np.allclose(a, b, _ROUNDING, _ROUNDING) for a, b in zip(first, second, strict=True)]
    return sum(close) >= 0.75 * len(close)
