"""A process of its own, here or on Ray, that runs one function at a time."""

import os
import pickle
import sys
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import ExitStack, suppress
from typing import Any

import loky
import psutil
import torch

from adversarial_gym.runtime.errors import AdversarialGymError, WorkerDiedError
from adversarial_gym.runtime.remote import ONE_THREAD, pack, unpack

_GPU_SHARE = 0.2
# loky takes 300 MB of growth since the first job for a leak, and a batch of envs needs more.
_VARIABLES = {**ONE_THREAD, "LOKY_MAX_MEMORY_LEAK_SIZE": "1e12"}
_REMEDY = "Use workers=0."

hosted: dict[str, Any] = {}
"""In a worker, what its functions keep between calls."""
held_open = ExitStack()
"""In a worker, what is closed when it is asked to leave."""


class Worker(ABC):
    any_gpu = False
    _latest: Future[bytes] | None = None

    def submit(self, function: Callable[[], Any]) -> Future[bytes]:
        """`outcome` reads the future."""
        self._latest = self._send(pack(function, _REMEDY, self.any_gpu))
        return self._latest

    def close(self) -> None:
        """An idle worker is asked to leave: killed, it would leak what its envs hold."""
        idle = self._latest is not None and self._latest.done() and not self._latest.exception()
        if idle:
            with suppress(Exception):
                self.submit(_leave).result(10)
        self._stop(kill=not idle)

    @abstractmethod
    def _send(self, payload: bytes) -> Future[bytes]: ...

    @abstractmethod
    def _stop(self, kill: bool) -> None: ...


def outcome(future: Future[bytes]) -> Any:
    """What the function returned. It raises what the function raised, or `WorkerDiedError`."""
    if (death := future.exception()) is not None:
        cause = str(death).strip().partition("\n")[0]
        raise WorkerDiedError(f"A worker died. {type(death).__name__}: {cause}") from death
    result, error = unpack(future.result())
    if error is not None:
        raise error
    return result


class Process(Worker):
    """On this machine. It is spawned, since a fork after a render hangs."""

    def __init__(self) -> None:
        self._executor = loky.ProcessPoolExecutor(
            1, initializer=_serve, initargs=(os.getpid(),), env=_VARIABLES
        )

    def _send(self, payload: bytes) -> Future[bytes]:
        try:
            return self._executor.submit(_run, payload)
        except loky.BrokenProcessPool as error:  # it died while it was idle
            (future := Future[bytes]()).set_exception(error)
            return future

    def _stop(self, kill: bool) -> None:
        self._executor.shutdown(wait=kill, kill_workers=kill)


class RayActor(Worker):
    """On any node. What was on a GPU here goes to the one that Ray gives it."""

    any_gpu = True

    def __init__(self, needs_gpu: bool) -> None:
        import ray

        options: Any = {"num_cpus": 1, "num_gpus": _GPU_SHARE * needs_gpu}
        self._ray = ray
        self._actor: Any = ray.remote(_Actor).options(**options).remote()

    def _send(self, payload: bytes) -> Future[bytes]:
        return self._actor.run.remote(payload).future()

    def _stop(self, kill: bool) -> None:
        self._ray.kill(self._actor)


class _Actor:
    def run(self, payload: bytes) -> bytes:
        return _run(payload)


def _run(payload: bytes) -> bytes:
    torch.set_num_threads(1)  # sums round differently on more, and results must not vary
    try:
        return pack((unpack(payload)(), None), _REMEDY)
    except Exception as error:
        error.add_note(f"In a worker:\n{traceback.format_exc()}")
        try:
            pickle.loads(packed := pack((None, error), _REMEDY))
        except Exception:  # not every error can be rebuilt
            packed = pack((None, AdversarialGymError(f"{type(error).__name__}: {error}")), _REMEDY)
        return packed


def _leave() -> None:
    held_open.close()


def _serve(parent: int) -> None:
    def end_with_parent() -> None:
        with suppress(psutil.NoSuchProcess):  # on Windows, getppid() outlives the parent
            watched = psutil.Process(parent)
            while watched.is_running() and watched.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.2)
        os._exit(1)  # or it would hold its run folder's lock against the resumed audit

    threading.Thread(target=end_with_parent, daemon=True).start()
    sys.stdout = sys.stderr  # standard output is for the result
