"""`adversarial-gym audit`."""

import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.names import find_env, find_victim
from adversarial_gym.cli.options import print_json, prints_to_stderr


def audit_command(
    context: typer.Context,
    env: options.Env,
    victim: options.VictimName = None,
    out: Annotated[Path, typer.Option(help="For report.html and report.json.")] = Path("report"),
    preset: Annotated[str, typer.Option(help="quick or thorough.")] = "quick",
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
        typer.Option(help="Only these, and the controls. Default: all that apply."),
    ] = None,
    trained: Annotated[
        list[str] | None,
        typer.Option(help="A trained attack, in place of training that kind; repeatable."),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(help="For each row. Default: the preset's.")
    ] = None,
    env_steps: Annotated[int | None, typer.Option(help="For each training. Likewise.")] = None,
    max_steps: options.MaxSteps = None,
    batch: options.Batch = 1,
    fid: options.Fid = False,
    fail_under: Annotated[
        float | None,
        typer.Option(help="Exit with 1 if any mean return is lower, or an attack could not run."),
    ] = None,
    workers: Annotated[
        int | None, typer.Option(help="Processes. Default: the cores, up to 8.")
    ] = None,
    ray: Annotated[bool, typer.Option("--ray", help="Run the jobs on Ray (extra: ray).")] = False,
    run_dir: options.RunDir = None,
    render_quality: options.RenderQuality = None,
    layout: options.Layout = None,
    key: options.Key = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Find how small a change to its pixels makes an agent fail, and write a report.

    Example: adversarial-gym audit my_code:make_env --victim my_code:policy --out report
    """
    from adversarial_gym.auditing.plan import EPSILONS
    from adversarial_gym.auditing.report import KIND, PAGE
    from adversarial_gym.auditing.run import audit
    from adversarial_gym.runtime.stored_files import check_writable

    check_writable(out, KIND)
    with prints_to_stderr():
        source = find_env(env, render_quality)
        report = audit(
            source.make_env,
            find_victim(victim, source, device),
            preset=preset,
            epsilons=epsilon or EPSILONS,
            attacks=attack or None,
            trained=trained or (),
            episodes=episodes,
            env_steps=env_steps,
            max_steps=max_steps,
            batch=batch,
            fid=fid,
            seed=seed,
            run_dir=options.choose_run_dir(out, run_dir),
            workers=workers,
            ray=ray,
            layout=layout,
            key=key,
            device=device,
        )
    report.findings.update(command=shlex.join(context.obj), victim=victim or source.task)
    report.save(out)
    print_json(report.findings) if as_json else print(f"{report}\nSee {out / PAGE}")
    if fail_under is not None and not report.passes(fail_under):
        failures = len(report.findings["failures"])
        message = f"the worst return is {report.worst_return:.4g}, and {failures} attacks failed"
        print(
            f"adversarial-gym: --fail-under {fail_under:g} is not met: {message}.", file=sys.stderr
        )
        raise typer.Exit(1)
