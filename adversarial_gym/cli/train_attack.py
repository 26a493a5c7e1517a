"""The `adversarial-gym train` commands that make an attack."""

import warnings
from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import typer

from adversarial_gym.cli import options, outcomes
from adversarial_gym.cli.names import NamedEnv, find_env, find_victim
from adversarial_gym.cli.options import print_json, prints_to_stderr

app = typer.Typer(
    help="Train an attack, an agent or a world model. Run the same command again to resume.\n\n"
    "Example: adversarial-gym train seba cheetah-run --out my-attack",
    rich_markup_mode=None,
)


@app.command("seba")
def seba_command(
    env: options.Env,
    out: options.Out,
    victim: options.VictimName = None,
    epsilon: options.Epsilon = None,
    preset: Annotated[
        str | None,
        typer.Option(help="default, or paper: its budgets, loss and world model, for a GPU."),
    ] = None,
    env_steps: Annotated[
        int | None, typer.Option(help="The most env steps to spend. Default: 20000.")
    ] = None,
    victim_queries: Annotated[
        int | None, typer.Option(help="The most queries to spend. Default: 5 for each env step.")
    ] = None,
    objective: Annotated[
        str | None,
        typer.Option(
            help="shadow-policy (our extension; the default) or paper (Eq. 3 as printed)."
        ),
    ] = None,
    discriminator: Annotated[
        bool | None, typer.Option(help="Keep the attack less visible, as by default.")
    ] = None,
    world_model: Annotated[
        bool | None, typer.Option(help="Add imagined steps. Default: only in the paper preset.")
    ] = None,
    action_target: options.ActionTarget = None,
    settings: options.Settings = None,
    ray_collectors: Annotated[
        int, typer.Option(help="Collect on Ray, with this many collectors (extra: ray).")
    ] = 0,
    max_steps: options.MaxSteps = None,
    run_dir: options.RunDir = None,
    render_quality: options.RenderQuality = None,
    layout: options.Layout = None,
    key: options.Keys = None,
    pixel_range: options.PixelRange = None,
    threat: options.Threat = None,
    seed: options.SeedOrStored = None,
    device: options.VictimsDevice = None,
    as_json: options.Json = False,
) -> None:
    """Train a SEBA generator against an agent, from its actions alone.

    Example: adversarial-gym train seba my_code:make_env --victim my_code:policy --out my-attack
    """
    from adversarial_gym.adversaries.seba.config import PRESETS, SEBAConfig, stored_config
    from adversarial_gym.adversaries.seba.train import train_seba
    from adversarial_gym.learning.loop import settle
    from adversarial_gym.runtime.arguments import apply_preset, build_settings

    known = settle(options.choose_run_dir(out, run_dir), "seba")
    resumes = preset is None and "rounds" in known
    base = stored_config(known) if resumes else apply_preset(PRESETS, preset or "default")["config"]
    flags = {"discriminator": discriminator, "world_model": world_model}
    values = asdict(base) | {name: flag for name, flag in flags.items() if flag is not None}
    train = partial(
        train_seba,
        preset=preset,
        victim_queries=victim_queries,
        objective=objective,
        target=action_target,
        ray_collectors=ray_collectors,
        config=build_settings(SEBAConfig, values | options.parse_settings(settings)),
    )
    shared: Any = {"env_steps": env_steps, "seed": seed, "device": device, "threat": threat}
    shared |= {"layout": layout, "key": key or None, "pixel_range": pixel_range}
    target = find_env(env, render_quality, max_steps, victim)
    _train_attack("seba", train, target, victim, epsilon, out, run_dir, as_json, shared)


@app.command("clone")
def clone_command(
    env: options.Env,
    out: options.Out,
    victim: options.VictimName = None,
    epsilon: options.Epsilon = None,
    env_steps: Annotated[
        int | None, typer.Option(help="The most env steps to spend. Default: 6000.")
    ] = None,
    victim_queries: Annotated[
        int | None, typer.Option(help="The most queries to spend. Default: 12 for each env step.")
    ] = None,
    action_target: options.ActionTarget = None,
    max_steps: options.MaxSteps = None,
    run_dir: options.RunDir = None,
    render_quality: options.RenderQuality = None,
    layout: options.Layout = None,
    key: options.Keys = None,
    pixel_range: options.PixelRange = None,
    threat: options.Threat = None,
    seed: options.SeedOrStored = None,
    device: options.VictimsDevice = None,
    as_json: options.Json = False,
) -> None:
    """Fit a clone to an agent's actions, through which PGD then attacks it without queries.

    Example: adversarial-gym train clone my_code:make_env --victim my_code:policy --out my-attack
    """
    from adversarial_gym.adversaries.train import train_adversary

    train = partial(train_adversary, "clone", victim_queries=victim_queries, target=action_target)
    shared: Any = {"env_steps": env_steps, "seed": seed, "device": device, "threat": threat}
    shared |= {"layout": layout, "key": key or None, "pixel_range": pixel_range}
    target = find_env(env, render_quality, max_steps, victim)
    _train_attack("clone", train, target, victim, epsilon, out, run_dir, as_json, shared)


@app.command("patch")
def patch_command(
    env: options.Env,
    out: options.Out,
    victim: options.VictimName = None,
    area: Annotated[
        float,
        typer.Option(
            parser=options.parse_epsilon, metavar="PART", help="The most of the image to cover."
        ),
    ] = 0.02,
    place: options.Place = None,
    metric: outcomes.Metric = None,
    victim_queries: Annotated[int, typer.Option(help="The most queries to spend.")] = 50_000,
    max_steps: options.MaxSteps = None,
    render_quality: options.RenderQuality = None,
    layout: options.Layout = None,
    key: Annotated[
        list[str] | None,
        typer.Option(
            help="A camera that sees it; repeatable. Default: the one where it does most."
        ),
    ] = None,
    pixel_range: options.PixelRange = None,
    seed: options.Seed = 0,
    device: options.VictimsDevice = None,
    as_json: options.Json = False,
) -> None:
    """Find one still picture, and a place for it, that makes an agent fail.

    Example: adversarial-gym train patch cheetah-run --area 2% --out my-patch
    """
    from adversarial_gym.adversaries.patch.train import judgement, train_patch
    from adversarial_gym.attacks.patch import PICTURE, PatchAttack
    from adversarial_gym.runtime.errors import AttackWarning
    from adversarial_gym.runtime.stored_files import check_writable

    check_writable(out, PatchAttack.kind)
    # The judgement that it would warn of is printed below.
    with prints_to_stderr(), warnings.catch_warnings(action="ignore", category=AttackWarning):
        target = find_env(env, render_quality, victim=victim)
        patch = train_patch(
            target.make_env,
            find_victim(victim, target, device),
            area,
            place=place,
            metric=outcomes.find_metric(metric),
            victim_queries=victim_queries,
            max_steps=max_steps,
            seed=seed,
            layout=layout,
            key=key or None,
            pixel_range=pixel_range,
            device=device,
        )
    patch.save(out)
    if as_json:
        print_json({"out": str(out), **patch.stored()[0]})
    else:
        print(f"Saved {patch} in {out}, with {PICTURE}. {judgement(patch)}")


def _add_adversary_command(name: str, summary: str) -> None:
    example = f"Example: adversarial-gym train {name} cheetah-run --out my-{name}"

    @app.command(name, help=f"{summary}\n\n{example}")
    def command(
        env: options.Env,
        out: options.Out,
        victim: options.VictimName = None,
        epsilon: options.Epsilon = None,
        env_steps: Annotated[
            int | None, typer.Option(help="The most to spend. Default: 20000.")
        ] = None,
        run_dir: options.RunDir = None,
        render_quality: options.RenderQuality = None,
        layout: options.Layout = None,
        key: options.Keys = None,
        pixel_range: options.PixelRange = None,
        threat: options.Threat = None,
        seed: options.SeedOrStored = None,
        device: options.VictimsDevice = None,
        as_json: options.Json = False,
    ) -> None:
        from adversarial_gym.adversaries.train import train_adversary

        train = partial(train_adversary, name)
        shared: Any = {"env_steps": env_steps, "seed": seed, "device": device, "threat": threat}
        shared |= {"layout": layout, "key": key or None, "pixel_range": pixel_range}
        target = find_env(env, render_quality, victim=victim)
        _train_attack(name, train, target, victim, epsilon, out, run_dir, as_json, shared)


_add_adversary_command("optimal", "Train the OPTIMAL adversary, from the env's rewards alone.")
_add_adversary_command("pa-ad", "Train the PA-AD adversary, which needs the victim's gradients.")


def _train_attack(
    kind: str,
    train: Callable[..., Any],
    target: NamedEnv,
    victim: str | None,
    epsilon: float | None,
    out: Path,
    run_dir: Path | None,
    as_json: bool,
    arguments: dict[str, Any],
) -> None:
    from adversarial_gym.runtime.stored_files import check_writable

    check_writable(out, kind)
    if epsilon is not None:
        arguments = {**arguments, "epsilon": epsilon}
    with prints_to_stderr():
        policy = find_victim(victim, target, arguments["device"])
        run_dir = options.choose_run_dir(out, run_dir)
        attack = train(target.make_env, policy, run_dir=run_dir, **arguments)
    attack.save(out)
    if as_json:
        print_json({"out": str(out), **attack.training})
        return
    returns, spent = attack.training["kept"]["returns"], attack.training["spent"]
    measure = attack.training["kept"]["metric"]
    print(
        f"Saved {out}, after {spent['env_steps']} env steps and {spent['victim_queries']} queries. "
        f"On its training seeds, the {measure} fell from {returns['clean']:.4g} to "
        f"{returns['attacked']:.4g}. Measure it with `adversarial-gym evaluate --attack {out}`."
    )
