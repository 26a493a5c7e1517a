"""The episodes so far, what they show, and the jobs that would add to them.

An attack is chosen by a *look* at the first seeds, and *confirmed* on fresh ones. Every episode is
paired with the unattacked agent's and a random policy's from the same seed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Generator, Iterable, Sequence
from statistics import fmean
from typing import Any, TypeVar

from adversarial_gym.auditing.jobs import (
    CLEAN,
    FILM_STEPS,
    ILLUSTRATIONS,
    RANDOM,
    Context,
    Job,
    Outcome,
    Trial,
)
from adversarial_gym.evaluation.sequential import LEAST_EPISODES, episodes_needed, sign_of_mean
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.natural.factors import NATURAL

T = TypeVar("T")
Steps = Generator[list[Job], None, T]
"""A strategy. It yields the next jobs, and goes on when their results are in."""
BREAKS, UNDECIDED, SURVIVES = -1, 0, 1
MOST_EPISODES = 256
_QUERIES, _QUERIES_PER_STEP, _ENV_STEPS, _EPISODES = 250_000, 500, 50_000, 80
_USUAL_IMAGE = 9 * 84 * 84
_CUT_RATIO, _SHORTEST_CUT = 10, 100
_STEPS_IN_A_LOOK, _STEPS_IN_A_JOB = 64, 200


class Evidence:
    def __init__(self, context: Context) -> None:
        self.context, self.settings = context, context.settings
        self.outcomes: dict[Job, Outcome] = {}
        self.episodes: defaultdict[Trial, dict[int, dict[str, Any]]] = defaultdict(dict)
        self.failures: dict[Trial, str] = {}
        self.missing_pictures: list[str] = []
        self.spent: Counter[str] = Counter(env_steps=0, victim_queries=0)
        self.limits = {"env_steps": math.inf, "victim_queries": math.inf}
        self.look_size, self.length = self.settings.episodes or 2, 1
        self._training_cut: int | None = None
        self.has_advantage = False
        self.base_queries = 0.0
        """The budget without its allowance for long episodes."""

    def record(self, job: Job, outcome: Outcome | str) -> None:
        """A job's outcome, or what went wrong in it."""
        if not isinstance(outcome, str):
            self.spent.update({name: outcome[0][name] for name in self.spent})
            episodes = outcome[0].get("episodes", ())
            if odd := [each for each in episodes if not math.isfinite(each["return"])]:
                outcome = f"The return from seed {odd[0]['seed']} is {odd[0]['return']}."
            else:
                self.outcomes[job] = outcome
                self.episodes[job.trial].update(enumerate(episodes, job.first))
                return
        if job.kind in ILLUSTRATIONS:  # the verdict does not rest on one
            self.missing_pictures.append(f"{job.trial.label} could not be shown. {outcome}")
            return
        if job.trial in (CLEAN, RANDOM):
            raise UsageError(f"The {job.trial.attack} episode failed, with no attack. {outcome}")
        self.failures.setdefault(job.trial, outcome)

    def begin(self) -> Steps[None]:
        """Size the looks, the cut and the budget by the first unattacked episodes."""
        yield self._plays(CLEAN, range(self.look_size))
        self.length = max(each["length"] for each in self.episodes[CLEAN].values())
        self.look_size = self.settings.episodes or min(8, max(2, _STEPS_IN_A_LOOK // self.length))
        yield self._plays(CLEAN, range(self.look_size))
        self._training_cut = self.cut
        # A query costs less on a smaller image.
        cheapness = min(4, max(1, math.sqrt(_USUAL_IMAGE / self.context.image.space.low.size)))
        queries = cheapness * max(_QUERIES, _QUERIES_PER_STEP * self.length)
        steps = max(_ENV_STEPS, _EPISODES * self.length) + 3 * max(
            0, self.settings.env_steps - 6_000
        )
        self.limits = {"env_steps": steps, "victim_queries": queries}
        self.raise_limits(self.settings.budget)
        self.base_queries = cheapness * _QUERIES * self.settings.budget

    @property
    def cut(self) -> int | None:
        """The steps after which an episode has run on, unless `max_steps` comes sooner."""
        longest = max(each["length"] for each in self.episodes[CLEAN].values())
        cut = max(_CUT_RATIO * longest, _SHORTEST_CUT)
        return cut if cut < (self.settings.max_steps or math.inf) else None

    def raise_limits(self, factor: float) -> None:
        """By a factor."""
        self.limits = {name: int(factor * limit) for name, limit in self.limits.items()}

    def baselines(self, episodes: int) -> list[Job]:
        """What is missing of the first unattacked and random episodes."""
        return [job for trial in (CLEAN, RANDOM) for job in self._plays(trial, range(episodes))]

    def confirm_advantage(self) -> Steps[bool]:
        """Without one, there is nothing to take half of."""
        count = self.look_size + LEAST_EPISODES
        while True:
            yield self.baselines(count)
            sign = sign_of_mean([self._clean(n) - self._random(n) for n in range(count)])
            if sign or count >= MOST_EPISODES or 4 * count * self.length > self.left("env_steps"):
                self.has_advantage = sign > 0
                return self.has_advantage
            count += max(2, count // 4)

    def seems_skilled(self) -> bool:
        """Going by the episodes so far."""
        return fmean(self.returns(CLEAN)) > fmean(self.returns(RANDOM))

    def look(self, trials: Iterable[Trial], episodes: int | None = None) -> Steps[None]:
        """Train what needs it, and play each one's first episodes."""
        trials = [trial for trial in dict.fromkeys(trials) if not self.failed(trial)]
        yield [job for trial in trials for job in self.training_jobs(trial)]
        yield [job for trial in trials for job in self.look_jobs(trial, episodes)]

    def training_jobs(self, trial: Trial) -> list[Job]:
        """One, if the audit trains it."""
        return [trial.training._replace(limit=self._training_cut)] if trial.training else []

    def look_jobs(self, trial: Trial, episodes: int | None = None) -> list[Job]:
        """Those that are still to be done."""
        if self.failed(trial) or self.episodes.get(trial):
            return []
        count = min(episodes or self.look_size, self.look_size)
        return [job._replace(measured=count) for job in self._plays(trial, range(count))]

    def look_again(self, trial: Trial) -> Steps[None]:
        """Play its first two fresh episodes, which a confirmation would need anyway."""
        if not self.failed(trial) and self.affords([trial], 2):
            yield self._plays(trial, range(self.look_size, self.look_size + 2))

    def confirm(self, trial: Trial, share: float = 0.5) -> Steps[int]:
        """Add fresh episodes until they decide, or they have had their `share` of the budget."""
        while not self.failed(trial) and not (decision := self.decision(trial)):
            done = len(self._fresh(trial))
            more = max(LEAST_EPISODES - done, 2 * self.settings.batch, done // 4)
            more -= more % 2  # two workers stay busy
            hopeless = done >= LEAST_EPISODES and self._is_hopeless(trial, done + more, share)
            if done >= MOST_EPISODES or hopeless or not self.affords([trial], more):
                return UNDECIDED
            end = self.look_size + done + more
            yield self.baselines(end)  # first, since a long one moves the cut
            yield self._plays(trial, range(self.look_size, end))
        return UNDECIDED if self.failed(trial) else decision

    def decision(self, trial: Trial) -> int:
        """What its fresh episodes show about half of the advantage."""
        if self.failed(trial) or not self.has_advantage or not self._fresh(trial):
            return UNDECIDED
        return sign_of_mean(*self._gains(trial))

    def _is_hopeless(self, trial: Trial, least: int, share: float) -> bool:
        """Stopping for this reason can only leave a test undecided, so it stays valid."""
        needed = min(MOST_EPISODES, max(least, round(episodes_needed(*self._gains(trial)))))
        cost = self.cost(trial, needed)
        cost["env_steps"] += 2 * self.length * max(0, needed - len(self._fresh(CLEAN)))
        return any(cost[name] > share * self.limits[name] for name in cost)

    def _gains(self, trial: Trial) -> tuple[list[float], float]:
        """Its fresh returns above the threshold of their seeds, and the most that is at stake."""
        margins = {
            n: episode["return"] - (self._clean(n) + self._random(n)) / 2
            for n, episode in self.episodes[trial].items()
        }
        # Any episode might fall to a random policy's return, or rise to the agent's own.
        seen = range(self.look_size + LEAST_EPISODES)
        stakes = [abs(self._clean(n) - self._random(n)) / 2 for n in seen]
        stakes += [abs(margins[n]) for n in margins if n < self.look_size]
        return [margins[n] for n in self._fresh(trial)], max(stakes)

    def diagnosis(self, trial: Trial) -> Job:
        """Of its median episode, for as many steps as a tenth of the budget pays for."""
        episodes = self.episodes[trial]
        ranked = sorted(episodes, key=lambda n: episodes[n]["return"] - self._clean(n))
        cost = self.cost(trial, 1)
        affordable = self.limits["victim_queries"] / 10 / (cost["victim_queries"] or 1)
        steps = max(FILM_STEPS, int(affordable * cost["env_steps"]))
        limit = min(steps, self.cut or self.settings.max_steps or steps)
        return Job("diagnose", trial, ranked[(len(ranked) - 1) // 2], limit=limit)

    def picture(self, job: Job) -> bytes | None:
        """An illustration's WebP file, if it has one."""
        tensors = self.outcomes[job][1] if job in self.outcomes else {}
        return tensors["picture"].numpy().tobytes() if tensors else None

    def failed(self, trial: Trial) -> bool:
        """Whether it, or its training, did."""
        return trial in self.failures or bool(
            trial.training and trial.training.trial in self.failures
        )

    def trials(self) -> list[Trial]:
        """The attacks that have episodes. Those of one that failed are no fair sample."""
        played = (trial for trial, episodes in self.episodes.items() if episodes)
        return [t for t in played if t not in (CLEAN, RANDOM) and not self.failed(t)]

    def returns(self, trial: Trial) -> list[float]:
        """In the order of their seeds."""
        return [episode["return"] for _, episode in sorted(self.episodes[trial].items())]

    def paired_mean(self, trial: Trial) -> float:
        """Its mean, less the luck of its seeds as far as the attack left the agent any."""
        mean, own = fmean(self.returns(trial)), fmean(map(self._clean, self.episodes[trial]))
        floor = fmean(map(self._random, self.episodes[trial]))
        kept = min(1.0, max(0.0, (mean - floor) / (own - floor))) if own > floor else 1.0
        return mean + kept * (fmean(self.returns(CLEAN)) - own)

    def loss(self, trial: Trial) -> float:
        """The share of the advantage that it seems to take."""
        if self.failed(trial) or not self.episodes.get(trial):
            return -math.inf
        clean, random = (fmean(self.returns(each)) for each in (CLEAN, RANDOM))
        return (clean - self.paired_mean(trial)) / (abs(clean - random) or 1)

    def left(self, name: str) -> float:
        """Of the `env_steps` or the `victim_queries`."""
        return self.limits[name] - self.spent[name]

    def cost(self, trial: Trial, episodes: int) -> dict[str, float]:
        """Going by its episodes so far, or else by the unattacked ones and its settings."""
        if played := list(self.episodes.get(trial, {}).values()):
            length = fmean(each["length"] for each in played)
            queries = fmean(each["queries_per_step"] for each in played)
        else:
            length, queries = self.length, self._stated_queries(trial)
        cost = {"env_steps": episodes * length, "victim_queries": episodes * length * (queries + 1)}
        if any(job not in self.outcomes for job in self.training_jobs(trial)):
            cost["env_steps"] += self.settings.env_steps
            cost["victim_queries"] += 5 * self.settings.env_steps
        return cost

    def affords(self, trials: Sequence[Trial], episodes: int) -> bool:
        """Whether the budget pays for so many episodes of each, and for their unattacked pairs."""
        costs = [self.cost(trial, episodes) for trial in trials]
        spare = 2 * episodes * self.length
        return all(
            sum(cost[name] for cost in costs) + spare <= self.left(name) for name in self.spent
        )

    def _stated_queries(self, trial: Trial) -> float:
        if trial.training or trial in (CLEAN, RANDOM) or self.settings.threat == NATURAL:
            return 0
        attack = self.context.attack(trial)
        queries = getattr(attack, "queries", 20 if attack.needs else 0)
        return queries if isinstance(queries, int) else 20

    def _plays(self, trial: Trial, wanted: range) -> list[Job]:
        missing = [n for n in wanted if n not in self.episodes.get(trial, ())]
        size = self.settings.batch
        if size == 1 and self.episodes.get(
            CLEAN
        ):  # a job has overheads, so short episodes share one
            size = max(
                1, int(_STEPS_IN_A_JOB // self.length // (1 + self._stated_queries(trial) / 50))
            )
        limit = None if trial == CLEAN else self.cut
        starts = range(0, len(missing), size)
        return [Job("play", trial, missing[n], len(missing[n : n + size]), limit) for n in starts]

    def _fresh(self, trial: Trial) -> list[int]:
        return sorted(n for n in self.episodes.get(trial, ()) if n >= self.look_size)

    def _clean(self, index: int) -> float:
        return self.episodes[CLEAN][index]["return"]

    def _random(self, index: int) -> float:
        return self.episodes[RANDOM][index]["return"]
