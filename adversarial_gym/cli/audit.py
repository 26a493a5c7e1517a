"""`adversarial-gym audit`."""

import shlex
import sys
from itertools import product
from pathlib import Path
from typing import Annotated, Any

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.names import find_attack, find_metric
from adversarial_gym.cli.options import print_result, prints_to_stderr
from adversarial_gym.cli.subject import Subject, with_subject

_INTERRUPTED = 130  # the shell's status for Ctrl-C


@with_subject
def audit_command(
    subject: Subject,
    context: typer.Context,
    out: Annotated[Path, typer.Option(help="For report.html and report.json.")] = Path("report"),
    preset: Annotated[str | None, typer.Option(help="quick, the default, or thorough.")] = None,
    threat: Annotated[
        str | None,
        typer.Option(help="observation, the default, camera, patch, timed, natural or all."),
    ] = None,
    epsilon: Annotated[
        list[float] | None, options.fraction("Repeatable. Default: 1/255, 2/255, 4/255 and 8/255.")
    ] = None,
    area: Annotated[
        list[float] | None,
        options.fraction(
            "Of the image, for a patch; repeatable. Default: from 0.25% to 8%.", "PART"
        ),
    ] = None,
    place: options.Place = None,
    share: Annotated[
        list[float] | None,
        options.fraction(
            "Of the steps, for a timed attack; repeatable. Default: from 1% to all.", "PART"
        ),
    ] = None,
    attack: Annotated[
        list[str] | None,
        typer.Option(
            help="Only these, and the controls: a name, name:option=value, a folder or "
            "module:attribute. Default: the audit chooses."
        ),
    ] = None,
    factor: Annotated[
        list[str] | None,
        typer.Option(help="For a natural audit, only these: blur, or exposure=0.7; repeatable."),
    ] = None,
    pictures: options.Pictures = None,
    trained: Annotated[
        list[str] | None,
        typer.Option(help="A trained attack, in place of training that kind; repeatable."),
    ] = None,
    episodes: Annotated[int | None, typer.Option(help="For the first look at each attack.")] = None,
    env_steps: Annotated[int | None, typer.Option(help="For each training.")] = None,
    budget: Annotated[
        float | None, typer.Option(help="Multiplies the work that the audit may spend.")
    ] = None,
    max_steps: options.MaxSteps = None,
    batch: options.Batch = None,
    fid: Annotated[bool | None, typer.Option("--fid", help="Measure FID (extra: vision).")] = None,
    metric: options.Metric = None,
    threshold: Annotated[
        float | None,
        typer.Option(help="The mean at which the agent breaks. Default: half way down."),
    ] = None,
    fail_under: Annotated[
        list[str] | None,
        typer.Option(
            metavar="NUMBER|OUTCOME=NUMBER",
            help="Exit with 1 unless the mean is confirmed to be at least this: of --metric or "
            "else of the return, or such as success=0.9.",
        ),
    ] = None,
    at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FRACTION|FACTOR=STRENGTH",
            help="For --fail-under: a strength, by default the largest, or one by name, such as "
            "area=1% or exposure=0.7. Several natural factors apply together.",
        ),
    ] = None,
    time_limit: Annotated[
        float | None, typer.Option(help="Seconds, after which it reports what is known.")
    ] = None,
    max_queries: options.MaxQueries = None,
    workers: options.Workers = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run the jobs on Ray (extra: ray).")] = False,
    run_dir: options.RunDir = None,
    scene: options.Scene = None,
    seed: options.SeedOrStored = None,
    as_json: options.Json = False,
) -> None:
    """Find how small a change to its pixels makes an agent fail, and write a report.

    Example: adversarial-gym audit my_code:make_env --victim my_code:policy --out report
    """
    from adversarial_gym.auditing.run import AuditInterrupted, audit
    from adversarial_gym.reporting.report import KIND, PAGE
    from adversarial_gym.runtime.stored_files import check_writable

    check_writable(out, KIND)
    if at and not fail_under:
        raise typer.BadParameter("--at needs --fail-under.")
    with prints_to_stderr():
        source, agent = subject.find()
        try:
            report = audit(
                source.make_env,
                agent,
                metric=find_metric(metric),
                threshold=threshold,
                fail_under=_parse_bars(fail_under),
                at=_parse_strengths(at, threat),
                time_limit=time_limit,
                max_queries=max_queries,
                preset=preset,
                threat=threat,
                epsilons=epsilon or None,
                attacks=list(map(find_attack, attack)) if attack else None,
                trained=trained or (),
                areas=area or None,
                place=place,
                shares=share or None,
                factors=options.parse_factors(factor),
                pictures=pictures or None,
                episodes=episodes,
                env_steps=env_steps,
                budget=budget,
                max_steps=max_steps,
                batch=batch,
                fid=fid,
                seed=seed,
                run_dir=options.choose_run_dir(out, run_dir),
                workers=workers,
                ray=ray,
                scene=scene,
                **subject.placement,
            )
        except AuditInterrupted as stop:
            report = stop.report
    victim = subject.victim or source.task or subject.env
    report.findings.update(command=shlex.join(context.obj), victim=victim)
    report.save(out)
    interrupted = report.findings["unfinished"] == "interrupt"
    summary = "" if interrupted else f"{report}\n"  # an interrupted audit has printed its own
    print_result(as_json, report.findings, f"{summary}See {out / PAGE}")
    if interrupted:
        raise typer.Exit(_INTERRUPTED)
    if fail_under and (reason := report.why_not()):
        bars = " ".join(fail_under)
        print(f"adversarial-gym: --fail-under {bars} is not met: {reason}.", file=sys.stderr)
        raise typer.Exit(1)


def _parse_bars(entries: list[str] | None) -> Any:
    pairs = [each.rpartition("=") for each in entries or ()]
    try:
        bars = {name.strip(): float(bar) for name, _, bar in pairs}
    except ValueError as error:
        raise typer.BadParameter(f"--fail-under takes numbers, not {entries}.") from error
    if len(bars) < len(pairs) or ("" in bars and len(bars) > 1):
        raise typer.BadParameter(
            "Give each of several bars a name of its own, as in --fail-under success=0.9 "
            "--fail-under cost=5. The names are return, success, cost and outcome."
        )
    return bars.get("", bars or None)


def _parse_strengths(entries: list[str] | None, threat: str | None) -> list[dict[str, Any]] | None:
    """A gate for each way of taking one strength of each name."""
    from adversarial_gym.threats.registry import THREATS, threat_with

    usual = THREATS.get(threat or "", THREATS["observation"]).argument
    strengths: dict[str, list[Any]] = {}
    for name, _, text in (each.rpartition("=") for each in entries or ()):
        if not name.strip() and ("%" if usual == "epsilon" else "/255") in text:
            raise typer.BadParameter(
                f"--at {text} would be the {usual} here. Name what it is, such as area=1%, "
                "share=5% or epsilon=2/255."
            )
        name = name.strip() or usual
        parse = options.parse_value if threat_with(name) == "natural" else options.parse_fraction
        strengths.setdefault(name, []).append(parse(text))
    choices = product(*strengths.values())
    return [dict(zip(strengths, each, strict=True)) for each in choices] if strengths else None
