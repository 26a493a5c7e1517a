"""Running an audit's steps wave by wave, and saying how far it has got."""

import time
from collections.abc import Callable, Sequence

from adversarial_gym.auditing.audits import Audit
from adversarial_gym.auditing.scheduler import Scheduler
from adversarial_gym.auditing.trials import EPISODES, Job
from adversarial_gym.evaluation.numbers import episodes
from adversarial_gym.playing.outcomes import Metric
from adversarial_gym.reporting.gate import Gate
from adversarial_gym.runtime.deadline import seconds_left
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.threats.threat import Threat

_TELLING_SHARE = 0.03  # of the budget, after which the pace is known


def follow(
    audit: Audit, gates: Callable[[Metric], list[Gate]], scheduler: Scheduler, progress: bool
) -> None:
    """Its steps depend only on results, so a resumed audit asks for the same jobs again."""
    evidence, began = audit.evidence, time.monotonic()
    with progress_bar(f"{evidence.settings.threat} audit budget", 100, progress) as report:

        def finished(jobs: Sequence[Job]) -> None:
            if progress:
                shares = (x / max(1, evidence.limits[name]) for name, x in evidence.spent.items())
                share = min(1, max(shares))
                left = _time_left(share, time.monotonic() - began)
                done = _describe(evidence.context.threat, jobs)
                report(round(100 * share), f"{audit.so_far()}{left}; finished {done}")

        for wave in audit.steps(gates):
            scheduler.start(evidence.ahead)
            if jobs := [job for job in dict.fromkeys(wave) if job not in evidence.outcomes]:
                evidence.record(jobs, scheduler.run(jobs, finished))


def _time_left(share: float, seconds: float) -> str:
    """If the whole budget is spent at the pace so far."""
    estimates = [seconds * (1 - share) / share] if share >= _TELLING_SHARE else []
    if (limit := seconds_left()) is not None:
        estimates.append(limit)
    if not estimates:
        return ""
    left = min(estimates)
    return f"; up to about {f'{left:.0f} s' if left < 90 else f'{left / 60:.0f} min'} left"


def _describe(threat: Threat, jobs: Sequence[Job]) -> str:
    """Such as "pgd at 2/255 and 3 more, 8 episodes"."""
    trial, *others = dict.fromkeys(job.trial for job in jobs)
    what = trial.label
    if trial.strength and not trial.is_natural:
        what += f" at {threat.describe(trial.strength)}"
    if others:
        what += f" and {len(others)} more"
    return f"{what}, {episodes(len(jobs))}" if jobs[0].kind in EPISODES else what
