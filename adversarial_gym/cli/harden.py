"""`adversarial-gym harden`."""

import warnings
from dataclasses import asdict
from pathlib import Path
from typing import Annotated

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.names import find_metric
from adversarial_gym.cli.options import print_result, prints_to_stderr
from adversarial_gym.cli.subject import Subject, with_subject
from adversarial_gym.runtime.errors import HardeningWarning


@with_subject
def harden_command(
    subject: Subject,
    out: options.Out,
    epsilon: options.Epsilon = None,
    area: Annotated[
        float | None, options.fraction("For a patch, its share of the image. Default: 2%.")
    ] = None,
    threat: Annotated[
        str | None,
        typer.Option(
            help="observation, the default, camera, timed, patch, natural, all, or a report."
        ),
    ] = None,
    factor: Annotated[
        list[str] | None,
        typer.Option(help="For natural changes, only these: blur, or exposure=0.7; repeatable."),
    ] = None,
    pictures: options.Pictures = None,
    env_steps: Annotated[
        int | None, typer.Option(help="The most for the training, which stops when it is done.")
    ] = None,
    samples_per_step: Annotated[
        int | None, typer.Option(help="Frames learnt from for each env step. Default: 4 to 16.")
    ] = None,
    network: Annotated[
        str | None,
        typer.Option(
            help="own, to fine-tune a copy of the agent's, or a new one: shallow or deep. "
            "Default: deep unless the scene is still."
        ),
    ] = None,
    episodes: Annotated[
        int | None, typer.Option(help="For the proof's first look at each row.")
    ] = None,
    metric: options.Metric = None,
    export: Annotated[
        Path | None, typer.Option(help="Also write a .pt2 file, which needs only torch.")
    ] = None,
    max_steps: options.MaxSteps = None,
    batch: Annotated[int | None, typer.Option(help="The most envs that play in step.")] = None,
    workers: options.Workers = None,
    run_dir: options.RunDir = None,
    scene: options.Scene = None,
    seed: options.SeedOrStored = None,
    as_json: options.Json = False,
) -> None:
    """Train a student that acts like an agent and is harder to break. Exits with 1 if it fails.

    Example: adversarial-gym harden my_code:make_env --victim my_code:policy --out robust
    """
    from adversarial_gym.hardening.run import harden
    from adversarial_gym.hardening.tuned import NO_EXPORT, check_destination
    from adversarial_gym.hardening.victim import check_export
    from adversarial_gym.runtime.stored_files import check_writable
    from adversarial_gym.victims.victim import Victim

    is_a_file = network == "own" and out.suffix in (".zip", ".pt", ".pth")
    check_writable(out.parent if is_a_file else out, "victim")
    if subject.victim is not None and Path(subject.victim).resolve() == out.resolve():
        raise typer.BadParameter("--out would replace the agent itself. Name another folder.")
    if export is not None and network == "own":
        raise typer.BadParameter(f"--export is for a new network. {NO_EXPORT}")
    if export is not None:
        check_export(export)
    # The proof that it would warn of is printed below.
    with prints_to_stderr(), warnings.catch_warnings(action="ignore", category=HardeningWarning):
        source, agent = subject.find()
        if isinstance(agent, Victim):
            check_destination(agent, out)
        robust = harden(
            source.make_env,
            agent,
            epsilon=epsilon,
            area=area,
            threat=threat,
            factors=options.parse_factors(factor),
            pictures=pictures or None,
            env_steps=env_steps,
            samples_per_step=samples_per_step,
            network=network,
            episodes=episodes,
            metric=find_metric(metric),
            max_steps=max_steps,
            batch=batch,
            workers=workers,
            seed=seed,
            run_dir=options.choose_run_dir(out, run_dir),
            scene=scene,
            **subject.placement,
        )
        saved = robust.save(out)
        if export is not None:
            robust.export(export)
    if saved.suffix in (".pt", ".pth"):
        advice = f"Saved {saved}, a state dict with your network's names."
    else:
        advice = f"Saved {out}. Use it with --victim {out}."
    written = {"out": str(out), "saved": str(saved), "passed": robust.proof.passed}
    print_result(as_json, written | asdict(robust.proof), f"{robust.proof}\n{advice}")
    if not robust.proof.passed:
        raise typer.Exit(1)
