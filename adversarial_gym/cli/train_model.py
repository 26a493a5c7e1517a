"""The `adversarial-gym train` commands that make an agent or a world model."""

from dataclasses import asdict
from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from adversarial_gym import zoo
from adversarial_gym.cli import options
from adversarial_gym.cli.names import find_env, find_victim
from adversarial_gym.cli.options import print_json, print_result, print_table, prints_to_stderr

app = typer.Typer()


def _add_algorithm_command(name: str, summary: str, task: str) -> None:
    example = f"Example: adversarial-gym train {name} {task} --env-steps 50000 --out my-agent"

    @app.command(name, help=f"{summary}\n\n{example}")
    def command(
        env: options.Env,
        out: options.Out,
        env_steps: options.EnvSteps = 100_000,
        settings: options.Settings = None,
        run_dir: options.RunDir = None,
        render_quality: options.RenderQuality = None,
        layout: options.Layout = None,
        key: Annotated[
            str | None, typer.Option(help="The image to learn from in a Dict observation.")
        ] = None,
        seed: options.Seed = 0,
        device: options.Device = "cpu",
        as_json: options.Json = False,
    ) -> None:
        from adversarial_gym.learning.loop import RunOptions
        from adversarial_gym.recipes.reinforcement.train import train_victim

        with prints_to_stderr():
            training = train_victim(
                name,
                find_env(env, render_quality).make_env,
                {"env_steps": env_steps, **options.parse_settings(settings)},
                out,
                RunOptions(seed, options.choose_run_dir(out, run_dir)),
                device=device,
                layout=layout,
                key=key,
            )
        if as_json:
            print_json({"out": str(out), **training})
            return
        curve = ((str(p["env_steps"]), f"{fmean(p['returns']):.2f}") for p in training["curve"])
        print_table(("env steps", "return"), curve)
        print(f"Saved the best of these to {out}. Use it with --victim {out}.")


_add_algorithm_command("drq-sac", "Train DrQ-SAC from pixels: continuous actions.", "walker-walk")
_add_algorithm_command("rainbow", "Train Rainbow from pixels: discrete actions.", "freeway")


@app.command("victim")
def victim_command(
    recipe: Annotated[Path, typer.Argument(help="A TOML recipe, which also holds the seed.")],
    out: options.Out,
    teacher: Annotated[
        Path | None,
        typer.Option(help="A teacher's weights. Default: train from nothing."),
    ] = None,
    run_dir: options.RunDir = None,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Build a victim from its recipe.

    Example: adversarial-gym train victim agents/cheetah-run/victim.toml --out my-victim
    """
    from adversarial_gym.recipes.recipe import read_recipe

    with prints_to_stderr():
        run_dir = options.choose_run_dir(out, run_dir)
        read_recipe(recipe).build(out, run_dir, teacher, recipe.parent, device)
    print_result(as_json, {"out": str(out)}, f"Saved {out}")


@app.command("world-model")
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
    from adversarial_gym.runtime.arguments import build_settings
    from adversarial_gym.runtime.stored_files import check_writable
    from adversarial_gym.world_model.config import WorldModelConfig
    from adversarial_gym.world_model.model import KIND
    from adversarial_gym.world_model.train import train_world_model

    check_writable(out, KIND)
    values = asdict(WorldModelConfig.preset(preset)) | options.parse_settings(settings)
    source = find_env(env, render_quality, victim)
    with prints_to_stderr():
        has_player = victim is not None or source.task in zoo.names("victim")
        player = find_victim(victim, source, device) if has_player else None
        model = train_world_model(
            source.cut_short(max_steps, player),
            player,
            env_steps=env_steps,
            seed=seed,
            run_dir=options.choose_run_dir(out, run_dir),
            config=build_settings(WorldModelConfig, values),
            layout=layout,
            device=device,
        )
    model.save(out)
    print_result(as_json, {"out": str(out), **model.training_record}, f"Saved {out}")
