"""Running an agent for whole episodes, with or without an attack."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import gymnasium as gym

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.attacks.registry import AIMED
from adversarial_gym.evaluation.episodes import (
    Episode,
    Match,
    Watcher,
    check_batch,
    queries_per_step,
)
from adversarial_gym.evaluation.statistics import mean_interval, spread
from adversarial_gym.playing.rollout import PLACEMENT
from adversarial_gym.playing.testbed import make_testbed
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.spaces.target import Target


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
        """Of the returns."""
        return fmean(self.returns)

    @property
    def std(self) -> float | None:
        """The returns' sample standard deviation."""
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
    batch: int = 1,
    target: Target | None = None,
    watch: Watcher | None = None,
    progress: bool = False,
    **options: Any,
) -> Evaluation:
    """Run episodes from the seeds `seed`, `seed + 1`, ... Training never uses one below 2**20.

    Args:
        attack: As for `AdversarialObservationWrapper`, which also gets `options`.
        max_steps: Cuts each episode off after this many steps.
        batch: Play this many episodes in step, each in an env of its own, and attack and ask the
            victim once for all of them. Random draws then differ from those of another `batch`.
        target: Measures `on_target`. An attack given by name that can aim is aimed at it.
        watch: Called with the env and each observation that the agent acts on.
    """
    require_count(0, seed=seed)
    require_count(1, episodes=episodes)
    placement = {name: options.pop(name) for name in PLACEMENT if name in options}
    if attack is None and options:
        raise UsageError(f"{sorted(options)} configure an attack, and none was given.")
    if target is not None and isinstance(attack, str) and attack in AIMED:
        options = {"target": target, **options}
    testbed = make_testbed(make_env, policy, max_steps=max_steps, seed=seed, **placement)
    check_batch(batch, testbed.victim)
    played = [Episode(each, watch) for each in range(seed, seed + episodes)]
    match = Match(testbed, attack, options, target)
    with progress_bar(str(attack or "clean"), episodes, progress) as report:
        for done, episode in enumerate(match.play(played, batch), 1):
            report(done, f"return {episode.total:.4g}")
    return Evaluation(
        [each.seed for each in played],
        [each.total for each in played],
        [each.length for each in played],
        max(each.linf for each in played),
        queries_per_step(played),
        None if target is None else [each.hits / each.length for each in played],
    )
