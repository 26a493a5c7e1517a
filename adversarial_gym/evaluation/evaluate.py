"""Running an agent for whole episodes, with or without an attack."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain
from statistics import fmean
from typing import Any

import gymnasium as gym

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.attacks.registry import AIMED
from adversarial_gym.evaluation.frames import FrameRecorder, recording
from adversarial_gym.evaluation.statistics import Interval, rate_interval, spread, summarise
from adversarial_gym.playing.conditions import CLEAN, Condition, attacked_by
from adversarial_gym.playing.engine import (
    Decide,
    Engine,
    Request,
    Row,
    had_no_gradient,
    queries_per_step,
)
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.envs import FirstRow
from adversarial_gym.playing.outcomes import COST, RETURN, SUCCESS, Episode, Metric
from adversarial_gym.playing.pool import Pool
from adversarial_gym.playing.testbed import PLACEMENT
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import AttackWarning, UsageError, VictimError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.batches import take
from adversarial_gym.spaces.target import EncodedTarget, Target
from adversarial_gym.threats.registry import threat_class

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
    successes: list[bool] | None = None
    """`None` where the env reports no success."""
    costs: list[float] | None = None
    """Likewise."""
    metric: str = "return"
    values: list[float] = field(default_factory=list)
    """Each episode's, by that metric."""

    @property
    def mean(self) -> float:
        """Of the values: the returns, unless a metric was named."""
        return fmean(self.values)

    @property
    def std(self) -> float | None:
        """Their sample standard deviation, or `None` for one episode."""
        return spread(self.values)

    @property
    def interval(self) -> Interval | None:
        """A 95% interval of their mean, or `None` where they are too few to give one."""
        return summarise(self.values, is_rate=self.metric == SUCCESS.name)["interval"]

    @property
    def success_rate(self) -> float | None:
        """The share of the episodes that succeeded."""
        return None if self.successes is None else fmean(self.successes)

    @property
    def success_interval(self) -> Interval | None:
        """Its exact 95% interval."""
        return rate_interval(sum(self.successes or ()), len(self.successes or ()))


def evaluate(
    make_env: Callable[[], Any],
    policy: Any,
    attack: AttackLike | None = None,
    *,
    episodes: int = 10,
    seed: int = 0,
    max_steps: int | None = None,
    batch: int | None = None,
    workers: int | None = None,
    max_queries: int | None = None,
    metric: str | Callable[[Episode], float] | None = None,
    target: Target | None = None,
    watch: Watcher | None = None,
    progress: bool = False,
    **options: Any,
) -> Evaluation:
    """Play the agent, with an attack or without, and give its outcomes.

    Args:
        make_env: Builds the env as the agent sees it: a single env, or a batched one.
        policy: The agent: a function from an observation to an action, a model, or a `Victim`.
        attack: As for `AdversarialObservationWrapper`, which also gets `options`.
        episodes: How many to play.
        seed: Episodes start from `seed`, `seed + 1`, ... Training never uses one below 2**20.
        max_steps: Cuts each episode off after this many steps.
        batch: The most episodes that one process plays in step, each in an env of its own.
        workers: The most processes. By default the machine's cores, once the work proves long.
        max_queries: The most observations that the agent may be sent. One more is an error.
        metric: What `mean` is of: `"return"`, `"success"`, `"cost"` or a function of an episode.
        target: Measures `on_target`. An attack given by name that can aim is aimed at it.
        watch: Called with the env and each observation that the agent acts on. Episodes then play
            in this process, one after another unless `batch` says otherwise.
    """
    require_count(0, seed=seed)
    require_count(1, episodes=episodes)
    judged_by = Metric.of(metric) or RETURN
    placement = {name: options.pop(name) for name in PLACEMENT if name in options}
    threat = options.pop("threat", "observation")
    threat_class(threat, chosen=True)
    if attack is None and options:
        raise UsageError(f"{sorted(options)} configure an attack, and none was given.")
    if watch is not None:
        batch, workers = 1 if batch is None else batch, 0
    alone = episodes == 1 or (batch == 1 and watch is not None)
    placement |= {"max_steps": max_steps, "seed": seed, "examines": False if alone else None}
    with open_engine(make_env, policy, batch=batch, max_queries=max_queries, **placement) as engine:
        condition = condition_of(engine, attack, threat, target, options)
        with (
            Pool(engine, workers) as pool,
            progress_bar(str(attack or "clean"), episodes, progress) as report,
        ):
            look = watch and _watching(engine, watch)
            seeds = range(seed, seed + episodes)
            return measure(pool, condition, seeds, target, report, look, metric=judged_by)[0]


def condition_of(
    engine: Engine, attack: AttackLike | None, threat: str, target: Target | None, options: Any
) -> Condition:
    """From `evaluate`'s arguments."""
    if attack is None:
        return CLEAN
    if target is not None and isinstance(attack, str) and attack in AIMED:
        options = {"target": target, **options}
    bound = threat_class(threat, chosen=True)(engine.testbed.image(engine.envs))
    return attacked_by(attack, bound, engine.testbed.victim, engine.envs.action_space, **options)


def measure(
    pool: Pool,
    condition: Condition,
    seeds: Sequence[int],
    target: Target | None,
    report: Callable[[int, str], None],
    watch: Decide | None = None,
    frames: Mapping[int, FrameRecorder] | None = None,
    metric: Metric = RETURN,
) -> tuple[Evaluation, list[FrameRecorder]]:
    """An episode from each seed, and copies of the recorders that `frames` has for those seeds.

    `report` hears how many are done.
    """
    aim = None if target is None else EncodedTarget(target, pool.engine.envs.action_space)
    jobs = pool.share_out([Request(condition, seed) for seed in seeds])
    futures = [pool.submit(partial(_play, each, aim, watch, frames or {})) for each in jobs]
    played = {}
    for future in pool.as_completed(futures):
        for episode, *more in future.result():
            played[episode.seed] = episode, *more
            report(len(played), f"return {episode.total:.4g}")
    episodes, hits, recorders = zip(*map(played.__getitem__, seeds), strict=True)
    if had_no_gradient(episodes):
        raise VictimError(
            f"{type(condition.attack).__name__} had only zero or NaN gradients, so it did not "
            "attack. Remove any rounding or cast to bytes from the network, or use an attack that "
            "needs no gradients, such as square."
        )
    records = list(map(metric.record, episodes))
    metric.require_in(records)
    reported = {x.key for x in (SUCCESS, COST) if any(each[x.key] is not None for each in records)}
    for doubt in dict.fromkeys(filter(None, (each.doubt for each in episodes))):
        warnings.warn(doubt, AttackWarning, stacklevel=3)
    evaluation = Evaluation(
        list(seeds),
        [each.total for each in episodes],
        [each.length for each in episodes],
        max(each.linf for each in episodes),
        queries_per_step(episodes),
        [count / each.length for count, each in zip(hits, episodes, strict=True)] if aim else None,
        [bool(each.success) for each in episodes] if SUCCESS.key in reported else None,
        list(map(COST.value, records)) if COST.key in reported else None,
        metric.name,
        list(map(metric.value, records)),
    )
    return evaluation, list(filter(None, recorders))


def _play(
    requests: Sequence[Request],
    aim: EncodedTarget | None,
    watch: Decide | None,
    frames: Mapping[int, FrameRecorder],
    engine: Engine,
) -> list[tuple[Episode, int, FrameRecorder | None]]:
    """Each episode, how many of its actions hit the target, and its frames."""
    recorders = {n: frames[each.seed] for n, each in enumerate(requests) if each.seed in frames}
    hits, played = Counter[int](), []
    with seeded_globals(derive_seed(requests[0].seed, "policy")):
        for row, _ in chain.from_iterable(engine.steps(requests, watch or recording(recorders))):
            hits[row.number] += aim is not None and aim.hit_by(row.action)
            if row.done:
                played.append((row.episode, hits[row.number], recorders.get(row.number)))
    return played


def _watching(engine: Engine, watch: Watcher) -> Decide:
    """A watcher gets each row's env, with `clean_observation` as under the attack's wrapper."""
    envs: dict[int, Any] = {}

    def look(rows: Sequence[Row], clean: Any, seen: Any) -> None:
        for index, row in enumerate(rows):
            if row.place not in envs:
                envs[row.place] = gym.Wrapper(
                    engine.envs.single(row.place) or FirstRow(engine.envs)
                )
            envs[row.place].clean_observation = take(clean, index)
            watch(envs[row.place], take(seen, index))

    return look
