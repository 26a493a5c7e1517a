"""The `adversarial-gym train` commands that make an attack."""

import warnings
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import partial
from typing import Annotated, Any

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.names import find_metric
from adversarial_gym.cli.options import print_json, print_result, prints_to_stderr
from adversarial_gym.cli.subject import Subject, with_subject

app = typer.Typer(
    help="Train an attack, an agent or a world model. Run the same command again to resume.\n\n"
    "Example: adversarial-gym train seba cheetah-run --out my-attack",
    rich_markup_mode=None,
)


@dataclass(frozen=True, kw_only=True)
class _Training(Subject):
    """The options of every training that can resume."""

    out: options.Out
    run_dir: options.RunDir = None
    threat: options.Threat = None
    seed: options.SeedOrStored = None
    as_json: options.Json = False

    def run(self, kind: str, train: Callable[..., Any], max_steps: int | None = None) -> None:
        """Train the attack, save it, and say what it does."""
        from adversarial_gym.runtime.stored_files import check_writable

        check_writable(out := self.out, kind)
        with prints_to_stderr():
            source, agent = self.find()
            attack = train(
                source.cut_short(max_steps, agent),
                agent,
                run_dir=options.choose_run_dir(out, self.run_dir),
                threat=self.threat,
                seed=self.seed,
                **self.placement,
            )
        attack.save(out)
        if self.as_json:
            print_json({"out": str(out), **attack.training})
            return
        returns, spent = attack.training["kept"]["returns"], attack.training["spent"]
        measure = attack.training["kept"]["metric"]
        print(
            f"Saved {out}, after {spent['env_steps']} env steps and {spent['victim_queries']} "
            f"queries. On its training seeds, the {measure} fell from {returns['clean']:.4g} to "
            f"{returns['attacked']:.4g}. Measure it with `adversarial-gym evaluate --attack {out}`."
        )


@app.command("seba")
@with_subject
def seba_command(
    training: _Training,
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
) -> None:
    """Train a SEBA generator against an agent, from its actions alone.

    Example: adversarial-gym train seba my_code:make_env --victim my_code:policy --out my-attack
    """
    from adversarial_gym.adversaries.seba.config import PRESETS, SEBAConfig, stored_config
    from adversarial_gym.adversaries.seba.train import train_seba
    from adversarial_gym.learning.loop import settle
    from adversarial_gym.runtime.arguments import apply_preset, build_settings

    known = settle(options.choose_run_dir(training.out, training.run_dir), "seba")
    resumes = preset is None and "rounds" in known
    base = stored_config(known) if resumes else apply_preset(PRESETS, preset or "default")["config"]
    flags = {"discriminator": discriminator, "world_model": world_model}
    values = asdict(base) | {name: flag for name, flag in flags.items() if flag is not None}
    train = partial(
        train_seba,
        epsilon=epsilon,
        env_steps=env_steps,
        preset=preset,
        victim_queries=victim_queries,
        objective=objective,
        target=action_target,
        ray_collectors=ray_collectors,
        config=build_settings(SEBAConfig, values | options.parse_settings(settings)),
    )
    training.run("seba", train, max_steps)


@app.command("clone")
@with_subject
def clone_command(
    training: _Training,
    epsilon: options.Epsilon = None,
    env_steps: Annotated[
        int | None, typer.Option(help="The most env steps to spend. Default: 6000.")
    ] = None,
    victim_queries: Annotated[
        int | None, typer.Option(help="The most queries to spend. Default: 12 for each env step.")
    ] = None,
    action_target: options.ActionTarget = None,
    max_steps: options.MaxSteps = None,
) -> None:
    """Fit a clone to an agent's actions, through which PGD then attacks it without queries.

    Example: adversarial-gym train clone my_code:make_env --victim my_code:policy --out my-attack
    """
    from adversarial_gym.adversaries.train import train_adversary

    train = partial(
        train_adversary,
        "clone",
        epsilon=epsilon,
        env_steps=env_steps,
        victim_queries=victim_queries,
        target=action_target,
    )
    training.run("clone", train, max_steps)


@dataclass(frozen=True, kw_only=True)
class _PatchSubject(Subject):
    key: Annotated[
        list[str] | None,
        typer.Option(
            help="A camera that sees it; repeatable. Default: the one where it does most."
        ),
    ] = None


@app.command("patch")
@with_subject
def patch_command(
    subject: _PatchSubject,
    out: options.Out,
    area: Annotated[float, options.fraction("The most of the image to cover.", "PART")] = 0.02,
    place: options.Place = None,
    metric: options.Metric = None,
    victim_queries: Annotated[int, typer.Option(help="The most queries to spend.")] = 50_000,
    max_steps: options.MaxSteps = None,
    seed: options.Seed = 0,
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
        source, agent = subject.find()
        patch = train_patch(
            source.make_env,
            agent,
            area,
            place=place,
            metric=find_metric(metric),
            victim_queries=victim_queries,
            max_steps=max_steps,
            seed=seed,
            **subject.placement,
        )
    patch.save(out)
    text = f"Saved {patch} in {out}, with {PICTURE}. {judgement(patch)}"
    print_result(as_json, {"out": str(out), **patch.stored()[0]}, text)


def _add_adversary_command(name: str, summary: str) -> None:
    example = f"Example: adversarial-gym train {name} cheetah-run --out my-{name}"

    @app.command(name, help=f"{summary}\n\n{example}")
    @with_subject
    def command(
        training: _Training,
        epsilon: options.Epsilon = None,
        env_steps: Annotated[
            int | None, typer.Option(help="The most to spend. Default: 20000.")
        ] = None,
    ) -> None:
        from adversarial_gym.adversaries.train import train_adversary

        training.run(name, partial(train_adversary, name, epsilon=epsilon, env_steps=env_steps))


_add_adversary_command("optimal", "Train the OPTIMAL adversary, from the env's rewards alone.")
_add_adversary_command("pa-ad", "Train the PA-AD adversary, which needs the victim's gradients.")
