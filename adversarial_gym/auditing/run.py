"""`audit`: from an env factory and an agent to a report."""

import json
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import loky

from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing import run_folder
from adversarial_gym.auditing.evidence import Evidence, Steps, T
from adversarial_gym.auditing.findings import audit_attacks
from adversarial_gym.auditing.jobs import Context, Job
from adversarial_gym.auditing.natural.run import audit_naturally
from adversarial_gym.auditing.scheduler import Scheduler
from adversarial_gym.auditing.settings import EPSILONS, Settings, check_attacks, sort_attacks
from adversarial_gym.evaluation.episodes import check_batch
from adversarial_gym.playing.rollout import PLACEMENT, build_env
from adversarial_gym.playing.testbed import make_testbed
from adversarial_gym.reporting.natural import NaturalReport
from adversarial_gym.reporting.report import Report
from adversarial_gym.runtime.arguments import require_choice, require_count, require_extra
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.remote import ray_connection
from adversarial_gym.runtime.stored_files import PathLike, to_json
from adversarial_gym.spaces.image_search import ImageKey, PixelRange, image_paths, path_name
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.threats.camera import THREATS
from adversarial_gym.threats.linf import LinfBall, levels
from adversarial_gym.threats.natural.factors import FACTORS, NATURAL
from adversarial_gym.threats.natural.ladders import choose_ladders
from adversarial_gym.threats.natural.scene import Scene

_MOST_WORKERS_BY_DEFAULT = 8  # each holds torch and a copy of the agent
Findings = dict[str, Any]
Strategy = Callable[[Evidence], Steps[tuple[Findings, dict[str, bytes]]]]


def audit(
    make_env: Callable[[], Any],
    policy: Any,
    *,
    threat: str | None = None,
    preset: str | None = None,
    epsilons: Sequence[float] | None = None,
    attacks: Sequence[Any] | None = None,
    trained: Sequence[Any] = (),
    factors: Sequence[str] | Mapping[str, Any] | None = None,
    episodes: int | None = None,
    env_steps: int | None = None,
    budget: float | None = None,
    max_steps: int | None = None,
    batch: int | None = None,
    fid: bool | None = None,
    seed: int | None = None,
    run_dir: PathLike | None = None,
    workers: int | None = None,
    ray: bool = False,
    layout: str | None = None,
    key: ImageKey = None,
    pixel_range: PixelRange = None,
    device: str | None = None,
    progress: bool = True,
) -> Report:
    """Bracket the smallest change that takes half of the agent's advantage over a random policy.

    Args:
        threat: `"observation"` (the default), `"camera"` or `"natural"`.
        preset: `"quick"`, the default, searches. `"thorough"` first plays every attack at every ε.
        epsilons: By default 1, 2, 4 and 8/255, and then 16 and 32/255 if nothing breaks.
        attacks: Names, `Attack`s, folders or `(name, options)`. By default the audit chooses. The
            controls always run.
        trained: Attacks that you have trained already, each in place of a training of its kind.
        factors: For the natural threat, the names of some, or a dict of the strengths to try.
        episodes: For the first look at each attack. Confirming one adds as many as it needs.
        env_steps: For each training.
        budget: Multiplies the work that the audit may spend.
        batch: Play this many of a row's episodes in step, which is faster with a batched victim.
        run_dir: Where each job is saved. An interrupted audit resumes, with the settings there.
        workers: Processes, by default one for each core, up to 8. With 0, all runs in this one.
        ray: Run the jobs as Ray tasks, `workers` at a time.
    """
    workers = min(loky.cpu_count(), _MOST_WORKERS_BY_DEFAULT) if workers is None else workers
    require_count(0, workers=workers)
    if ray and workers == 0:
        raise UsageError("Ray needs at least one worker.")
    named, given = sort_attacks(attacks, trained)
    stated: dict[str, Any] = {
        **{"threat": threat, "preset": preset, "epsilons": _listed(epsilons), "attacks": named},
        **{"episodes": episodes, "env_steps": env_steps, "budget": budget, "seed": seed},
        **{"max_steps": max_steps, "batch": batch, "fid": fid, "factors": factors},
        **{"layout": layout, "key": key, "pixel_range": pixel_range},
    }
    stated = {name: value for name, value in stated.items() if value is not None}
    stored = run_folder.unfinished_settings(run_dir)
    if stored.get("preset") != stated.get("preset", stored.get("preset")):  # it sets these anew
        stored = {k: v for k, v in stored.items() if k not in ("episodes", "env_steps")}
    settings = Settings.of(**stored | stated, given={k: _describe(v) for k, v in given.items()})
    with ExitStack() as stack:
        home = Path(run_dir or stack.enter_context(TemporaryDirectory())).resolve()
        context, names, strategy = _prepare(make_env, policy, settings, given, device, home)
        identity = run_folder.identify(context) if run_dir else {}
        stack.enter_context(run_folder.open_run(context, identity, progress))
        if ray:
            stack.enter_context(ray_connection(workers))
        scheduler = stack.enter_context(closing(Scheduler(context, workers, ray, bool(run_dir))))
        evidence = Evidence(context)
        findings, pictures = _follow(strategy(evidence), evidence, scheduler, progress)
    usual = vars(Settings.of(**stated))
    inherited = {k: v for k, v in stored.items() if k not in stated and v != usual[k]}
    written = "".join(f", {name}={value!r}" for name, value in (inherited | stated).items())
    origin = {
        "settings": vars(context.settings),
        "inherited": [f"{name}={value}" for name, value in inherited.items()],
        "command": f"adversarial_gym.audit(make_env, policy{written})",
        "versions": _versions(context.testbed.device),
    }
    kind = NaturalReport if settings.threat == NATURAL else Report
    return kind(json.loads(to_json({**names, **findings, **origin})), pictures)


def _prepare(
    make_env: Callable[[], Any],
    policy: Any,
    settings: Settings,
    given: Mapping[str, Attack],
    device: str | None,
    home: Path,
) -> tuple[Context, Findings, Strategy]:
    """Every mistake that can be named before the work is named here."""
    require_choice((*THREATS, NATURAL), threat=settings.threat)
    natural = settings.threat == NATURAL
    placement = {name: getattr(settings, name) for name in PLACEMENT if name != "device"}
    placement |= {"threat": "camera"} if natural else {}
    testbed = make_testbed(
        make_env,
        policy,
        device=device,
        max_steps=settings.max_steps,
        seed=settings.seed,
        **placement,
    )
    with closing(build_env(testbed.make_env)) as env:
        check_batch(settings.batch, testbed.victim)
        image, folder = testbed.image(env), home / run_folder.JOBS
        env_id, factors = getattr(env.spec, "id", None), dict(FACTORS) if natural else {}
        context = Context(
            testbed, image, env.action_space, settings, given, folder, env_id, factors
        )
        names: Findings = {"env": env_id or type(getattr(env, "inner", env).unwrapped).__name__}
        names |= {"victim": testbed.victim.name, "threat": settings.threat}
        context, strategy = _for_changes(context, env) if natural else _for_attacks(context)
        return context, names | _env_details(env, image), strategy


def _for_attacks(context: Context) -> tuple[Context, Strategy]:
    settings, image = context.settings, context.image
    if settings.factors is not None:
        raise UsageError('factors are for threat="natural".')
    if settings.fid:
        require_extra("vision", "FID", "timm")
    ladder = sorted({LinfBall(image, each).epsilon for each in settings.epsilons or EPSILONS})
    victim, actions = context.testbed.victim, context.action_space
    check_attacks(settings.attacks or (), context.given, victim, actions, image)
    settings = replace(settings, epsilons=ladder if settings.epsilons else None)
    return replace(context, settings=settings), audit_attacks


def _for_changes(context: Context, env: Any) -> tuple[Context, Strategy]:
    settings = context.settings
    if context.given or settings.attacks or settings.epsilons or settings.fid or settings.thorough:
        raise UsageError("A natural audit takes factors, and no attacks, epsilons, fid or preset.")
    has_scene = Scene.of(env) is not None
    ladders, left_out = choose_ladders(settings.factors, context.factors, context.image, has_scene)
    return context, partial(audit_naturally, ladders=ladders, left_out=left_out)


def _follow(steps: Steps[T], evidence: Evidence, scheduler: Scheduler, progress: bool) -> T:
    """A strategy depends only on results, so a resumed one asks for the same jobs again."""
    with progress_bar("audit budget", 100, progress) as report:

        def finished(job: Job) -> None:
            share = max(spent / evidence.limits[name] for name, spent in evidence.spent.items())
            strength = f" at {levels(job.trial.epsilon)}" if job.trial.epsilon else ""
            episodes = f", to episode {job.first + job.size}" if job.kind == "play" else ""
            report(round(100 * min(1, share)), f"{job.kind} {job.trial.label}{strength}{episodes}")

        while True:
            try:
                jobs = [job for job in dict.fromkeys(next(steps)) if job not in evidence.outcomes]
            except StopIteration as end:
                return end.value
            for job, outcome in zip(jobs, scheduler.run(jobs, finished), strict=True):
                evidence.record(job, outcome)


def _listed(epsilons: Any) -> list[float] | None:
    if not isinstance(epsilons, Iterable | None) or isinstance(epsilons, str):
        raise UsageError(f"epsilons must be a list, such as [{epsilons!r}].")
    return None if epsilons is None else list(epsilons)


def _describe(attack: Attack) -> dict[str, Any]:
    if isinstance(attack, TrainedAttack):
        return {"epsilon": attack.epsilon, "victim": attack.training.get("victim")}
    return {"attack": repr(attack).partition(" object at ")[0].lstrip("<")}


def _env_details(env: Any, image: ImageLayout) -> dict[str, Any]:
    """Its images, and what tells two envs of one name apart when reports are compared."""
    attacked, stated = [each.path for each in image.images], env.spec.kwargs if env.spec else {}
    spared = [path for path in image_paths(env.observation_space) if path not in attacked]
    plain = {k: x for k, x in stated.items() if isinstance(x, int | float | str | None)}
    spaces = {name: str(getattr(env, name)) for name in ("observation_space", "action_space")}
    return {
        **{
            "attacked": list(map(path_name, attacked)),
            "not_attacked": list(map(path_name, spared)),
        },
        "env_details": {**spaces, "arguments": plain},
    }


def _versions(device: str) -> dict[str, str]:
    machine = {"python": platform.python_version(), "platform": platform.platform()}
    return run_folder.versions() | machine | {"device": device}
