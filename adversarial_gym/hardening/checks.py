"""Short checks of a student while it trains: which one to keep, and whether to go on."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle, islice
from statistics import fmean, stdev
from typing import Any

from adversarial_gym.hardening.demands import Demand
from adversarial_gym.hardening.matches import QUERIES, cut_for, under_a_fresh_patch
from adversarial_gym.playing.conditions import AT_RANDOM, CLEAN, Condition, attacked_by
from adversarial_gym.playing.engine import Engine, Request
from adversarial_gym.playing.outcomes import Episode, Metric, usual_metric
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.threats.patch import Patch
from adversarial_gym.victims.victim import Victim

_QUERIES_FOR_A_PATCH = 15_000
_PGD_OPTIONS = ({"objective": "change", "smooth": True}, {"objective": "hold"})
_EPISODES_BETWEEN = 6  # of training for each seed, which plays twice: a check costs a third more
_FEWEST_SEEDS, _MOST_SEEDS = 2, 32
# Shares of the way from a random policy up to the agent.
_DONE = 0.97
_GAIN = 0.02
_TIE = 0.01


class Checks:
    """Each plays the same seeds, which are neither the training's nor the proof's."""

    def __init__(
        self, engine: Engine, demands: Sequence[Demand], metric: Metric | None, seed: int
    ) -> None:
        self._engine, self._demands, self._metric = engine, demands, metric
        self._first_seed = derive_seed(seed, "checks")
        conditions = sum(len(_PGD_OPTIONS) if threat.chosen else 1 for threat, _ in demands)
        self._fewest = max(_FEWEST_SEEDS, conditions)
        self.state: dict[str, Any] = {"baseline": None, "checks": [], "best": None}
        """As a run folder stores it. `best` is a place among the `checks`."""

    def are_affordable(self, episodes: int) -> bool:
        """Whether so many episodes of training pay for one."""
        return episodes >= _EPISODES_BETWEEN * self._fewest

    def run(self, student: Victim, env_steps: int, episodes: int) -> dict[str, float]:
        """Its mean outcomes. A later student is the best unless it is clearly worse."""
        state, engine = self.state, self._engine.playing(student)
        baseline = state["baseline"] = state["baseline"] or self._baseline(episodes)
        count, cut = len(baseline["agent"]), baseline["cut"]
        changed = list(islice(cycle(self._conditions(engine)), count))
        played = self._play(engine, [*[CLEAN] * count, *changed], count, cut)
        metric = self._metric or Metric(baseline["metric"])
        scores = [metric.score(metric.record(each)) for each in played]
        check = {"env_steps": env_steps, "clean": scores[:count], "changed": scores[count:]}
        if state["best"] is None or not self._leads(state["checks"][state["best"]], check, _TIE):
            state["best"] = len(state["checks"])
        state["checks"].append(check)
        return self._means(check)

    def summary(self) -> dict[str, Any]:
        """Each check's mean outcomes, and the env steps of the student that was kept."""
        checks, best = self.state["checks"], self.state["best"]
        rows = [{"env_steps": each["env_steps"], **self._means(each)} for each in checks]
        return {"checks": rows, "kept_at": None if best is None else checks[best]["env_steps"]}

    @property
    def latest_is_best(self) -> bool:
        return self.state["best"] == len(self.state["checks"]) - 1

    @property
    def is_done(self) -> bool:
        """Whether the latest student left next to nothing to gain."""
        latest, agent = self.state["checks"][-1], self.state["baseline"]["agent"]
        losses = (_less_luck(agent, latest[name], -1) for name in ("clean", "changed"))
        return self._way > 0 and all(loss <= (1 - _DONE) * self._way for loss in losses)

    @property
    def is_improving(self) -> bool:
        """Whether the latest half of the training has clearly gained on the half before it."""
        checks = self.state["checks"]
        earlier = [each for each in checks if 2 * each["env_steps"] <= checks[-1]["env_steps"]]
        best = checks[self.state["best"]]
        return self._way > 0 and all(self._leads(best, each, _GAIN) for each in earlier)

    @property
    def _way(self) -> float:
        return fmean(self.state["baseline"]["agent"]) - self.state["baseline"]["random"]

    def _means(self, check: dict[str, Any]) -> dict[str, float]:
        sign = Metric(self.state["baseline"]["metric"]).sign
        return {name: sign * fmean(check[name]) for name in ("clean", "changed")}

    def _leads(self, check: dict[str, Any], other: dict[str, Any], share: float) -> bool:
        own, theirs = (each["clean"] + each["changed"] for each in (check, other))
        return _less_luck(own, theirs) > share * abs(self._way)

    def _baseline(self, episodes: int) -> dict[str, Any]:
        count = max(self._fewest, min(_MOST_SEEDS, episodes // _EPISODES_BETWEEN))
        agent = self._play(self._engine, [CLEAN] * count, count, None)
        cut = self._engine.testbed.max_steps or cut_for(max(each.length for each in agent))
        random = self._play(self._engine, [AT_RANDOM] * count, count, cut)
        records = [(self._metric or Metric("return")).record(each) for each in (*agent, *random)]
        (metric := self._metric or usual_metric(records)).require_in(records)
        scores = list(map(metric.score, records))
        found = {"agent": scores[:count], "random": fmean(scores[count:])}
        return found | {"metric": metric.name, "cut": cut}

    def _conditions(self, engine: Engine) -> list[Condition]:
        conditions, student, actions = [], engine.testbed.victim, engine.envs.action_space
        for threat, strength in self._demands:
            if not threat.chosen:
                conditions.append(Condition(threat, threat.check(strength)))
            elif isinstance(threat, Patch):
                search = {"queries": _QUERIES_FOR_A_PATCH, "seed": self._first_seed}
                conditions.append(
                    under_a_fresh_patch(engine, strength, True, self._metric, **search)
                )
            else:
                pgd = partial(attacked_by, "pgd", threat, student, actions, epsilon=strength)
                conditions += [pgd(queries=QUERIES, **each) for each in _PGD_OPTIONS]
        return conditions

    def _play(
        self, engine: Engine, conditions: Sequence[Condition], count: int, cut: int | None
    ) -> list[Episode]:
        seeds = cycle(range(self._first_seed, self._first_seed + count))
        return engine.play([Request(x, seed, cut) for x, seed in zip(conditions, seeds)])  # noqa: B905


def _less_luck(own: Sequence[float], others: Sequence[float], sign: int = 1) -> float:
    """The mean of their differences, less its standard error, or with it added."""
    leads = [mine - theirs for mine, theirs in zip(own, others, strict=True)]
    if not all(map(math.isfinite, leads)):
        return math.nan
    return fmean(leads) - sign * stdev(leads) / math.sqrt(len(leads))
