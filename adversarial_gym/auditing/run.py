"""`audit`: every attack that applies, at several ε, to one report."""

import hashlib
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
import torch

from adversarial_gym.adapters import as_victim
from adversarial_gym.adversaries.collection import collect, unchanged
from adversarial_gym.adversaries.problem import AttackProblem, matches_fingerprint, take_fingerprint
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing.estimate import estimate_seconds
from adversarial_gym.auditing.findings import ACCESSES, gather, levels
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import (
    CLEAN,
    EPSILONS,
    PRESETS,
    RANDOM,
    Job,
    Plan,
    choose_attacks,
)
from adversarial_gym.auditing.report import KIND, Report
from adversarial_gym.auditing.scheduler import Scheduler
from adversarial_gym.core.counting import CountedVictim
from adversarial_gym.core.layout import ImageLayout
from adversarial_gym.core.rollout import Testbed, build_env
from adversarial_gym.core.threat import LinfBall
from adversarial_gym.evaluation.episodes import check_batch
from adversarial_gym.evaluation.frames import animation_file
from adversarial_gym.learning.budget import MIN_ENV_STEPS
from adversarial_gym.runtime.arguments import apply_preset, require_count, require_extra
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import CheckpointError, UsageError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.remote import ray_connection
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.wrappers.resolve import AttackLike, load_attack

_MOST_WORKERS_BY_DEFAULT = 8  # each holds torch and a copy of the agent
_PACKAGES = ("adversarial-gym", "torch", "torchrl", "gymnasium", "numpy")
_STEPS = 64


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
    workers = min(loky.cpu_count(), _MOST_WORKERS_BY_DEFAULT) if workers is None else workers
    require_count(0, workers=workers)
    if ray and workers == 0:
        raise UsageError("Ray needs at least one worker.")
    if fid:
        require_extra("vision", "FID", "timm")
    victim, given = as_victim(policy), {"episodes": episodes, "env_steps": env_steps}
    sizes = apply_preset({name: asdict(each) for name, each in PRESETS.items()}, preset, **given)
    require_count(MIN_ENV_STEPS, env_steps=sizes["env_steps"])
    testbed = Testbed(make_env, victim, layout, key, str(resolve_device(device)), max_steps)
    check_batch(batch, victim)
    with closing(build_env(make_env)) as env:
        image = ImageLayout(env.observation_space, layout, key)
        budgets = tuple(sorted({LinfBall(image, epsilon).epsilon for epsilon in epsilons}))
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
        run = stack.enter_context(RunDirectory(folder, f"{KIND}-run", settings))
        context = Context(testbed, image, env.action_space, plan, folder)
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


@torch.no_grad()
def check_same_agent(context: Context, run: RunDirectory) -> None:
    """Refuse to resume with another agent, which no setting would show."""
    plan, seed = context.plan, derive_seed(context.plan.seed, "identity")
    with seeded_globals(seed), closing(build_env(context.testbed.make_env)) as env:
        ball = LinfBall(context.image, plan.epsilons[0])
        task = AttackProblem(ball, CountedVictim(context.testbed.victim, env.action_space))
        if not run.has("agent"):
            (rollout,) = collect(env, task, unchanged, _STEPS, seed)
            run.save("agent", take_fingerprint(task, rollout.rows))
        elif (stored := run.load("agent")) and not matches_fingerprint(task, stored):
            raise CheckpointError(
                f"{run.path} audited another agent: {context.testbed.victim.name} acts "
                "differently on the frames stored there. Use a new folder."
            )


def load_given(sources: Sequence[AttackLike], image: ImageLayout) -> dict[str, TrainedAttack]:
    """The attacks that were trained beforehand, by kind."""
    if not isinstance(sources, list | tuple):
        raise UsageError(f"trained must be a list, such as [{sources!r}].")
    given: dict[str, TrainedAttack] = {}
    for source in sources:
        if not isinstance(attack := load_attack(source), TrainedAttack):
            raise UsageError(f"{source!r} is not a trained attack. Name it in attacks instead.")
        if attack.kind in given:
            raise UsageError(f"An audit takes one trained {attack.kind} attack, and got two.")
        attack.check(image.shape)
        given[attack.kind] = attack
    return given


def describe_given(attack: TrainedAttack) -> dict[str, Any]:
    """For the settings, which a resumed audit must match."""
    digest = hashlib.sha256()
    for weight in attack._network.state_dict().values():
        digest.update(weight.cpu().numpy().tobytes())
    return {
        "epsilon": attack.epsilon,
        "victim": attack.training.get("victim"),
        "weights": digest.hexdigest()[:16],
    }


def store_given(context: Context, given: Mapping[str, TrainedAttack]) -> None:
    """Save each as the result of the training that it replaces."""
    for kind, attack in given.items():
        job = context.plan.training(kind, attack.epsilon)
        assert job is not None
        if not context.is_saved(job):
            context.adopt(job, attack)
