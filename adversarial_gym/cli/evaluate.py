"""`adversarial-gym evaluate`."""

import sys
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from adversarial_gym import zoo
from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.cli import options
from adversarial_gym.cli.names import NamedEnv, find_attack, find_metric
from adversarial_gym.cli.options import print_json, print_table, prints_to_stderr
from adversarial_gym.cli.subject import Subject, with_subject
from adversarial_gym.runtime.errors import UsageError

_ANIMATION_TYPES = (".gif", ".png", ".webp")


@with_subject
def evaluate_command(
    subject: Subject,
    attack: Annotated[
        list[str] | None,
        typer.Option(
            help="A name, pgd:objective=hold, module:attribute or a folder; repeatable. "
            "Default: the task's shipped generator."
        ),
    ] = None,
    controls: Annotated[bool, typer.Option(help="Also run the untrained controls.")] = True,
    epsilon: options.Epsilon = None,
    action_target: options.ActionTarget = None,
    episodes: Annotated[int, typer.Option(min=1, help="For each row.")] = 10,
    metric: options.Metric = None,
    max_queries: options.MaxQueries = None,
    max_steps: options.MaxSteps = None,
    batch: options.Batch = None,
    workers: options.Workers = None,
    fid: Annotated[bool, typer.Option("--fid", help="Measure FID (extra: vision).")] = False,
    animation: Annotated[
        Path | None, typer.Option(help="A .gif, .png or .webp file that shows the last attack.")
    ] = None,
    threat: options.Threat = None,
    seed: options.Seed = 0,
    as_json: options.Json = False,
) -> None:
    """Measure an agent's return when clean, under the controls and under attacks.

    Example: adversarial-gym evaluate cheetah-run --attack seba --attack pgd --episodes 3
    """
    from adversarial_gym.attacks.patch import PatchAttack
    from adversarial_gym.evaluation.comparison import compare_attacks
    from adversarial_gym.evaluation.frames import save_animation
    from adversarial_gym.playing.entrance import open_engine
    from adversarial_gym.playing.outcomes import RETURN, Metric
    from adversarial_gym.playing.pool import Pool

    with prints_to_stderr():
        target, agent = subject.find()
        victim = subject.victim or target.task
        attacks = _choose_attacks(attack or [], controls, target)
        if animation and not (attacks and animation.suffix.lower() in _ANIMATION_TYPES):
            raise UsageError(
                f"--animation needs an attack, and a name ending in {_ANIMATION_TYPES}."
            )
        for source, _ in attacks.values():
            if source in zoo.names("seba") and source != victim:
                print(
                    f"Note: the {source} generator was trained against the shipped victim. On "
                    "another agent it is only a transfer attack: see `adversarial-gym train seba`."
                )
        judge = Metric.of(find_metric(metric)) or RETURN
        seeds, threat = range(seed, seed + episodes), threat or "observation"
        limits: dict[str, Any] = {"max_steps": max_steps, "batch": batch}
        with (
            open_engine(
                target.make_env, agent, max_queries=max_queries, **limits, **subject.placement
            ) as engine,
            Pool(engine, workers) as pool,
        ):
            epsilon, played = compare_attacks(
                pool, attacks, seeds, epsilon, threat, action_target, fid, judge
            )

    env, rows = subject.env, [row.summary() for row in played]
    if as_json:
        settings = {"env": env, "victim": victim, "epsilon": epsilon, "threat": threat}
        print_json({**settings, **limits, "results": rows})
    else:
        if attacks and all(isinstance(source, PatchAttack) for source, _ in attacks.values()):
            print(f"{env}, episodes: {episodes}, threat: patch")
        else:
            print(f"{env}, epsilon {epsilon * 255:.3g}/255, episodes: {episodes}, threat: {threat}")
        _print_rows(rows, fid)
    if animation:
        save_animation(animation, played[0].opening, played[-1].opening, played[-1].name)
        print(f"Wrote {animation}", file=sys.stderr)


def _choose_attacks(names: list[str], controls: bool, target: NamedEnv) -> dict[str, Any]:
    """Each row's source and options, by its name. The controls come first."""
    from adversarial_gym.attacks.loading import load_attack
    from adversarial_gym.attacks.patch import PATCH_CONTROLS, PatchAttack

    shipped = target.task in zoo.names("seba")
    if target.attack is not None:
        names = [*names, "seba" if target.attack == target.task else target.attack]
    if shipped and not names:
        names = ["seba"]
    named: Any = {x: target.task if x == "seba" and shipped else find_attack(x) for x in names}
    found = {name: each if isinstance(each, tuple) else (each, {}) for name, each in named.items()}
    loaded = {name: load_attack(source, **options) for name, (source, options) in found.items()}
    patches = {name: each for name, each in loaded.items() if isinstance(each, PatchAttack)}
    is_noise_tested = not patches or len(patches) < len(found)
    untrained: dict[str, Any] = {name: name for name in CONTROLS if is_noise_tested}
    for name, patch in patches.items():
        untrained |= {f"{x} for {name}": patch.control(x) for x in PATCH_CONTROLS}
    first: dict[str, Any] = {name: (each, {}) for name, each in untrained.items() if controls}
    return first | found | {name: (patch, {}) for name, patch in patches.items()}


def _print_rows(rows: list[dict[str, Any]], with_fid: bool) -> None:
    columns = {
        rows[0]["metric"]: [row["mean"] for row in rows],
        "std": [row["std"] for row in rows],
        "largest change /255": [255 * row["linf"] for row in rows],
        "queries/step": [row["queries_per_step"] for row in rows],
        "PSNR": [row["psnr"] for row in rows],
    }
    if any(row["successes"] for row in rows):
        columns = {"% success": [100 * (row["success_rate"] or 0) for row in rows], **columns}
    if with_fid:
        columns["FID"] = [row["fid"] for row in rows]
    if rows[0]["on_target"] is not None:
        columns["% on target"] = [100 * fmean(row["on_target"]) for row in rows]
    cells = [["-" if x is None else f"{x:.2f}" for x in column] for column in columns.values()]
    names = [row["attack"] for row in rows]
    print_table(("attack", *columns), zip(names, *cells, strict=True))
