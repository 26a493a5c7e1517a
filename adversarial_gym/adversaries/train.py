"""`train_adversary`: from an env factory and a policy to any trained attack but SEBA."""

from collections.abc import Callable
from dataclasses import asdict
from functools import partial
from typing import Any

import gymnasium as gym

from adversarial_gym.adversaries.clone import trainer as clone
from adversarial_gym.adversaries.ppo import trainer as ppo
from adversarial_gym.adversaries.ppo.methods import METHODS
from adversarial_gym.adversaries.training import USUAL, probing_budget, stored_target, train_attack
from adversarial_gym.attacks.clone import CloneAttack
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.learning.budget import Budget
from adversarial_gym.learning.loop import RunOptions, settle
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.outcomes import Episode, Metric
from adversarial_gym.runtime.arguments import require_choice, require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.target import Target
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.adapters import as_victim


def train_adversary(
    name: str,
    make_env: Callable[[], gym.Env],
    policy: Any,
    *,
    epsilon: float | None = None,
    env_steps: int | None = None,
    victim_queries: int | None = None,
    seed: int | None = None,
    run_dir: PathLike | None = None,
    count_lost_work: bool = True,
    target: Target | None = None,
    metric: str | Callable[[Episode], float] | None = None,
    layout: str | None = None,
    key: ImageKey = None,
    pixel_range: PixelRange = None,
    threat: str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> TrainedAttack:
    """Train an attack against `policy`. The other arguments are as in `train_seba`.

    Args:
        name: `"clone"`, which asks for the agent's actions; `"optimal"`, which sees only the
            env's rewards; or `"pa-ad"`, which needs the agent's gradients.
        env_steps: Never exceeded. By default 6,000 for `"clone"`, and 20,000 for the others.
        victim_queries: Likewise, for `"clone"` alone. By default twelve for each env step.
        target: For `"clone"` alone: steer the agent to this action, and ignore the rewards.
    """
    require_choice(("clone", *METHODS), name=name)
    stated = {"epsilon": epsilon, "env_steps": env_steps, "seed": seed, "threat": threat}
    known: Any = USUAL | settle(run_dir, name, victim_queries=victim_queries, **stated)
    steps = known.get("env_steps", clone.ENV_STEPS if name == "clone" else ppo.ENV_STEPS)
    require_count(0, env_steps=steps)
    policy, settings = as_victim(policy), {}
    product: type[TrainedAttack]
    if name == "clone":
        queries = known.get("victim_queries", clone.QUERIES_PER_STEP * steps)
        budget = probing_budget(steps, queries, clone.ROUNDS, policy, count_lost_work)
        target = stored_target(target, known)
        product, needs = CloneAttack, Access.ACTIONS
        settings = {"target": target and asdict(target)}
        make_trainer: Any = partial(clone.CloneTrainer, target=target)
    elif target is None and victim_queries is None:
        method = METHODS[name]
        cost = method.queries_per_step
        budget = Budget(steps, None, ppo.ROUNDS, ppo.JUDGED_SHARE, cost, count_lost_work)
        product, needs = method.product, method.product.needs
        make_trainer = partial(ppo.AdversaryTrainer, method=method)
    else:
        raise UsageError(f"{name!r} takes neither a target nor victim_queries. 'clone' does.")
    placement: Any = {"layout": layout, "key": key, "pixel_range": pixel_range}
    with open_engine(make_env, policy, device=device, may_step=False, **placement) as engine:
        return train_attack(
            product,
            make_trainer,
            engine,
            known["threat"],
            budget,
            RunOptions(known["seed"], run_dir, progress),
            known["epsilon"],
            settings,
            needs,
            target,
            Metric.of(metric or known.get("metric")),
        )
