"""Running an audit's jobs on its workers, each after those that it needs."""

from collections import Counter, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, wait
from functools import partial

from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import Job
from adversarial_gym.auditing.workers import Worker, start_worker

_DEATHS_FORGIVEN = 1


class Scheduler:
    """With no workers, jobs run in this process. `failures` holds what went wrong in each."""

    def __init__(self, context: Context, workers: int, on_ray: bool) -> None:
        self._context, self._size = context, workers
        self._start_worker = partial(start_worker, context, workers == 0, on_ray)
        self._idle: list[Worker] = []
        self._running: dict[Future[str | None], tuple[Worker, Job]] = {}
        self._deaths: Counter[Job] = Counter()
        self.failures: dict[Job, str] = {}

    def run(self, needs: Mapping[Job, Sequence[Job]], finished: Callable[[Job], None]) -> None:
        """A job whose need has failed is not run."""
        waiting = {job: set(needs[job]) for job in needs if not self._context.is_saved(job)}
        followers = defaultdict(list)
        for job, unmet in waiting.items():
            unmet.intersection_update([need for need in unmet if need in waiting])
            for need in unmet:
                followers[need].append(job)
        ready = deque(job for job, unmet in waiting.items() if not unmet)
        while ready or self._running:
            while ready and len(self._running) < max(1, self._size):
                self._start(ready.popleft())
            for future in wait(self._running, return_when=FIRST_COMPLETED).done:
                job = self._running[future][1]
                if not self._collect(future):
                    ready.appendleft(job)
                    continue
                finished(job)
                for follower in followers[job] if job not in self.failures else ():
                    waiting[follower].remove(job)
                    if not waiting[follower]:
                        ready.append(follower)

    def close(self) -> None:
        for worker in (*self._idle, *(worker for worker, _ in self._running.values())):
            worker.close()

    def _start(self, job: Job) -> None:
        worker = self._idle.pop() if self._idle else self._start_worker()
        self._running[worker.submit(job)] = worker, job

    def _collect(self, future: Future[str | None]) -> bool:
        """Whether its job is over. One whose worker died gets another try."""
        worker, job = self._running.pop(future)
        if (death := future.exception()) is None:
            self._idle.append(worker)
            problem = future.result()
        else:
            worker.close()
            self._deaths[job] += 1
            if self._deaths[job] <= _DEATHS_FORGIVEN:
                return False
            problem = f"Its worker died twice. {type(death).__name__}: {death}"
        if problem is not None:
            self.failures[job] = problem
        return True
