"""Where jobs run. A worker takes one at a time, so its death is blamed on the right one."""

import os
import sys
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future

import cloudpickle
import loky
import torch

from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.native import load_triton_safely
from adversarial_gym.evaluation.audits.jobs import Context
from adversarial_gym.evaluation.audits.plan import Job

_ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")


class Worker(ABC):
    @abstractmethod
    def submit(self, job: Job) -> Future[str | None]:
        """Its result is what went wrong in the job, if anything. It raises if the worker died."""

    @abstractmethod
    def close(self) -> None: ...


def start_worker(context: Context, inline: bool) -> Worker:
    if inline:
        return _Inline(context)
    try:
        payload = cloudpickle.dumps(context)
    except Exception as error:  # pickling runs the user's code
        raise UsageError(
            f"The env or the agent cannot be sent to another process: {error}. Use workers=0."
        ) from error
    return _Process(payload)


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
    load_triton_safely()
    # A fresh copy each time, so that no job sees what an earlier one left in the agent.
    return _attempt(cloudpickle.loads(payload), job)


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
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=_ONE_THREAD
        )

    def submit(self, job: Job) -> Future[str | None]:
        return self._executor.submit(_attempt_pickled, self._payload, job)

    def close(self) -> None:
        self._executor.shutdown(kill_workers=True)


def _serve(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.2)
        os._exit(1)  # or it would hold its run folder's lock against the resumed audit

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # standard output is for the result
