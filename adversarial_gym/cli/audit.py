"""`adversarial-gym audit`."""

import math
import shlex
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.names import find_attack, find_env, find_victim
from adversarial_gym.cli.options import print_json, prints_to_stderr


def audit_command(
    context: typer.Context,
    env: options.Env,
    victim: options.VictimName = None,
    out: Annotated[Path, typer.Option(help="For report.html and report.json.")] = Path("report"),
    preset: Annotated[str | None, typer.Option(help="quick, the default, or thorough.")] = None,
    threat: Annotated[
        str | None, typer.Option(help="observation, the default, camera or natural.")
    ] = None,
    epsilon: Annotated[
        list[float] | None,
        typer.Option(
            parser=options.parse_epsilon,
            metavar="FRACTION",
            help="Repeatable. Default: 1/255, 2/255, 4/255 and 8/255.",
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
    fail_under: Annotated[
        float | None,
        typer.Option(help="Exit with 1 if a mean return is lower, or the evidence is missing."),
    ] = None,
    at: Annotated[
        list[str] | None,
        typer.Option(
            metavar="FRACTION|FACTOR=STRENGTH",
            help="For --fail-under: an epsilon, by default the largest. For a natural audit, a "
            "strength such as exposure=0.7; repeatable.",
        ),
    ] = None,
    workers: options.Workers = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run the jobs on Ray (extra: ray).")] = False,
    run_dir: options.RunDir = None,
    render_quality: options.RenderQuality = None,
    layout: options.Layout = None,
    key: options.Keys = None,
    pixel_range: options.PixelRange = None,
    seed: options.SeedOrStored = None,
    device: options.VictimsDevice = None,
    as_json: options.Json = False,
) -> None:
    """Find how small a change to its pixels makes an agent fail, and write a report.

    Example: adversarial-gym audit my_code:make_env --victim my_code:policy --out report
    """
    from adversarial_gym.auditing.run import audit
    from adversarial_gym.reporting.report import KIND, PAGE
    from adversarial_gym.runtime.stored_files import check_writable
    from adversarial_gym.threats.registry import threat_class

    check_writable(out, KIND)
    if at and fail_under is None:
        raise typer.BadParameter("--at needs --fail-under.")
    gates = list(map(_parse_gate, at or ())) or [{}]
    for bound in (gate["epsilon"] for gate in gates if "epsilon" in gate):
        ladder = epsilon or threat_class(threat or "observation").usual
        if not any(math.isclose(bound, each) for each in ladder):
            epsilon = [*ladder, bound]
    factors = options.parse_factors([*(factor or ()), *(each for each in at or () if "=" in each)])
    with prints_to_stderr():
        source = find_env(env, render_quality, victim=victim)
        report = audit(
            source.make_env,
            find_victim(victim, source, device),
            preset=preset,
            threat=threat,
            epsilons=epsilon or None,
            attacks=list(map(find_attack, attack)) if attack else None,
            trained=trained or (),
            factors=factors,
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
            layout=layout,
            key=key or None,
            pixel_range=pixel_range,
            device=device,
        )
    report.findings.update(command=shlex.join(context.obj), victim=victim or source.task or env)
    report.save(out)
    print_json(report.findings) if as_json else print(f"{report}\nSee {out / PAGE}")
    for gate in gates:
        if fail_under is not None and (reason := report.why_not(fail_under, **gate)):
            message = f"adversarial-gym: --fail-under {fail_under:g} is not met: {reason}."
            print(message, file=sys.stderr)
            raise typer.Exit(1)


def _parse_gate(text: str) -> dict[str, Any]:
    name, stated, strength = text.partition("=")
    return (
        {name.strip(): options.parse_value(strength)}
        if stated
        else {"epsilon": options.parse_epsilon(text)}
    )
