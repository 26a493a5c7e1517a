"""Where jobs run. A worker takes one at a time, so its death is blamed on the right one."""

import errno
import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace
from typing import Any

import gymnasium as gym
import loky
import psutil
import torch

from adversarial_gym.auditing.jobs import Context, Job, Outcome
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.remote import ONE_THREAD, pack, unpack

_GPU_SHARE = 0.2
# loky takes 300 MB of growth since the first job for a leak, and a batch of envs needs more.
_VARIABLES = {**ONE_THREAD, "LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}


class Worker(ABC):
    @abstractmethod
    def submit(self, job: Job) -> Future[Outcome | str]:
        """Its result is the outcome, or what went wrong. It raises if the worker died."""

    @abstractmethod
    def close(self) -> None: ...


def start_worker(context: Context, inline: bool, on_ray: bool) -> Worker:
    """In this process, in another, or on Ray."""
    if inline:
        return _Inline(context)
    if on_ray and context.testbed.device.startswith("cuda"):  # a task sees only its own GPU
        context = replace(context, testbed=replace(context.testbed, device="cuda:0"))
    spec = b""
    with suppress(KeyError, UsageError):  # an id that the user's script registered
        spec = pack(gym.registry[str(context.env_id)], "")
    payload = pack((context, spec), "Use workers=0.", any_gpu=on_ray)
    return _RayTasks(payload, context.testbed.device) if on_ray else _Process(payload)


def is_full_disk(error: BaseException | None) -> bool:
    """That ends the audit: it is no finding about an attack."""
    if error is None:
        return False
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return full or is_full_disk(error.__cause__)


def _attempt(context: Context, job: Job) -> Outcome | str:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # sums round differently on more, and results must not vary
    try:
        return context.run(job)
    except Exception as error:  # the other jobs go on
        if is_full_disk(error):
            raise
        return f"{type(error).__name__}: {error}"
    finally:
        torch.set_num_threads(threads)


def _attempt_pickled(payload: bytes, job: Job) -> Outcome | str:
    # A fresh copy each time, so that no job sees what an earlier one left in the agent.
    context, spec = unpack(payload)
    if spec and context.env_id not in gym.registry:
        gym.registry[context.env_id] = unpack(spec)
    if not context.folder.is_dir():
        return f"This machine cannot see {context.folder}. Put run_dir where every node can."
    return _attempt(context, job)


class _Inline(Worker):
    def __init__(self, context: Context) -> None:
        self._context = context

    def submit(self, job: Job) -> Future[Outcome | str]:
        future: Future[Outcome | str] = Future()
        future.set_result(_attempt(self._context, job))
        return future

    def close(self) -> None:
        del self._context


class _Process(Worker):
    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._latest: Future[Outcome | str] | None = None
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=_VARIABLES
        )

    def submit(self, job: Job) -> Future[Outcome | str]:
        self._latest = self._executor.submit(_attempt_pickled, self._payload, job)
        return self._latest

    def close(self) -> None:
        # An idle worker is asked to leave: killed, it would leak the semaphores that torchrl made.
        busy = self._latest is not None and not self._latest.done()
        self._executor.shutdown(wait=busy, kill_workers=busy)


class _RayTasks(Worker):
    def __init__(self, payload: bytes, device: str) -> None:
        import ray

        self._ray, self._payload = ray, ray.put(payload)
        # The scheduler retries, as it does for a local worker.
        options: Any = {"max_retries": 0, "num_gpus": _GPU_SHARE * device.startswith("cuda")}
        self._task = ray.remote(_attempt_pickled).options(**options)
        self._latest: Any = None

    def submit(self, job: Job) -> Future[Outcome | str]:
        self._latest = self._task.remote(self._payload, job)
        return self._latest.future()

    def close(self) -> None:
        if self._latest is not None:
            self._ray.cancel(self._latest, force=True)


def _serve(parent: int) -> None:
    def end_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):  # on Windows, getppid() outlives the parent
            watched = psutil.Process(parent)
            while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)  # or it would hold its run folder's lock against the resumed audit

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # standard output is for the result
