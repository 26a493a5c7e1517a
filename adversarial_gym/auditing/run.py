"""`audit`: from an env factory and an agent to a report."""

import json
import math
import shutil
import sys
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import torch

from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing import origin, run_folder
from adversarial_gym.auditing.audits import AttackAudit, Audit
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.following import follow
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.natural import NaturalAudit
from adversarial_gym.auditing.scheduler import Scheduler
from adversarial_gym.auditing.settings import Settings, check_attacks, sort_attacks
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.outcomes import RETURN, Episode, Metric
from adversarial_gym.playing.pool import Pool
from adversarial_gym.reporting.gate import Gate, gates_for
from adversarial_gym.reporting.report import Report
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.deadline import OutOfTime, deadline
from adversarial_gym.runtime.errors import BudgetExceededError, UsageError
from adversarial_gym.runtime.stored_files import PathLike, to_json
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.threats.linf import require_change
from adversarial_gym.threats.registry import threat_class

_OF_THE_TESTBED = ("layout", "key", "pixel_range", "max_steps", "seed")
_UNFINISHED = "unfinished-report"  # within the run folder
_STOPS = {
    OutOfTime: "time_limit",
    BudgetExceededError: "max_queries",
    KeyboardInterrupt: "interrupt",
}


class AuditInterrupted(KeyboardInterrupt):
    """Ctrl-C, with the `report` of what was known by then."""

    def __init__(self, report: Report) -> None:
        super().__init__()
        self.report = report


@torch.inference_mode(False)
def audit(
    make_env: Callable[[], Any],
    policy: Any,
    *,
    threat: str | None = None,
    metric: str | Callable[[Episode], float] | None = None,
    threshold: float | None = None,
    fail_under: float | Mapping[str, float] | None = None,
    at: Any = None,
    time_limit: float | None = None,
    max_queries: int | None = None,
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
    scene: Any = None,
    device: str | None = None,
    progress: bool = True,
) -> Report:
    """Bracket the smallest change to its pixels that takes the agent below a threshold.

    Args:
        threat: `"observation"` (the default), `"camera"` or `"natural"`.
        metric: `"success"`, `"return"`, `"cost"`, or a function of an episode, of which more is
            better. By default it is success where the env reports it, and otherwise the return.
        threshold: The mean at which the agent breaks. By default it lies half way to what the agent
            would get without its eyes.
        fail_under: A gate, which is played until it is decided: a least mean of the stated metric
            or else of the return, or a dict such as `{"success": 0.9}`. `report.passes()` answers.
        at: Where that gate holds: an ε, a dict of natural changes, or a list of either.
        time_limit: Seconds, after which the report holds what is known, and is marked unfinished.
        max_queries: The most observations that the agent may be sent, for any purpose.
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
        scene: Where the env's MuJoCo model is, as for `NaturalShiftWrapper`.
        ray: Run the workers as Ray actors.
    """
    end = _end_after(time_limit)
    named, given = sort_attacks(attacks, trained)
    judge = Metric.of(metric)
    stated: dict[str, Any] = {"threat": threat, "preset": preset, "epsilons": _listed(epsilons)}
    stated |= {"metric": judge and judge.name, "threshold": threshold}
    stated |= {"attacks": named, "episodes": episodes, "env_steps": env_steps, "budget": budget}
    stated |= {"seed": seed, "max_steps": max_steps, "fid": fid, "factors": factors}
    stated |= {"layout": layout, "key": key, "pixel_range": pixel_range}
    stated = {name: value for name, value in stated.items() if value is not None}
    gates = partial(gates_for, fail_under, at, is_stated=judge is not None)
    stated |= _reaching(asked := gates(judge or RETURN), stated)
    stored = run_folder.unfinished_settings(run_dir)
    stored = {} if asked else stored  # a gate says all that it is about
    if stored.get("preset") != stated.get("preset", stored.get("preset")):  # it sets these anew
        stored = {k: v for k, v in stored.items() if k not in ("episodes", "env_steps")}
    settings = Settings.of(**stored | stated, given={k: _describe(v) for k, v in given.items()})
    judge, kind = judge or Metric.of(settings.metric), threat_class(settings.threat)
    placement = {name: getattr(settings, name) for name in _OF_THE_TESTBED}
    placement |= {"batch": batch, "device": device, "max_queries": max_queries, "scene": scene}
    search: Audit | None = None
    try:
        with ExitStack() as stack:
            engine = stack.enter_context(open_engine(make_env, policy, examines=True, **placement))
            victim, actions = engine.testbed.victim, engine.envs.action_space
            bound, access = engine.testbed.threat(kind, engine.envs), victim.access(actions)
            left = math.inf if victim.queries is None else victim.queries.remaining
            context = Context(
                settings,
                bound,
                given,
                access,
                actions,
                engine.starts,
                judge,
                left,
                victim.cadence.steps,
            )
            context, begin = (_for_attacks if kind.chosen else _for_changes)(context, engine, asked)
            about = origin.describe(engine, context, stated, stored)
            pool = Pool(engine, workers, ray)
            log = stack.enter_context(run_folder.open_run(run_dir, context, engine, progress))
            stack.enter_context(pool)
            if workers == 0:  # as in a worker: sums round differently on more threads
                torch.set_num_threads(1)
            search = begin(Evidence(context))
            with deadline(end):
                follow(search, gates, Scheduler(context, pool, log, ray), progress)
    except tuple(_STOPS) as stop:
        if search is None:
            raise
        reason = next(name for each, name in _STOPS.items() if isinstance(stop, each))
        report = _report(search, about, gates, reason)
        if run_dir is not None:
            report.save(Path(run_dir, _UNFINISHED))
        if not isinstance(stop, KeyboardInterrupt):
            return report
        print(*[report] * progress, file=sys.stderr, end="\n" * progress)
        raise AuditInterrupted(report) from None
    if run_dir is not None:  # that of an earlier stop is out of date
        shutil.rmtree(Path(run_dir, _UNFINISHED), ignore_errors=True)
    return _report(search, about, gates, None)


def _report(
    search: Audit,
    about: dict[str, Any],
    gates: Callable[[Metric], list[Gate]],
    unfinished: str | None,
) -> Report:
    search.evidence.reconsider()
    asked = gates(search.evidence.metric)
    found = about | search.findings(search.rows()) | {"why": search.why, "unfinished": unfinished}
    found = json.loads(to_json(found | {"gates": [gate._asdict() for gate in asked]}))
    for gate, stored in zip(asked, found["gates"], strict=True):
        stored["why_not"] = gate.rule(found).reason
    return Report(found, search.pictures)


def _end_after(seconds: float | None) -> float | None:
    if not (seconds is None or (isinstance(seconds, Real) and 0 < seconds < math.inf)):
        raise UsageError(f"time_limit is in seconds, and above 0, not {seconds!r}.")
    return None if seconds is None else time.monotonic() + seconds


def _reaching(gates: Sequence[Gate], stated: Mapping[str, Any]) -> dict[str, Any]:
    """The ladders, with the gates' strengths or factors added where they lack them."""
    kind, places = threat_class(stated.get("threat", "observation")), [x.strengths for x in gates]
    if any((name == "epsilon") != kind.chosen for each in places for name in each):
        raise UsageError(
            "at takes an ε for an attack, or for a natural audit a dict such as "
            f'{{"exposure": 0.7}}, not {places}.'
        )
    if kind.chosen:
        ladder = list(stated.get("epsilons") or kind.usual)
        wanted = (each["epsilon"] for each in places if each)
        new = [
            x for x in wanted if not any(isinstance(x, Real) and math.isclose(x, y) for y in ladder)
        ]
        return {"epsilons": ladder + new} if new else {}
    factors, new_factors = stated.get("factors") or {}, dict[str, list[Any]]()
    for name, strength in (pair for each in places for pair in each.items()):
        if name not in factors:
            new_factors.setdefault(name, []).append(strength)
    own = factors if isinstance(factors, Mapping) else dict.fromkeys(factors)
    return {"factors": {**own, **new_factors}} if new_factors else {}


def _for_attacks(
    context: Context, engine: Engine, gates: Sequence[Gate]
) -> tuple[Context, Callable[[Evidence], Audit]]:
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
    return replace(context, settings=settings), AttackAudit


def _for_changes(
    context: Context, engine: Engine, gates: Sequence[Gate]
) -> tuple[Context, Callable[[Evidence], Audit]]:
    settings, env = context.settings, engine.envs.single()
    if context.given or settings.attacks or settings.epsilons or settings.fid or settings.thorough:
        raise UsageError("A natural audit takes factors, and no attacks, epsilons, fid or preset.")
    threat: Any = context.threat
    for gate in gates:
        threat.check(gate.strengths)
    ladders, left_out = threat.ladders(settings.factors), {}
    for name, strengths in ladders:
        if settings.factors is not None:
            threat.require_scene([(name, strengths[0])], env)
        elif threat.factors[name].restyle and not threat.has_scene(env):
            left_out[name] = "the env has no MuJoCo scene"
    ladders = [each for each in ladders if each.name not in left_out]
    return context, partial(NaturalAudit, ladders=ladders, left_out=left_out)


def _listed(epsilons: Any) -> list[float] | None:
    if not isinstance(epsilons, Iterable | None) or isinstance(epsilons, str):
        raise UsageError(f"epsilons must be a list, such as [{epsilons!r}].")
    return None if epsilons is None else list(epsilons)


def _describe(attack: Attack) -> dict[str, Any]:
    if isinstance(attack, TrainedAttack):
        return {"epsilon": attack.epsilon, "victim": attack.training.get("victim")}
    return {"attack": repr(attack).partition(" object at ")[0].lstrip("<")}
