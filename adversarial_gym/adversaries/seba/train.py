"""`train_seba`: from an env factory and a policy to a trained attack."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import asdict
from typing import Any

import gymnasium as gym

from adversarial_gym.adversaries.ray_collection import RayCollection
from adversarial_gym.adversaries.seba.config import PRESETS, SEBAConfig, as_begun, stored_config
from adversarial_gym.adversaries.seba.paper import SEBATrainer
from adversarial_gym.adversaries.seba.shadow_policy import ShadowPolicyTrainer
from adversarial_gym.adversaries.training import (
    USUAL,
    TrainingRun,
    probing_budget,
    stored_target,
    train_attack,
)
from adversarial_gym.attacks.seba import SEBAAttack
from adversarial_gym.learning.loop import RunOptions, settle
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.outcomes import Episode, Metric
from adversarial_gym.runtime.arguments import apply_preset, require_choice, require_count
from adversarial_gym.runtime.remote import ray_connection
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.target import Target
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.adapters import as_victim

_TRAINERS = {"shadow-policy": ShadowPolicyTrainer, "paper": SEBATrainer}
_MOST_COLLECTORS = 64


def train_seba(
    make_env: Callable[[], gym.Env],
    policy: Any,
    *,
    epsilon: float | None = None,
    env_steps: int | None = None,
    victim_queries: int | None = None,
    seed: int | None = None,
    run_dir: PathLike | None = None,
    count_lost_work: bool = True,
    preset: str | None = None,
    objective: str | None = None,
    target: Target | None = None,
    metric: str | Callable[[Episode], float] | None = None,
    config: SEBAConfig | None = None,
    ray_collectors: int = 0,
    layout: str | None = None,
    key: ImageKey = None,
    pixel_range: PixelRange = None,
    threat: str | None = None,
    device: str | None = None,
    progress: bool = True,
) -> SEBAAttack:
    """Train a generator against `policy`, seeing only its actions and the env's rewards.

    Args:
        make_env: Builds the clean env, as the agent sees it, or a vector env of them.
        policy: A callable from one observation to one action, or a `Victim`.
        env_steps: Never exceeded, evaluations and interrupted work included. By default 20,000.
        victim_queries: Likewise. By default five for each env step, and one for each imagined.
        run_dir: Where state and `metrics.jsonl` are saved. A call resumes from it, and takes
            from it the settings that it leaves at `None`.
        epsilon: By default 8/255.
        count_lost_work: With `False`, a round that was interrupted is not charged, so a resumed
            run gives the same generator as an uninterrupted one.
        preset: `"paper"` has the paper's budgets, objective and world model, for a GPU. It
            fills in the arguments that are left at `None`.
        objective: `"shadow-policy"`, our extension, or `"paper"` for Eq. 3 as printed.
        target: Steer the agent to this action, and ignore the env's rewards.
        metric: What it lowers, and picks its best round by. By default that is success, if the
            unattacked agent has any, and otherwise the return.
        ray_collectors: Gather the critic's experience with this many torchrl collectors on Ray.
        seed: The same seed gives the same generator, on the same kind of machine.
        config: The rarer settings.
        threat: `"observation"`, the default, or `"camera"`.
        layout: With `key`, `pixel_range` and `device`, as for `AdversarialObservationWrapper`.
        progress: Whether to show how far it has got.
    """
    stated = {"epsilon": epsilon, "seed": seed, "threat": threat, "victim_queries": victim_queries}
    known = USUAL | settle(run_dir, SEBAAttack.kind, **stated)
    sizes = {"env_steps": env_steps, "objective": objective, "config": config}
    if preset is None and "rounds" in known:  # a resumed run
        stored = known | {"config": stored_config(known)}
        sizes = {name: stored[name] if value is None else value for name, value in sizes.items()}
    target = stored_target(target, known if preset is None else {})
    chosen = apply_preset(PRESETS, preset or "default", **sizes)
    steps, loss, settings = chosen["env_steps"], chosen["objective"], chosen["config"]
    settings = as_begun(settings, run_dir)
    require_choice(_TRAINERS, objective=loss)
    require_count(0, _MOST_COLLECTORS, ray_collectors=ray_collectors)
    per_step = chosen.get("queries_per_step", 5 + settings.world_model * settings.horizon)
    queries = known.get("victim_queries", per_step * steps)
    policy = as_victim(policy)
    budget = probing_budget(steps, queries, settings.rounds, policy, count_lost_work)
    method = {"objective": loss, "target": target and asdict(target), **asdict(settings)}
    placement: Any = {"layout": layout, "key": key, "pixel_range": pixel_range}
    placement |= {"device": device, "may_step": False}

    def make_trainer(run: TrainingRun) -> SEBATrainer:
        remote = None
        if ray_collectors:
            opened.enter_context(ray_connection(ray_collectors))
            remote = RayCollection(engine.testbed.factory, run, target, ray_collectors)
            opened.enter_context(closing(remote))
        return _TRAINERS[loss](run, settings, remote)

    with ExitStack() as opened:
        engine = opened.enter_context(open_engine(make_env, policy, **placement))
        return train_attack(
            SEBAAttack,
            make_trainer,
            engine,
            known["threat"],
            budget,
            RunOptions(known["seed"], run_dir, progress),
            known["epsilon"],
            {**method, "on_ray": bool(ray_collectors)},
            Access.ACTIONS,
            target,
            Metric.of(metric or known.get("metric")),
        )
