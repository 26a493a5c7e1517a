"""`audit`: from an env factory and an agent to a report."""

import json
import platform
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any

import torch

from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing import run_folder
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.findings import Findings, audit_attacks
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.natural import audit_naturally
from adversarial_gym.auditing.scheduler import Scheduler
from adversarial_gym.auditing.settings import Settings, check_attacks, sort_attacks
from adversarial_gym.auditing.trials import EPISODES, Job, Steps, T
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.pool import Pool
from adversarial_gym.reporting.report import Report
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.stored_files import PathLike, to_json
from adversarial_gym.spaces.image_search import ImageKey, PixelRange, image_paths, path_name
from adversarial_gym.spaces.layout import ImageLayout
from adversarial_gym.spaces.whole_games import layers
from adversarial_gym.threats.linf import require_change
from adversarial_gym.threats.natural.scene import Scene
from adversarial_gym.threats.registry import threat_class

_OF_THE_TESTBED = ("layout", "key", "pixel_range", "max_steps", "seed")
_OF_A_VECTOR = ("num_envs", "vectorization_mode")  # they change no return

Strategy = Callable[[Evidence], Steps[tuple[Findings, dict[str, bytes]]]]


@torch.inference_mode(False)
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
        batch: The most episodes that one process plays in step.
        run_dir: Where each job is saved. An interrupted audit resumes, with the settings there.
        workers: The most processes, by default the cores up to 8. With 0, all runs in this one.
        ray: Run the workers as Ray actors.
    """
    named, given = sort_attacks(attacks, trained)
    stated: dict[str, Any] = {"threat": threat, "preset": preset, "epsilons": _listed(epsilons)}
    stated |= {"attacks": named, "episodes": episodes, "env_steps": env_steps, "budget": budget}
    stated |= {"seed": seed, "max_steps": max_steps, "fid": fid, "factors": factors}
    stated |= {"layout": layout, "key": key, "pixel_range": pixel_range}
    stated = {name: value for name, value in stated.items() if value is not None}
    stored = run_folder.unfinished_settings(run_dir)
    if stored.get("preset") != stated.get("preset", stored.get("preset")):  # it sets these anew
        stored = {k: v for k, v in stored.items() if k not in ("episodes", "env_steps")}
    settings = Settings.of(**stored | stated, given={k: _describe(v) for k, v in given.items()})
    kind = threat_class(settings.threat)
    placement = {name: getattr(settings, name) for name in _OF_THE_TESTBED}
    with ExitStack() as stack:
        opened = open_engine(
            make_env, policy, batch=batch, device=device, examines=True, **placement
        )
        engine = stack.enter_context(opened)
        image, actions = engine.testbed.image(engine.envs), engine.envs.action_space
        access = engine.testbed.victim.access(actions)
        context = Context(settings, kind(image), given, access, actions, engine.starts)
        context, strategy = (_for_attacks if kind.chosen else _for_changes)(context, engine)
        pool = Pool(engine, workers, ray)
        log = stack.enter_context(run_folder.open_run(run_dir, context, engine, progress))
        stack.enter_context(pool)
        if workers == 0:  # as in a worker: sums round differently on more, and results would vary
            torch.set_num_threads(1)
        evidence, scheduler = Evidence(context), Scheduler(context, pool, log, ray)
        findings, pictures = _follow(strategy(evidence), evidence, scheduler, progress)
        findings = _names(engine, image) | {"threat": settings.threat} | findings
    usual = vars(Settings.of(**stated))
    inherited = {k: v for k, v in stored.items() if k not in stated and v != usual[k]}
    written = "".join(f", {name}={value!r}" for name, value in (inherited | stated).items())
    origin = {
        "settings": vars(context.settings),
        "inherited": [f"{name}={value}" for name, value in inherited.items()],
        "command": f"adversarial_gym.audit(make_env, policy{written})",
        "versions": _versions(engine.testbed.device),
    }
    return Report(json.loads(to_json(findings | origin)), pictures)


def _for_attacks(context: Context, engine: Engine) -> tuple[Context, Strategy]:
    """Every mistake that can be named before the work is named here."""
    settings, image = context.settings, context.threat.layout
    if settings.factors is not None:
        raise UsageError('factors are for threat="natural".')
    if settings.fid:
        require_extra("vision", "FID", "timm")
    ((_, ladder),) = context.threat.ladders(settings.epsilons)
    require_change(ladder[0])
    victim, actions = engine.testbed.victim, context.action_space
    check_attacks(settings.attacks or (), context.given, victim, actions, image)
    settings = replace(settings, epsilons=ladder if settings.epsilons else None)
    return replace(context, settings=settings), audit_attacks


def _for_changes(context: Context, engine: Engine) -> tuple[Context, Strategy]:
    settings, env = context.settings, engine.envs.single()
    if context.given or settings.attacks or settings.epsilons or settings.fid or settings.thorough:
        raise UsageError("A natural audit takes factors, and no attacks, epsilons, fid or preset.")
    threat: Any = context.threat
    ladders, left_out = threat.ladders(settings.factors), {}
    for name, strengths in ladders:
        if settings.factors is not None:
            threat.require_scene([(name, strengths[0])], env)
        elif threat.factors[name].restyle and (env is None or Scene.of(env) is None):
            left_out[name] = "the env has no MuJoCo scene"
    ladders = [each for each in ladders if each.name not in left_out]
    return context, partial(audit_naturally, ladders=ladders, left_out=left_out)


def _follow(steps: Steps[T], evidence: Evidence, scheduler: Scheduler, progress: bool) -> T:
    """A strategy depends only on results, so a resumed one asks for the same jobs again."""
    with progress_bar("audit budget", 100, progress) as report:

        def finished(jobs: Sequence[Job]) -> None:
            share = max(spent / evidence.limits[name] for name, spent in evidence.spent.items())
            (trial, *others), job = dict.fromkeys(each.trial for each in jobs), jobs[0]
            chosen = trial.strength and not trial.is_natural
            what = trial.label + (
                f" at {evidence.context.threat.describe(trial.strength)}" if chosen else ""
            )
            what += f" and {len(others)} more" if others else ""
            count = f", {len(jobs)} episodes" if job.kind in EPISODES else ""
            report(round(100 * min(1, share)), f"{job.kind} {what}{count}")

        while True:
            try:
                jobs = [job for job in dict.fromkeys(next(steps)) if job not in evidence.outcomes]
            except StopIteration as end:
                return end.value
            scheduler.start(evidence.ahead)
            evidence.record(jobs, scheduler.run(jobs, finished))


def _listed(epsilons: Any) -> list[float] | None:
    if not isinstance(epsilons, Iterable | None) or isinstance(epsilons, str):
        raise UsageError(f"epsilons must be a list, such as [{epsilons!r}].")
    return None if epsilons is None else list(epsilons)


def _describe(attack: Attack) -> dict[str, Any]:
    if isinstance(attack, TrainedAttack):
        return {"epsilon": attack.epsilon, "victim": attack.training.get("victim")}
    return {"attack": repr(attack).partition(" object at ")[0].lstrip("<")}


def _names(engine: Engine, image: ImageLayout) -> Findings:
    """The agent, the env and its images, and what tells two envs of one name apart."""
    envs, (*_, base) = engine.envs, layers(engine.envs.single() or engine.envs.env)
    spec, attacked = envs.env.spec, [each.path for each in image.images]
    spared = [path for path in image_paths(envs.observation_space) if path not in attacked]
    stated = {k: x for k, x in (spec.kwargs if spec else {}).items() if k not in _OF_A_VECTOR}
    details = {name: str(getattr(envs, name)) for name in ("observation_space", "action_space")}
    plain = {k: x for k, x in stated.items() if isinstance(x, int | float | str | None)}
    return {
        "env": spec.id if spec else type(base).__name__,
        "victim": engine.testbed.victim.name,
        "attacked": list(map(path_name, attacked)),
        "not_attacked": list(map(path_name, spared)),
        "env_details": {**details, "arguments": plain},
    }


def _versions(device: str) -> dict[str, str]:
    machine = {"python": platform.python_version(), "platform": platform.platform()}
    return run_folder.versions() | machine | {"device": device}
