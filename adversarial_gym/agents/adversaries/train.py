"""`train_adversary`: the two baselines that are trained."""

from collections.abc import Callable
from typing import Any

import gymnasium as gym

from adversarial_gym.agents.adversaries.methods import METHODS
from adversarial_gym.agents.adversaries.trainer import AdversaryTrainer
from adversarial_gym.agents.attack_training.budget import Budget
from adversarial_gym.agents.attack_training.launch import launch
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.core.checkpoint import PathLike
from adversarial_gym.core.epsilon import DEFAULT_EPSILON
from adversarial_gym.core.errors import UsageError

_ROUNDS, _JUDGED_SHARE = 8, 0.2


def train_adversary(
    name: str,
    make_env: Callable[[], gym.Env],
    policy: Any,
    *,
    epsilon: float = DEFAULT_EPSILON,
    env_steps: int = 20_000,
    seed: int = 0,
    run_dir: PathLike | None = None,
    count_lost_work: bool = True,
    layout: str | None = None,
    key: str | None = None,
    device: str = "cpu",
    progress: bool = True,
) -> TrainedAttack:
    """Train `"optimal"`, or `"pa-ad"`, which needs gradients. Arguments are as in `train_seba`."""
    if name not in METHODS:
        raise UsageError(f"name must be one of {tuple(METHODS)}, not {name!r}.")
    method = METHODS[name]
    return launch(
        method.product,
        lambda bench: AdversaryTrainer(bench, method),
        make_env,
        policy,
        Budget(env_steps, None, _ROUNDS, _JUDGED_SHARE, method.queries_per_step, count_lost_work),
        {},
        needs=method.product.needs,
        epsilon=epsilon,
        seed=seed,
        run_dir=run_dir,
        layout=layout,
        key=key,
        device=device,
        progress=progress,
    )
