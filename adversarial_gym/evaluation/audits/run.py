"""`audit`: every attack that applies, at several ε, to one report."""

import math
import platform
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import loky

from adversarial_gym.agents.attack_training.budget import check_env_steps
from adversarial_gym.core.checkpoint import PathLike
from adversarial_gym.core.devices import resolve_device
from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.epsilon import EpsilonBox
from adversarial_gym.core.errors import UsageError, require_extra
from adversarial_gym.core.layout import ImageLayout
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.core.remote import ray_connection
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.victim import as_victim
from adversarial_gym.evaluation.animation import animation_file
from adversarial_gym.evaluation.audits.estimate import estimate_seconds
from adversarial_gym.evaluation.audits.findings import ACCESSES, gather, levels
from adversarial_gym.evaluation.audits.given import describe_given, load_given, store_given
from adversarial_gym.evaluation.audits.identity import check_same_agent
from adversarial_gym.evaluation.audits.jobs import Context
from adversarial_gym.evaluation.audits.plan import (
    CLEAN,
    EPSILONS,
    PRESETS,
    RANDOM,
    Job,
    Plan,
    choose_attacks,
)
from adversarial_gym.evaluation.audits.report import KIND, Report
from adversarial_gym.evaluation.audits.scheduler import Scheduler
from adversarial_gym.evaluation.play import check_batch
from adversarial_gym.wrappers.resolve import AttackLike

_MOST_WORKERS_BY_DEFAULT = 8  # each holds torch and a copy of the agent
_PACKAGES = ("adversarial-gym", "torch", "torchrl", "gymnasium", "numpy")
_IMPLIED = {"trained": {}, "batch": 1}  # by run folders from before these settings


def audit(
    make_env: Callable[[], gym.Env],
    policy: Any,
    *,
    preset: str = "quick",
    epsilons: Sequence[float] = EPSILONS,
    attacks: Sequence[str] | None = None,
    trained: Sequence[AttackLike] = (),
    episodes: int | None = None,
    env_steps: int | None = None,
    max_steps: int | None = None,
    batch: int = 1,
    fid: bool = False,
    seed: int = 0,
    run_dir: PathLike | None = None,
    workers: int | None = None,
    ray: bool = False,
    layout: str | None = None,
    key: str | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> Report:
    """Find the smallest ε that takes away half of the agent's advantage over a random policy.

    Args:
        preset: `"quick"` or `"thorough"`, which set `episodes` and each training's `env_steps`.
        attacks: By default, all that the victim's access allows. The controls always run.
        trained: Attacks that you have trained already, each in place of a training of its kind.
        batch: Play this many of a row's episodes in step, which is faster with a batched victim.
        run_dir: Where each episode is saved as it ends. The same call resumes from it.
        workers: Processes, by default one for each core, up to 8. With 0, all runs in this one.
        ray: Run the jobs as Ray tasks, `workers` at a time.
    """
    if preset not in PRESETS:
        raise UsageError(f"preset must be one of {tuple(PRESETS)}, not {preset!r}.")
    workers = min(loky.cpu_count(), _MOST_WORKERS_BY_DEFAULT) if workers is None else workers
    if not isinstance(workers, int) or workers < 0:
        raise UsageError(f"workers must be a whole number of at least 0, not {workers!r}.")
    if ray and workers == 0:
        raise UsageError("Ray needs at least one worker.")
    if fid:
        require_extra("vision", "FID", "timm")
    victim, given = as_victim(policy), {"episodes": episodes, "env_steps": env_steps}
    sizes: dict[str, Any] = asdict(PRESETS[preset]) | {
        name: n for name, n in given.items() if n is not None
    }
    check_env_steps(sizes["env_steps"])
    check_batch(batch, victim)
    with closing(build_env(make_env)) as env:
        image = ImageLayout(env.observation_space, layout, key)
        budgets = tuple(sorted({EpsilonBox(image, epsilon).epsilon for epsilon in epsilons}))
        ready = load_given(trained, image)
        access = victim.access(isinstance(env.action_space, gym.spaces.Discrete))
        choose_attacks(list(ready), access)  # refuses those that this victim does not allow
        chosen = choose_attacks(None if attacks is None else [*attacks, *ready], access)
        spaces = {name: str(getattr(env, name)) for name in ("observation_space", "action_space")}
        names = {
            "env": env.spec.id if env.spec else type(env.unwrapped).__name__,
            "victim": victim.name,
        }
    plan = Plan(
        **sizes,
        attacks=chosen,
        epsilons=budgets,
        seed=seed,
        max_steps=max_steps,
        batch=batch,
        layout=layout,
        key=key,
        trained={kind: describe_given(attack) for kind, attack in ready.items()},
    )
    settings = {**asdict(plan), **spaces, "env": names["env"]}
    with ExitStack() as stack:
        folder = Path(run_dir or stack.enter_context(TemporaryDirectory())).resolve()
        run = stack.enter_context(RunDirectory(folder, f"{KIND}-run", settings, _IMPLIED))
        context = Context(
            make_env, image, env.action_space, victim, plan, folder, str(resolve_device(device))
        )
        check_same_agent(context, run)
        store_given(context, ready)
        if ray:
            stack.enter_context(ray_connection(workers))
        scheduler = stack.enter_context(closing(Scheduler(context, workers, ray)))
        _run_jobs(context, scheduler, fid, max(1, workers), progress)
        findings = gather(context, scheduler.failures)
        animations = _animate(context, findings)
    arguments = {
        "preset": preset,
        **given,
        "epsilons": list(budgets),
        "attacks": list(chosen),
        "seed": seed,
    }
    arguments |= {"max_steps": max_steps, "batch": batch, "fid": fid, "layout": layout, "key": key}
    arguments["trained"] = [str(source) for source in trained] or None
    written = ", ".join(
        f"{name}={value!r}" for name, value in arguments.items() if value is not None
    )
    origin = {
        "command": f"adversarial_gym.audit(make_env, policy, {written})",
        "versions": _versions(device),
    }
    return Report({**names, **findings, "settings": settings, **origin}, animations)


def _run_jobs(
    context: Context, scheduler: Scheduler, fid: bool, workers: int, progress: bool
) -> None:
    plan = context.plan
    scheduler.run(
        {cell: () for name in (CLEAN, RANDOM) for cell in plan.cells(name)}, lambda _: None
    )
    for job, problem in scheduler.failures.items():
        raise UsageError(f"The {job.attack} episode failed, before any attack. {problem}")
    trainings = {row: plan.training(*row) for row in plan.rows()}
    # The longest jobs go first, so that no worker is left with one at the end.
    needs: dict[Job, Sequence[Job]] = {job: () for job in reversed(trainings.values()) if job}
    for row, training in reversed(trainings.items()):
        needs |= dict.fromkeys(plan.plays(*row), [training] if training else [])
        if fid:
            needs[Job("fid", *row)] = plan.plays(*row)
    costs = estimate_seconds(context, [job for job in needs if not context.is_saved(job)])
    if progress and costs:
        minutes = math.ceil(max(sum(costs.values()) / workers, *costs.values()) / 60)
        print(f"Auditing with {', '.join(plan.attacks)}: roughly {minutes} min.", file=sys.stderr)
    done = 0

    def finished(job: Job) -> None:
        nonlocal done
        done += 1
        report(
            done, f"{job.kind} {job.attack} {levels(job.epsilon)} {scheduler.failures.get(job, '')}"
        )

    with progress_bar("audit", len(costs), progress) as report:
        scheduler.run(needs, finished)


def _animate(context: Context, findings: Mapping[str, Any]) -> dict[str, bytes]:
    """The worst attack where the agent first breaks, and at the largest ε."""
    shown = {
        (worst["attack"], worst["attack_epsilon"])
        for found in filter(None, (findings[access] for access in ACCESSES))
        for worst in found["worst"]
        if worst["epsilon"] in (found["breaks_at"], found["worst"][-1]["epsilon"])
    }
    clean = context.frames(context.plan.cells(CLEAN)[0], "opening")
    return {
        f"{attack} at {levels(epsilon)}": animation_file(
            list(clean),
            list(context.frames(context.plan.cells(attack, epsilon)[0], "opening")),
            attack,
            ".webp",
        )
        for attack, epsilon in sorted(shown)
    }


def _versions(device: str) -> dict[str, str]:
    machine = {
        "python": platform.python_version(),
        "platform": platform.platform(),
        "device": str(device),
    }
    return {name: version(name) for name in _PACKAGES} | machine
