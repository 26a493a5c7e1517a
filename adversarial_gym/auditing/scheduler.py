"""Running a strategy's jobs on workers, and keeping each result for a resumed audit."""

from collections import Counter, deque
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from adversarial_gym.auditing.jobs import Context, Job, Outcome
from adversarial_gym.auditing.workers import Worker, is_full_disk, start_worker
from adversarial_gym.runtime.stored_files import is_checkpoint, load_checkpoint, save_checkpoint

KIND = "audit-job"
_DEATHS_FORGIVEN = 1


class Scheduler:
    """With no workers, jobs run in this process."""

    def __init__(self, context: Context, workers: int, on_ray: bool, saves: bool) -> None:
        self._folder, self._size, self._saves = context.folder, max(1, workers), saves
        self._start_worker = partial(start_worker, context, workers == 0, on_ray)
        self._idle: list[Worker] = []
        self._running: dict[Future[Outcome | str], tuple[Worker, Job]] = {}
        self._deaths: Counter[Job] = Counter()

    def run(self, jobs: Sequence[Job], finished: Callable[[Job], None]) -> list[Outcome | str]:
        """Each one's outcome, or what went wrong in it, in the order of the jobs."""
        done: dict[Job, Outcome | str] = {}
        for job in jobs:
            if self._saves and is_checkpoint(self._folder / job.name):
                manifest, tensors = load_checkpoint(self._folder / job.name, KIND)
                done[job] = manifest["result"], tensors
        ready = deque(job for job in jobs if job not in done)
        while ready or self._running:
            while ready and len(self._running) < self._size:
                worker = self._idle.pop() if self._idle else self._start_worker()
                self._running[worker.submit(ready[0])] = worker, ready[0]
                ready.popleft()
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                job = self._running[future][1]
                if (outcome := self._collect(future)) is None:
                    ready.appendleft(job)
                    continue
                if self._saves and not isinstance(outcome, str):
                    details = {"job": job, "result": outcome[0]}
                    save_checkpoint(self._folder / job.name, KIND, details, outcome[1])
                done[job] = outcome
                finished(job)
        return [done[job] for job in jobs]

    def close(self) -> None:
        """Stop the workers."""
        for worker in (*self._idle, *(worker for worker, _ in self._running.values())):
            worker.close()

    def _collect(self, future: Future[Outcome | str]) -> Outcome | str | None:
        """`None` if its worker died, and the job gets another try."""
        worker, job = self._running.pop(future)
        if (death := future.exception()) is None:
            self._idle.append(worker)
            return future.result()
        worker.close()
        if is_full_disk(death):
            raise death
        self._deaths[job] += 1
        if self._deaths[job] <= _DEATHS_FORGIVEN:
            return None
        return f"Its worker died twice. {type(death).__name__}: {death}"
