"""The `adversarial-gym train` commands that make an agent."""

from pathlib import Path
from statistics import fmean
from typing import Annotated

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.output import print_json, print_table, prints_to_stderr
from adversarial_gym.cli.targets import find_env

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
        key: options.Key = None,
        seed: options.Seed = 0,
        device: options.Device = "cpu",
        as_json: options.Json = False,
    ) -> None:
        from adversarial_gym.agents.victims.reinforcement.train import train_victim

        with prints_to_stderr():
            training = train_victim(
                name,
                find_env(env, render_quality).make_env,
                {"env_steps": env_steps, **options.parse_settings(settings)},
                out,
                run_dir=options.choose_run_dir(out, run_dir),
                seed=seed,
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
    as_json: options.Json = False,
) -> None:
    """Rebuild a victim from its recipe, on the CPU.

    Example: adversarial-gym train victim agents/cheetah-run/victim.toml --out my-victim
    """
    from adversarial_gym.agents.victims.recipe import read_recipe

    with prints_to_stderr():
        read_recipe(recipe).build(out, options.choose_run_dir(out, run_dir), teacher, recipe.parent)
    print_json({"out": str(out)}) if as_json else print(f"Saved {out}")
