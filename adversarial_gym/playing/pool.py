"""Sharing jobs out between copies of the engine: in this process, in others, or on Ray.

A job's result does not depend on where it runs, so processes are started only once the work has
proved long, and this one plays meanwhile.
"""

import time
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self, TypeVar

import loky
import torch

from adversarial_gym.playing.batched import BatchedEnvs
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.hosting import ProcessEnvs, UntrueCopyError, host_engine, on_hosted
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.deadline import check_deadline, seconds_left
from adversarial_gym.runtime.errors import AdversarialGymError, UsageError, WorkerDiedError
from adversarial_gym.runtime.remote import ray_connection
from adversarial_gym.runtime.workers import Process, RayActor, Worker, outcome

T = TypeVar("T")

_MOST_ENGINES = 8  # by default: each holds torch and a copy of the agent
_MOST_ENV_PROCESSES = 16  # by default
_PATIENCE = 1.0  # seconds of work, after which more processes are worth their start
_FEWEST_IN_A_JOB = 16  # episodes, if there are enough: with fewer rows, a job refills them


@dataclass(eq=False)
class _Task:
    job: Callable[[Engine], Any]
    future: Future[Any] = field(default_factory=Future)
    retried: bool = False


class Pool:
    """Use it as a context manager. `workers=None` leaves the choice to it, and 0 means none."""

    def __init__(self, engine: Engine, workers: int | None = None, ray: bool = False) -> None:
        require_count(0, workers=workers or 0)
        if ray and workers == 0:
            raise UsageError("Ray needs at least one worker.")
        self.engine, self._ray, cores = engine, ray, loky.cpu_count()
        wanted = workers if _can_be_copied(engine, ray) else 0
        on_gpu = engine.testbed.device != "cpu" and not ray
        env_processes = min(cores - 1, _MOST_ENV_PROCESSES) if wanted is None else wanted
        self._env_processes = env_processes if on_gpu else 0
        self._plays_here = on_gpu or wanted == 0 or (wanted is None and not ray)
        self.size = 1 if on_gpu or wanted == 0 else wanted or min(cores, _MOST_ENGINES)
        """The jobs that can run at once."""
        self._unstarted, self._restarts = self.size - self._plays_here, self.size
        self._queue: list[_Task] = []
        self._idle: list[Worker] = []
        self._running: dict[Future[bytes], tuple[Worker, _Task | None]] = {}
        self._host: Callable[[], None] | None = None
        self._opened, self._began = ExitStack(), time.perf_counter()

    def __enter__(self) -> Self:
        self._threads = torch.get_num_threads()
        self._opened.callback(torch.set_num_threads, self._threads)
        self.engine.on_tick = self._dispatch
        if self.size > 1:
            torch.set_num_threads(1)
        if self._ray and not self._plays_here:
            self._opened.enter_context(ray_connection(self.size))
        if self._env_processes and self.engine.starts.slow:
            with suppress(AdversarialGymError):  # envs that cannot be copied stay here
                envs = ProcessEnvs(self.engine, self._env_processes)
                self._opened.callback(envs.close)
                self._opened.callback(setattr, self.engine, "envs", self.engine.envs)
                self.engine.envs = envs
        return self

    def __exit__(self, *exception: object) -> None:
        self.engine.on_tick = lambda: None
        for worker in (*self._idle, *(worker for worker, _ in self._running.values())):
            worker.close()
        self._opened.close()

    def share_out(self, episodes: Sequence[T]) -> list[list[T]]:
        """Split a wave into jobs, each with the same mix of cheap and dear episodes."""
        most = self.size * max(self.engine.envs.limit, _FEWEST_IN_A_JOB)
        blocks = (list(episodes[start : start + most]) for start in range(0, len(episodes), most))
        return [x[first :: self.size] for x in blocks for first in range(min(self.size, len(x)))]

    def submit(self, job: Callable[[Engine], T]) -> Future[T]:
        """It runs when a worker is free, or here once it is waited for."""
        self._queue.append(task := _Task(job))
        return task.future

    def as_completed(self, futures: Collection[Future[T]]) -> Iterator[Future[T]]:
        """Work until each one is done. A job whose worker dies is tried once more."""
        waiting = list(futures)
        while waiting:
            self._dispatch()
            if done := [future for future in waiting if future.done()]:
                waiting = [future for future in waiting if future not in done]
                yield from done
            elif self._plays_here and (due := [x for x in self._queue if x.future in waiting]):
                self._queue.remove(due[0])
                self._settle(due[0], partial(due[0].job, self.engine))
            else:
                wait(self._running, seconds_left(), FIRST_COMPLETED)
                check_deadline()

    def _dispatch(self) -> None:
        for future in [future for future in self._running if future.done()]:
            if future in self._running:  # unless the last one's failure has stopped it
                self._collect(future, *self._running.pop(future))
        needed = not self._plays_here or time.perf_counter() - self._began > _PATIENCE
        while needed and self._queue and self._unstarted:
            self._start_worker()
        while self._queue and self._idle:
            worker, task = self._idle.pop(), self._queue.pop(0)
            try:
                self._running[worker.submit(partial(on_hosted, task.job))] = worker, task
            except UsageError as error:  # the job holds something that cannot be pickled
                self._idle.append(worker)
                self._queue.insert(0, task)
                self._do_without_workers(error)

    def _start_worker(self) -> None:
        self._unstarted -= 1
        try:
            self._host = self._host or host_engine(self.engine, self._ray)
            needs_gpu = self.engine.testbed.device.startswith("cuda")
            worker = RayActor(needs_gpu) if self._ray else Process()
            self._running[worker.submit(self._host)] = worker, None
        except Exception as error:
            self._do_without_workers(error)

    def _collect(self, future: Future[bytes], worker: Worker, task: _Task | None) -> None:
        if died := future.exception() is not None:
            worker.close()
            self._unstarted += 1
        else:
            self._idle.append(worker)
        if task is not None:
            self._settle(task, partial(outcome, future))
            return
        try:
            outcome(future)
        except Exception as error:  # it could not build its engine
            self._restarts -= 1
            if not died or self._restarts < 0:
                self._do_without_workers(error)

    def _settle(self, task: _Task, result: Callable[[], Any]) -> None:
        try:
            value = result()
        except Exception as error:
            if isinstance(error, WorkerDiedError) and not task.retried:
                task.retried = True
                self._queue.insert(0, task)
            else:
                task.future.set_exception(error)
        else:
            task.future.set_result(value)

    def _do_without_workers(self, error: Exception) -> None:
        """Unless the user asked for them, and they cannot even start."""
        if isinstance(error, UntrueCopyError) and not self._ray:
            warnings.warn(f"{error} All is played in this one.", RuntimeWarning, stacklevel=2)
            self._plays_here = True
        if not self._plays_here:
            raise error
        starting = [future for future, (_, task) in self._running.items() if task is None]
        for worker in (*self._idle, *(self._running.pop(future)[0] for future in starting)):
            worker.close()
        self._idle, self._unstarted = [], 0
        torch.set_num_threads(self._threads)


def _can_be_copied(engine: Engine, ray: bool) -> bool:
    """Not an env that is the user's own or ignores its seed, nor an agent that hides its state."""
    testbed, batched = engine.testbed, isinstance(engine.envs, BatchedEnvs)
    if testbed.victim.recurrent and testbed.victim.get_state is None:
        return False
    if testbed.victim.queries is not None:  # one count must see every call
        return False
    return engine.starts.copies and not testbed.factory.handed_over and (ray or not batched)
