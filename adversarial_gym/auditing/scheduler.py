"""Running a strategy's waves in a pool, and keeping each result for a resumed audit."""

import errno
import math
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future
from functools import partial

from adversarial_gym.auditing.jobs import Context, Outcome
from adversarial_gym.auditing.run_folder import JobLog
from adversarial_gym.auditing.trials import EPISODES, Job
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.errors import BudgetExceededError, WorkerDiedError


class Scheduler:
    """That of one threat. `shared` holds the outcomes that do not depend on the threat."""

    def __init__(
        self, context: Context, pool: Pool, log: JobLog, on_ray: bool, shared: dict[Job, Outcome]
    ) -> None:
        self._shared = shared
        self._context, self._pool, self._log, self._on_ray = context, pool, log, on_ray
        self._done: dict[Job, Outcome | str] = {}
        self._running: dict[Future[list[Outcome]], Sequence[Job]] = {}
        self._unsaved: BaseException | None = None

    def start(self, jobs: Iterable[Job]) -> None:
        """Begin those that are neither done nor running, without waiting for them."""
        running, new = {job for each in self._running.values() for job in each}, []
        for job in dict.fromkeys(jobs):
            if (saved := self._shared.get(job) or self._log.find(job)) is not None:
                self._done.setdefault(job, saved)
            elif job not in self._done and job not in running:
                new.append(job)
        episodes = self._pool.share_out([job for job in new if job.kind in EPISODES])
        for share in (*([job] for job in new if job.kind not in EPISODES), *episodes):
            self._submit(share)

    def run(
        self, jobs: Sequence[Job], finished: Callable[[Sequence[Job]], None]
    ) -> list[Outcome | str]:
        """Each one's outcome, or what went wrong in it, in the order of the jobs."""
        self.start(jobs)
        while due := [x for x, share in self._running.items() if not set(share).isdisjoint(jobs)]:
            for future in self._pool.as_completed(due):
                self._collect(future, share := self._running.pop(future))
                finished(share)
        outcomes = [self._done[job] for job in jobs]
        for job, outcome in zip(jobs, outcomes, strict=True):
            if job.is_shared and not isinstance(outcome, str):
                self._shared[job] = outcome
        return outcomes

    def _submit(self, share: Sequence[Job]) -> None:
        home = None if self._on_ray else self._log.home(share[0])  # nodes share no folder
        future = self._pool.submit(self._context.work(share, home))
        self._running[future] = share
        future.add_done_callback(partial(self._save, share))

    def _save(self, share: Sequence[Job], future: Future[list[Outcome]]) -> None:
        """At once, since nothing may wait for a training for a long while."""
        try:
            if future.exception() is None:
                self._log.save(dict(zip(share, future.result(), strict=True)))
        except Exception as error:  # a future would only log it
            self._unsaved = error

    def _collect(self, future: Future[list[Outcome]], share: Sequence[Job]) -> None:
        error, trials = future.exception(), dict.fromkeys(job.trial for job in share)
        # The cap on queries, like a full disk, is no finding about an attack.
        is_capped = isinstance(error, BudgetExceededError) and self._context.max_queries < math.inf
        if self._unsaved is not None or is_capped or _is_full_disk(error):
            raise self._unsaved or error  # type: ignore[misc]
        if error is None:
            self._done |= zip(share, future.result(), strict=True)
        elif len(trials) > 1:  # each plays again alone, to blame the right one
            for trial in trials:
                self._submit([job for job in share if job.trial == trial])
        else:
            died = isinstance(error, WorkerDiedError)
            problem = f"{error} So did a second." if died else f"{type(error).__name__}: {error}"
            self._done |= dict.fromkeys(share, problem)


def _is_full_disk(error: BaseException | None) -> bool:
    if error is None:
        return False
    full = isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return full or _is_full_disk(error.__cause__)
