"""Where jobs run. A worker takes one at a time, so its death is blamed on the right one."""

import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from typing import Any

import loky
import torch

from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import Job
from adversarial_gym.runtime.remote import ONE_THREAD, pack, unpack
from adversarial_gym.runtime.stored_files import is_checkpoint

_GPU_SHARE = 0.2
# loky takes 300 MB of growth since the first job for a leak, and a batch of envs needs more.
_VARIABLES = {**ONE_THREAD, "LOKY_MAX_MEMORY_LEAK_SIZE": "4e9"}


class Worker(ABC):
    @abstractmethod
    def submit(self, job: Job) -> Future[str | None]:
        """Its result is what went wrong in the job, if anything. It raises if the worker died."""

    @abstractmethod
    def close(self) -> None: ...


def start_worker(context: Context, inline: bool, on_ray: bool) -> Worker:
    """In this process, in another, or on Ray."""
    if inline:
        return _Inline(context)
    payload = pack(context, "Use workers=0.")
    return _RayTasks(payload, context.testbed.device) if on_ray else _Process(payload)


def _attempt(context: Context, job: Job) -> str | None:
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # sums round differently on more, and results must not vary
    try:
        context.run(job)
    except Exception as error:  # the other jobs go on
        return f"{type(error).__name__}: {error}"
    finally:
        torch.set_num_threads(threads)
    return None


def _attempt_pickled(payload: bytes, job: Job) -> str | None:
    # A fresh copy each time, so that no job sees what an earlier one left in the agent.
    context = unpack(payload)
    if not is_checkpoint(context.folder):
        return f"This machine cannot see {context.folder}. Put run_dir where every node can."
    return _attempt(context, job)


class _Inline(Worker):
    def __init__(self, context: Context) -> None:
        self._context = context

    def submit(self, job: Job) -> Future[str | None]:
        future: Future[str | None] = Future()
        future.set_result(_attempt(self._context, job))
        return future

    def close(self) -> None:
        del self._context


class _Process(Worker):
    def __init__(self, payload: bytes) -> None:
        self._payload = payload
        self._latest: Future[str | None] | None = None
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=_VARIABLES
        )

    def submit(self, job: Job) -> Future[str | None]:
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

    def submit(self, job: Job) -> Future[str | None]:
        self._latest = self._task.remote(self._payload, job)
        return self._latest.future()

    def close(self) -> None:
        if self._latest is not None:
            self._ray.cancel(self._latest, force=True)


def _serve(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)  # or it would hold its run folder's lock against the resumed audit

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # standard output is for the result
