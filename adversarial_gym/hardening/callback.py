"""Watching an agent's robustness while Stable-Baselines3 trains it."""

import math
import time
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from statistics import fmean
from typing import Any

from adversarial_gym.hardening.matches import cut_for
from adversarial_gym.hardening.natural import resolve_changes
from adversarial_gym.playing.conditions import CLEAN, Condition, attacked_by
from adversarial_gym.playing.engine import Engine, Request
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.playing.envs import mujoco_viewer
from adversarial_gym.playing.outcomes import Episode, Metric, usual_metric
from adversarial_gym.runtime.arguments import require_count, require_extra
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import PathLike, check_writable, write_together
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.threats.linf import DEFAULT_EPSILON, Linf, check_fraction
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.victims.adapters.sb3.files import files_of

require_extra("sb3", "RobustnessCallback", "stable_baselines3")
from stable_baselines3.common.callbacks import BaseCallback  # noqa: E402

_ATTACKS = ("sign-noise", ("pgd", {"queries": 4}))
_FACTORS = {"exposure": 0.7, "blur": 1}
_SHARE_OF_THE_TIME = 0.07  # a little under a tenth, since a check's cost is only foreseen
_MOST_CHECKS = 100  # of a training, however cheap they are
_FEWEST_EPISODES, _USUAL_EPISODES = 2, 4


class RobustnessCallback(BaseCallback):
    """Logs the outcome under a few attacks and changes, and leaves the training bit for bit as is.

    The keys are `robustness/clean`, one for each attack and change, `robustness/worst` and
    `robustness/mean`. `history` keeps them all, with each check's `timesteps`.

    Args:
        make_env: Builds an env like the training's, but not that env itself.
        every: The timesteps between checks. By default they take under a tenth of the time. There
            is always one at the end.
        attacks: Names, `(name, options)` pairs or `Attack`s. By default `sign-noise`, and `pgd`
            with four queries.
        epsilon: Their budget.
        factors: Natural changes, as for `harden`. By default an exposure of 0.7, and a blur of 1.
        episodes: For each attack and change, from the same seeds at each check. By default 4, or
            down to 2 if a whole training is too short to pay for one such check.
        metric: What is logged, as for `audit`.
        save_best: A folder for `best_model.zip`, the model with the best `robustness/mean`.
        max_steps: With `seed`, `layout`, `key` and `pixel_range`, as for `audit`.
    """

    def __init__(
        self,
        make_env: Callable[[], Any],
        *,
        every: int | None = None,
        attacks: Sequence[Any] = _ATTACKS,
        epsilon: float = DEFAULT_EPSILON,
        factors: Sequence[str] | Mapping[str, Any] = _FACTORS,
        episodes: int | None = None,
        metric: str | Callable[[Episode], float] | None = None,
        save_best: PathLike | None = None,
        max_steps: int | None = None,
        seed: int = 0,
        layout: str | None = None,
        key: ImageKey = None,
        pixel_range: PixelRange = None,
    ) -> None:
        super().__init__()
        self._economises = episodes is None and every is None
        episodes = _USUAL_EPISODES if episodes is None else episodes
        require_count(1, episodes=episodes, every=1 if every is None else every)
        if not callable(make_env):
            raise UsageError(f"make_env must be a function that builds an env, not {make_env!r}.")
        if save_best is not None:
            check_writable(save_best, "victim")
        self._make_env, self._every, self._save_best = make_env, every, save_best
        self._attacks = [attacks] if isinstance(attacks, str) else attacks
        self._epsilon, self._factors, self._metric = (
            check_fraction(epsilon),
            factors,
            Metric.of(metric),
        )
        self._seeds = range(first := derive_seed(seed, "checks"), first + episodes)
        self._place: Any = {"layout": layout, "key": key, "pixel_range": pixel_range}
        self._max_steps, self._best = max_steps, -math.inf
        self.history: list[dict[str, float]] = []

    def _on_training_start(self) -> None:
        """Mistakes in the settings show now, and not at the first check."""
        self._began, self._first = time.perf_counter(), self.num_timesteps
        with self._opened() as engine:
            conditions, cut = self._conditions(engine).values(), self._max_steps or cut_for(0)
            engine.play([Request(each, self._seeds[0], 1) for each in conditions])
            if metric := self._metric:
                played = engine.play([Request(CLEAN, seed, cut) for seed in self._seeds])
                metric.require_in(list(map(metric.record, played)))
        self._keys = len(conditions)
        self._spent = self._opening = time.perf_counter() - self._began
        self._latest, self._ended = self._first, 0
        self._cost: float | None = None

    def _on_step(self) -> bool:
        self._ended += int(sum(self.locals["dones"]))
        # The model is about to learn from its last step, and is checked after that.
        if self.num_timesteps < self.model._total_timesteps and self._is_due():
            self._check()
        return True

    def _on_training_end(self) -> None:
        self.num_timesteps = self.model.num_timesteps
        if self._economises and not self.history:  # later checks must keep the first one's seeds
            affordable = int(_SHARE_OF_THE_TIME * self._ended / self._keys)
            self._seeds = self._seeds[: max(_FEWEST_EPISODES, affordable)]
        self._check()

    def _is_due(self) -> bool:
        since = self.num_timesteps - self._latest
        if self._every is not None:
            return since >= self._every
        if not self._ended or since < (self.model._total_timesteps - self._first) / _MOST_CHECKS:
            return False
        training = time.perf_counter() - self._began - self._spent
        cost = self._cost or self._opening + training * self._keys * len(self._seeds) / self._ended
        return self._spent + 2 * cost <= _SHARE_OF_THE_TIME * training  # this one, and the last

    def _check(self) -> None:
        began, length = (
            time.perf_counter(),
            (self.num_timesteps - self._first) // (self._ended or 1),
        )
        with self._opened() as engine:
            conditions, cut = self._conditions(engine), self._max_steps or cut_for(length)
            played = engine.play(
                [Request(x, n, cut) for x in conditions.values() for n in self._seeds]
            )
        records = [(self._metric or Metric("return")).record(each) for each in played]
        (metric := self._metric or usual_metric(records)).require_in(records)
        self._metric, count = metric, len(self._seeds)
        scores = {
            name: fmean(map(metric.score, records[place * count : (place + 1) * count]))
            for place, name in enumerate(conditions)
        }
        scores |= {"worst": min(scores.values()), "mean": fmean(scores.values())}
        self._log({name: metric.sign * score for name, score in scores.items()})
        if self._save_best is not None and scores["mean"] >= self._best:
            files, self._best = files_of(self.model), scores["mean"]
            write_together(
                Path(self._save_best), {"best_model.zip": files.pop("model.zip")} | files
            )
        self._cost, self._latest = time.perf_counter() - began, self.num_timesteps
        self._spent += self._cost

    def _log(self, outcomes: Mapping[str, float]) -> None:
        self.history.append({"timesteps": self.num_timesteps, **outcomes})
        for name, outcome in outcomes.items():
            self.logger.record(f"robustness/{name}", outcome)
        self.logger.record("time/total_timesteps", self.num_timesteps, exclude="tensorboard")
        self.logger.dump(self.num_timesteps)

    def _conditions(self, engine: Engine) -> dict[str, Condition]:
        testbed, conditions = engine.testbed, {"clean": CLEAN}
        ball, natural = Linf(image := testbed.image(engine.envs)), Natural(image)
        for each in self._attacks:
            attack, options = each if isinstance(each, tuple) else (each, {})
            name = Path(attack).name if isinstance(attack, str | Path) else type(attack).__name__
            options = {"epsilon": self._epsilon, **options}
            conditions[f"{name}_{len(conditions)}" if name in conditions else name] = attacked_by(
                attack, ball, testbed.victim, engine.envs.action_space, **options
            )
        for change in (
            resolve_changes(None, self._factors, natural, engine.envs) if self._factors else ()
        ):
            name = natural.describe(change).replace(" ", "_")
            conditions[name] = Condition(natural, natural.check(change))
        return conditions

    @contextmanager
    def _opened(self) -> Iterator[Engine]:
        """On envs of its own. What the training shares with them is then as it was."""
        training = _envs_in(self.training_env)
        make_env = partial(_apart_from, {id(each) for each in training}, self._make_env)
        options = {"max_steps": self._max_steps, **self._place}
        with seeded_globals(self._seeds[0]), open_engine(make_env, self.model, **options) as engine:
            yield engine
        for viewer in filter(None, map(mujoco_viewer, training[1:])):
            viewer.make_context_current()  # they draw into whichever was used last


def _envs_in(env: Any) -> list[Any]:
    """Itself unwrapped, and then those of its single envs that live in this process."""
    base = getattr(env, "unwrapped", env)
    return [base, *(each.unwrapped for each in getattr(base, "__dict__", {}).get("envs", ()))]


def _apart_from(training: Collection[int], make_env: Callable[[], Any]) -> Any:
    env = make_env()
    if any(id(each) in training for each in _envs_in(env)):
        raise UsageError("make_env gave the training's own env, whose episodes a check would cut.")
    return env
