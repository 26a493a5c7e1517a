"""From a user's arguments, through a trainer, to a finished attack."""

import warnings
from collections.abc import Callable, Mapping
from contextlib import closing
from typing import Any, TypeVar

import gymnasium as gym

from adversarial_gym.agents.attack_training.budget import Budget
from adversarial_gym.agents.attack_training.champion import Champion
from adversarial_gym.agents.attack_training.loop import Trainer, Workbench
from adversarial_gym.agents.attack_training.task import Task
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.core.access import require_access
from adversarial_gym.core.checkpoint import PathLike
from adversarial_gym.core.devices import resolve_device
from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.epsilon import EpsilonBox
from adversarial_gym.core.errors import AttackWarning, UsageError
from adversarial_gym.core.layout import ImageLayout
from adversarial_gym.core.probe import Probe
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.core.queries import CountedEnv
from adversarial_gym.core.run_directory import RunDirectory
from adversarial_gym.core.seeding import derive_seed, seeded_globals
from adversarial_gym.core.victim import Access, as_victim

Product = TypeVar("Product", bound=TrainedAttack)


def launch(
    product: type[Product],
    make_trainer: Callable[[Workbench], Trainer],
    make_env: Callable[[], gym.Env],
    policy: Any,
    budget: Budget,
    method_settings: Mapping[str, Any],
    *,
    needs: Access,
    epsilon: float,
    seed: int,
    run_dir: PathLike | None,
    layout: str | None,
    key: str | None,
    device: str,
    progress: bool,
) -> Product:
    victim, torch_device = as_victim(policy), resolve_device(device)
    with seeded_globals(derive_seed(seed, "networks")), closing(build_env(make_env)) as env:
        box = EpsilonBox(ImageLayout(env.observation_space, layout, key), epsilon)
        task = Task(box, Probe(victim, env.action_space, budget.queries))
        require_access(f"Training {product.kind}", needs, victim, task.codec.discrete)
        limits = {"env_steps": budget.steps.limit, "victim_queries": budget.queries.limit}
        settings = {**limits, "seed": int(seed), **task.describe(), **method_settings}
        with (
            RunDirectory(run_dir, f"{product.kind}-run", settings) as run,
            budget.recorded_in(run.path),
            progress_bar(product.kind, budget.steps.limit, progress) as report,
        ):
            counted = CountedEnv(env, budget.steps)
            trainer = make_trainer(Workbench(counted, task, budget, run, seed, torch_device))
            champion = trainer.train(report)
    _check_strength(champion, budget)
    trainer.actor.load_state_dict(champion.weights)
    returns = {"clean": champion.clean_return, "attacked": champion.attacked_return}
    kept = {"round": champion.round, "window": budget.window, "returns": returns}
    training = {"victim": victim.name, "settings": settings, "spent": budget.spent, "kept": kept}
    return product(trainer.actor.cpu(), box.epsilon, training)


def _check_strength(champion: Champion, budget: Budget) -> None:
    if not champion.weights:
        raise UsageError("Interrupted rounds used up the budget before one attack was judged.")
    clean, attacked = champion.clean_return, champion.attacked_return
    if not (champion.does_damage and champion.beats_luck):
        warnings.warn(
            f"At its best, the attack only took the return from {clean:.4g} to {attacked:.4g}, "
            f"over {budget.window} steps. That may be a weak attack and not a robust agent: raise "
            "the budgets, and compare with the controls and with a white-box attack.",
            AttackWarning,
            stacklevel=4,
        )
