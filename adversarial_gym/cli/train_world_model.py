"""`adversarial-gym train world-model`."""

from dataclasses import asdict
from typing import Annotated

import typer

from adversarial_gym import zoo
from adversarial_gym.cli import options
from adversarial_gym.cli.output import print_json, prints_to_stderr
from adversarial_gym.cli.targets import find_env, find_victim


def world_model_command(
    env: options.Env,
    out: options.Out,
    victim: Annotated[
        str | None,
        typer.Option(help="Who plays. Default: the task's shipped victim, or else random actions."),
    ] = None,
    env_steps: options.EnvSteps = 20_000,
    preset: Annotated[
        str, typer.Option(help="default, sprites (small objects) or iris (for a GPU).")
    ] = "default",
    settings: options.Settings = None,
    max_steps: options.MaxSteps = None,
    run_dir: options.RunDir = None,
    render_quality: options.RenderQuality = None,
    layout: options.Layout = None,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Learn a world model of an env, for WorldModelEnv.

    Example: adversarial-gym train world-model pong --out my-model
    """
    from adversarial_gym.core.checkpoint import check_writable
    from adversarial_gym.core.settings import build_settings
    from adversarial_gym.world_model.config import WorldModelConfig
    from adversarial_gym.world_model.model import KIND
    from adversarial_gym.world_model.train import train_world_model

    check_writable(out, KIND)
    values = asdict(WorldModelConfig.preset(preset)) | options.parse_settings(settings)
    source = find_env(env, render_quality, max_steps)
    with prints_to_stderr():
        has_player = victim is not None or source.task in zoo.names("victim")
        model = train_world_model(
            source.make_env,
            find_victim(victim, source, device) if has_player else None,
            env_steps=env_steps,
            seed=seed,
            run_dir=options.choose_run_dir(out, run_dir),
            config=build_settings(WorldModelConfig, values),
            layout=layout,
            device=device,
        )
    model.save(out)
    print_json({"out": str(out), **model.training_record}) if as_json else print(f"Saved {out}")
