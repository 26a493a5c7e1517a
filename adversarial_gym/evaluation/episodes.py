"""Running an agent for whole episodes, with or without an attack."""

from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import gymnasium as gym

from adversarial_gym.core.env_factory import build_env
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.probe import Probe
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.core.queries import Counter
from adversarial_gym.core.registry import AIMED
from adversarial_gym.core.seeding import derive_seed, seeded_globals
from adversarial_gym.core.target import Aim, Target
from adversarial_gym.core.victim import as_victim
from adversarial_gym.evaluation.statistics import mean_interval, spread
from adversarial_gym.wrappers.observation import AdversarialObservationWrapper
from adversarial_gym.wrappers.resolve import AttackLike

MAX_EPISODE_STEPS = 1_000_000
Watcher = Callable[[gym.Env, Any], None]


@dataclass(frozen=True)
class Evaluation:
    """Episode `i` started from `seeds[i]`."""

    seeds: list[int]
    returns: list[float]
    lengths: list[int]
    linf: float
    """The largest change delivered to any pixel, as a fraction of the range."""
    queries_per_step: float
    """Victim queries that the attack spent, for each observation that it attacked."""
    on_target: list[float] | None = None
    """With a target, the share of each episode's actions that hit it."""

    @property
    def mean(self) -> float:
        return fmean(self.returns)

    @property
    def std(self) -> float | None:
        return spread(self.returns)

    @property
    def interval(self) -> tuple[float, float] | None:
        """A 95% bootstrap interval of the mean. Like `std`, `None` for one episode."""
        return mean_interval(self.returns)


def evaluate(
    make_env: Callable[[], gym.Env],
    policy: Any,
    attack: AttackLike | None = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int | None = None,
    target: Target | None = None,
    watch: Watcher | None = None,
    progress: bool = False,
    **options: Any,
) -> Evaluation:
    """Run episodes from the seeds `seed`, `seed + 1`, ... Training never uses one below 2**20.

    Args:
        attack: As for `AdversarialObservationWrapper`, which also gets `options`.
        max_steps: Cuts each episode off after this many steps.
        target: Measures `on_target`. An attack given by name that can aim is aimed at it.
        watch: Called with the env and each observation that the agent acts on.
    """
    if episodes < 1 or seed < 0 or (max_steps is not None and max_steps < 1):
        raise UsageError("episodes and max_steps must be at least 1, and seed at least 0.")
    if attack is None and options:
        raise UsageError(f"{sorted(options)} configure an attack, and none was given.")
    if target is not None and isinstance(attack, str) and attack in AIMED:
        options = {"target": target, **options}
    victim = as_victim(policy)
    seeds = list(range(seed, seed + episodes))
    returns, lengths, linf, queries, attacked = [], [], 0.0, 0, 0
    with (
        closing(build_env(make_env)) as env,
        progress_bar(str(attack or "clean"), episodes, progress) as report,
    ):
        if attack is not None:
            env = AdversarialObservationWrapper(env, attack, **{"victim": victim, **options})
        probe = Probe(victim, env.action_space, Counter("decisions"))
        aim, on_target = None if target is None else Aim(target, env.action_space), []
        for episode_seed in seeds:
            total, length, hits = 0.0, 0, 0
            with seeded_globals(derive_seed(episode_seed, "policy")):
                for action, reward, info in _play(env, probe, episode_seed, max_steps, watch):
                    total, length = total + reward, length + 1
                    hits += aim is not None and aim.hit_by(action)
                    linf = max(linf, float(info.get("attack_linf", 0)))
                    queries += int(info.get("attack_queries", 0))
                    attacked += bool(info.get("attack_applied"))
            returns.append(total)
            lengths.append(length)
            on_target.append(hits / length)
            report(len(returns), f"return {total:.4g}")
    return Evaluation(
        seeds, returns, lengths, linf, queries / max(attacked, 1), on_target if aim else None
    )


def _play(
    env: gym.Env, probe: Probe, seed: int, max_steps: int | None, watch: Watcher | None
) -> Iterator[tuple[Any, float, dict[str, Any]]]:
    """Each step's action and reward, with the info of the observation that led to them."""
    observation, info = env.reset(seed=seed)
    probe.victim.reset()
    for _ in range(max_steps or MAX_EPISODE_STEPS):
        if watch is not None:
            watch(env, observation)
        action = probe.act(observation)
        observation, reward, terminated, truncated, next_info = env.step(action)
        yield action, float(reward), info
        if terminated or truncated:
            return
        info = next_info
    if max_steps is None:
        raise UsageError(f"An episode ran for {MAX_EPISODE_STEPS:,} steps. Set max_steps.")
