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
from adversarial_gym.auditing import origin, parts, run_folder
from adversarial_gym.auditing.audits import Audit
from adversarial_gym.auditing.following import follow
from adversarial_gym.auditing.jobs import Context, Outcome
from adversarial_gym.auditing.scheduler import Scheduler
from adversarial_gym.auditing.settings import Settings, sort_attacks
from adversarial_gym.auditing.trials import Job
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.outcomes import RETURN, Episode, Metric
from adversarial_gym.playing.pool import Pool
from adversarial_gym.reporting.combined import combine
from adversarial_gym.reporting.gate import Gate, for_threat, gates_for
from adversarial_gym.reporting.report import Report
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.deadline import OutOfTime, deadline
from adversarial_gym.runtime.errors import BudgetExceededError, UsageError
from adversarial_gym.runtime.stored_files import PathLike, to_json
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.threats.natural.pictures import Pictures, find_pictures
from adversarial_gym.threats.registry import ALL, ALL_THREATS, THREATS, threat_class

_OF_THE_TESTBED = ("layout", "key", "pixel_range", "max_steps", "seed", "pictures")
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
    areas: Sequence[float] | None = None,
    place: tuple[int, int] | None = None,
    shares: Sequence[float] | None = None,
    factors: Sequence[str] | Mapping[str, Any] | None = None,
    pictures: Pictures = None,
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
        make_env: Builds the env as the agent sees it: a single env, or a batched one.
        policy: The agent: a function from an observation to an action, a model, or a `Victim`.
        threat: `"observation"` (the default), `"camera"`, `"patch"`, `"timed"`, `"natural"`, or
            `"all"` for one report on all but the camera.
        metric: `"success"`, `"return"`, `"cost"`, or a function of an episode, of which more is
            better. By default it is success where the env reports it, and otherwise the return.
        threshold: The mean at which the agent breaks. By default it lies half way to what the agent
            would get without its eyes.
        fail_under: A gate, which is played until it is decided: a least mean of the stated metric
            or else of the return, or a dict such as `{"success": 0.9}`. `report.passes()` answers.
        at: Where that gate holds: a strength, a dict of them by name, or a list of either.
        time_limit: Seconds, after which the report holds what is known, and is marked unfinished.
        max_queries: The most observations that the agent may be sent, for any purpose.
        preset: `"quick"`, the default, searches. `"thorough"` first plays every attack at every ε.
        epsilons: By default 1, 2, 4 and 8/255, and then 16 and 32/255 if nothing breaks. A
            timed audit is at one, by default 8/255.
        attacks: Names, `Attack`s, folders or `(name, options)`. By default the audit chooses. The
            controls always run.
        trained: Attacks that you have trained already, each in place of a training of its kind.
        areas: For a patch, the shares of the image to try. By default from 0.25% to 8%.
        place: For a patch, its top row and left column. By default it is searched for.
        shares: For a timed attack, the shares of the steps to try. By default from 1% to all.
        factors: For the natural threat, the names of some, or a dict of the strengths to try.
        pictures: Files or a folder, for the natural threat's distractors and textures.
        episodes: For the first look at each attack. Confirming one adds as many as it needs.
        env_steps: For each training.
        budget: Multiplies the work that the audit may spend.
        max_steps: Cuts each episode off after this many steps.
        batch: The most episodes that one process plays in step.
        fid: Also measure how visible each attack is, by FID. It needs the `vision` extra.
        seed: That of the first episode.
        run_dir: Where each job is saved. An interrupted audit resumes, with the settings there.
        workers: The most processes, by default the cores up to 8. With 0, all runs in this one.
        scene: Where the env's MuJoCo model is, as for `NaturalShiftWrapper`.
        ray: Run the workers as Ray actors.
        layout: With `key`, `pixel_range` and `device`, as for `AdversarialObservationWrapper`.
        progress: Whether to show how far it has got.
    """
    end = _end_after(time_limit)
    require_choice([*THREATS, ALL], threat=threat or "observation")
    named, given = sort_attacks(attacks, trained)
    judge = Metric.of(metric)
    ladders = {"epsilons": epsilons, "areas": areas, "shares": shares}
    stated: dict[str, Any] = {"threat": threat, "preset": preset}
    stated |= {name: _listed(name, values) for name, values in ladders.items()}
    stated |= {"place": place, "pictures": find_pictures(pictures) or None}
    stated |= {"metric": judge and judge.name, "threshold": threshold}
    stated |= {"attacks": named, "episodes": episodes, "env_steps": env_steps, "budget": budget}
    stated |= {"seed": seed, "max_steps": max_steps, "fid": fid, "factors": factors}
    stated |= {"layout": layout, "key": key, "pixel_range": pixel_range}
    stated = {name: value for name, value in stated.items() if value is not None}
    argument = threat_class(parts.threats_in(threat or "observation")[0]).argument
    gates = partial(gates_for, fail_under, at, argument=argument, is_stated=judge is not None)
    stated |= parts.reaching(asked := gates(judge or RETURN), stated)
    stored = run_folder.unfinished_settings(run_dir)
    stored = {} if asked else stored  # a gate says all that it is about
    if stored.get("preset") != stated.get("preset", stored.get("preset")):  # it sets these anew
        stored = {k: v for k, v in stored.items() if k not in ("episodes", "env_steps")}
    settings = Settings.of(**stored | stated, given={k: _describe(v) for k, v in given.items()})
    judge = judge or Metric.of(settings.metric)
    own = {name: parts.settings_for(name, settings) for name in parts.threats_in(settings.threat)}
    placement = {name: getattr(settings, name) for name in _OF_THE_TESTBED}
    placement |= {"batch": batch, "device": device, "max_queries": max_queries, "scene": scene}
    call, audits = origin.describe_call(settings, stated, stored), dict[str, Audit]()

    def gates_of(name: str, metric: Metric) -> list[Gate]:
        return for_threat(gates(metric), name) if settings.threat == ALL else gates(metric)

    def report_of(unfinished: str | None) -> Report:
        reports = {
            name: _report(each, abouts[name], partial(gates_of, name), unfinished)
            for name, each in audits.items()
        }
        if settings.threat != ALL:
            return reports[settings.threat]
        about = abouts[ALL_THREATS[0]] | call
        metric = audits[ALL_THREATS[0]].evidence.metric
        return combine(reports, about | {"work": {"spent": _spent(audits)}}, gates(metric))

    try:
        with ExitStack() as stack:
            engine = stack.enter_context(open_engine(make_env, policy, examines=True, **placement))
            prepared = {
                name: parts.prepare(
                    _context(engine, each, given if each.given else {}, judge, settings.threat),
                    engine,
                    gates_of(name, judge or RETURN),
                )
                for name, each in own.items()
            }
            contexts = [each.evidence.context for each in prepared.values()]
            abouts = {x.settings.threat: call | origin.describe(engine, x) for x in contexts}
            pool, shared = Pool(engine, workers, ray), dict[Job, Outcome]()
            log = stack.enter_context(
                run_folder.open_run(run_dir, settings, contexts, engine, progress)
            )
            stack.enter_context(pool)
            if workers == 0:  # as in a worker: sums round differently on more threads
                torch.set_num_threads(1)
            audits |= prepared  # from here on, a stop has a report
            with deadline(end):
                for name, each in audits.items():
                    scheduler = Scheduler(each.evidence.context, pool, log.of(name), ray, shared)
                    follow(each, partial(gates_of, name), scheduler, progress)
    except tuple(_STOPS) as stop:
        if not audits:
            raise
        reason = next(name for each, name in _STOPS.items() if isinstance(stop, each))
        report = report_of(reason)
        if run_dir is not None:
            report.save(Path(run_dir, _UNFINISHED))
        if not isinstance(stop, KeyboardInterrupt):
            return report
        if progress:
            print(report, file=sys.stderr)
        raise AuditInterrupted(report) from None
    if run_dir is not None:  # that of an earlier stop is out of date
        shutil.rmtree(Path(run_dir, _UNFINISHED), ignore_errors=True)
    return report_of(None)


def _context(
    engine: Engine,
    settings: Settings,
    given: Mapping[str, Attack],
    metric: Metric | None,
    asked: str,
) -> Context:
    testbed, actions, kind = engine.testbed, engine.envs.action_space, threat_class(settings.threat)
    victim = testbed.victim
    if asked == ALL and kind.chosen:  # the scene is for the natural threat
        testbed = replace(testbed, scene=None)
    return Context(
        settings,
        testbed.threat(kind, engine.envs),
        given,
        victim.access(actions),
        actions,
        engine.starts,
        metric,
        math.inf if victim.queries is None else victim.queries.remaining,
        victim.cadence.steps,
    )


def _spent(audits: Mapping[str, Audit]) -> dict[str, int]:
    """What several threats share is counted once."""
    results = {
        job if job.is_shared else (name, job): outcome[0]
        for name, each in audits.items()
        for job, outcome in each.evidence.outcomes.items()
    }
    return {k: sum(x[k] for x in results.values()) for k in ("env_steps", "victim_queries")}


def _report(
    audit: Audit,
    about: dict[str, Any],
    gates: Callable[[Metric], list[Gate]],
    unfinished: str | None,
) -> Report:
    audit.evidence.reconsider()
    asked, unfinished = gates(audit.evidence.metric), None if audit.is_finished else unfinished
    found = about | audit.findings(audit.rows()) | {"why": audit.why, "unfinished": unfinished}
    found = json.loads(to_json(found | {"gates": [gate._asdict() for gate in asked]}))
    for gate, stored in zip(asked, found["gates"], strict=True):
        stored["why_not"] = gate.rule(found).reason
    return Report(found, audit.pictures)


def _end_after(seconds: float | None) -> float | None:
    if not (seconds is None or (isinstance(seconds, Real) and 0 < seconds < math.inf)):
        raise UsageError(f"time_limit is in seconds, and above 0, not {seconds!r}.")
    return None if seconds is None else time.monotonic() + seconds


def _listed(name: str, values: Any) -> list[float] | None:
    if not isinstance(values, Iterable | None) or isinstance(values, str):
        raise UsageError(f"{name} must be a list, such as [{values!r}].")
    return None if values is None else list(values)


def _describe(attack: Attack) -> dict[str, Any]:
    if isinstance(attack, TrainedAttack):
        return {"epsilon": attack.epsilon, "victim": attack.training.get("victim")}
    return {"attack": repr(attack).partition(" object at ")[0].lstrip("<")}
