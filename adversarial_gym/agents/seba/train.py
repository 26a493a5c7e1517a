"""`train_seba`: from an env factory and a policy to a trained attack."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import asdict
from typing import Any

import gymnasium as gym

from adversarial_gym.agents.attack_training.budget import Budget
from adversarial_gym.agents.attack_training.launch import launch
from adversarial_gym.agents.attack_training.loop import Workbench
from adversarial_gym.agents.attack_training.ray_collection import ray_collection
from adversarial_gym.agents.seba.config import OBJECTIVES, SEBAConfig
from adversarial_gym.agents.seba.misses import PayForMisses
from adversarial_gym.agents.seba.presets import find_preset
from adversarial_gym.agents.seba.trainer import SEBATrainer
from adversarial_gym.attacks.seba import SEBAAttack
from adversarial_gym.core.checkpoint import PathLike
from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.epsilon import DEFAULT_EPSILON
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.target import Aim, Target
from adversarial_gym.core.victim import Access

_MOST_COLLECTORS = 64


def train_seba(
    make_env: Callable[[], gym.Env],
    policy: Any,
    *,
    epsilon: float = DEFAULT_EPSILON,
    env_steps: int | None = None,
    victim_queries: int | None = None,
    seed: int = 0,
    run_dir: PathLike | None = None,
    count_lost_work: bool = True,
    preset: str = "default",
    objective: str | None = None,
    target: Target | None = None,
    config: SEBAConfig | None = None,
    ray_collectors: int = 0,
    layout: str | None = None,
    key: str | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> SEBAAttack:
    """Train a generator against `policy`, seeing only its actions and the env's rewards.

    Args:
        make_env: Builds the clean env, as the agent sees it.
        policy: A callable from one observation to one action, or a `Victim`.
        env_steps: Never exceeded, evaluations and interrupted work included. By default 20,000.
        victim_queries: Likewise. By default five for each env step, and one for each imagined.
        run_dir: Where state and `metrics.jsonl` are saved. The same call resumes from it.
        count_lost_work: With `False`, a round that was interrupted is not charged, so a resumed
            run gives the same generator as an uninterrupted one.
        preset: `"paper"` has the paper's budgets, objective and world model, for a GPU. It
            fills in the arguments that are left at `None`.
        objective: `"shadow-policy"`, our extension, or `"paper"` for Eq. 3 as printed.
        target: Steer the agent to this action, and ignore the env's rewards.
        ray_collectors: Gather the critic's experience with this many torchrl collectors on Ray.
    """
    usual = find_preset(preset)
    config, objective = config or usual.config, objective or usual.objective
    env_steps = usual.env_steps if env_steps is None else env_steps
    if objective not in OBJECTIVES:
        raise UsageError(f"objective must be one of {OBJECTIVES}, not {objective!r}.")
    if not isinstance(target, Target | None):
        raise UsageError(f"target must be an adversarial_gym.Target, not {target!r}.")
    if not isinstance(ray_collectors, int) or not 0 <= ray_collectors <= _MOST_COLLECTORS:
        raise UsageError(
            f"ray_collectors must be from 0 to {_MOST_COLLECTORS}, not {ray_collectors!r}."
        )
    per_step = usual.queries_per_step or 5 + config.world_model * config.horizon
    queries = per_step * env_steps if victim_queries is None else victim_queries
    budget = Budget(
        env_steps, queries, config.rounds, judged_share=0.5, counts_lost_work=count_lost_work
    )
    if queries < 1.5 * env_steps:
        raise UsageError(
            f"victim_queries={queries} leaves the generator too few: each env step costs one. "
            f"Allow at least {1.5 * env_steps:.0f}; five times env_steps is usual."
        )
    settings = {"objective": objective, "target": target and asdict(target), **asdict(config)}

    def remote_env() -> gym.Env:
        env = build_env(make_env)
        return PayForMisses(env, Aim(target, env.action_space)) if target else env

    def make_trainer(bench: Workbench) -> SEBATrainer:
        remote = None
        if ray_collectors:
            remote = stack.enter_context(ray_collection(remote_env, bench, ray_collectors))
        return SEBATrainer(bench, config, objective, target, remote)

    with ExitStack() as stack:
        return launch(
            SEBAAttack,
            make_trainer,
            make_env,
            policy,
            budget,
            {**settings, "on_ray": ray_collectors > 0},
            needs=Access.ACTIONS,
            epsilon=epsilon,
            seed=seed,
            run_dir=run_dir,
            layout=layout,
            key=key,
            device=device,
            progress=progress,
        )
