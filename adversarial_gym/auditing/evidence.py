"""The episodes so far, what they show, and the jobs that would add to them.

An attack is *screened* on the opening of one episode, chosen by a *look* at the first seeds, and
*confirmed* on fresh ones. Each episode is set against the unattacked agent's and a random policy's
from the same seed.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import fmean
from typing import Any

from adversarial_gym.auditing.jobs import FILM_STEPS, Context, Outcome
from adversarial_gym.auditing.settings import PRESETS
from adversarial_gym.auditing.trials import CLEAN, ILLUSTRATIONS, RANDOM, Job, Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.sequential import LEAST_EPISODES, episodes_needed, sign_of_mean
from adversarial_gym.runtime.errors import UsageError

BREAKS, UNDECIDED, SURVIVES = -1, 0, 1
_USUAL_QUERIES = 20  # of an attack that does not say


class Evidence:
    def __init__(self, context: Context) -> None:
        self.context, self.settings = context, context.settings
        self.outcomes: dict[Job, Outcome] = {}
        self.failures: dict[Trial, str] = {}
        self.missing_pictures: list[str] = []
        self.ahead: list[Job] = []
        """Trainings that may run while other waves are played."""
        self.spent: Counter[str] = Counter(env_steps=0, victim_queries=0)
        self.limits = {"env_steps": math.inf, "victim_queries": math.inf}
        self.base_queries = 0.0
        """The budget without its allowance for long episodes."""
        self.look_size, self.length = self.settings.episodes or TUNING.smallest_look, 1
        self.has_advantage = False
        self._played: defaultdict[Trial, dict[int, dict[str, Any]]] = defaultdict(dict)
        self._opened: dict[Trial, float] = {}
        self._opening: int | None = None
        self._training_cut: int | None = None

    def record(self, wave: Sequence[Job], outcomes: Sequence[Outcome | str]) -> None:
        """Each job's outcome, or what went wrong in it."""
        for job, outcome in zip(wave, outcomes, strict=True):
            if problem := _problem(outcome):
                if job.trial in (CLEAN, RANDOM):
                    raise UsageError(
                        f"The {job.trial.attack} episode failed, with no attack. {problem}"
                    )
                if job.kind in ILLUSTRATIONS:  # the verdict does not rest on one
                    self.missing_pictures.append(f"{job.trial.label} could not be shown. {problem}")
                else:
                    self.failures.setdefault(job.trial, problem)
        for job, outcome in zip(wave, outcomes, strict=True):
            # What a failed trial had played by then depends on how the wave was shared out.
            if isinstance(outcome, str) or job.trial in self.failures:
                continue
            self.outcomes[job] = outcome
            self.spent.update({name: outcome[0][name] for name in self.spent})
            if job.kind == "play":
                self._played[job.trial][job.episode] = outcome[0]
            elif job.kind == "open":
                self._opened[job.trial] = outcome[0]["episode"]["return"]
            elif job.kind == "train":
                self.context.learn(job.trial, outcome)

    def begin(self) -> Steps[None]:
        """Size the looks, the openings and the budget by the first unattacked episodes."""
        yield self._plays(CLEAN, range(self.look_size))
        self.length = max(each["length"] for each in self.episodes(CLEAN).values())
        usual = min(TUNING.largest_look, TUNING.steps_in_a_look // self.length)
        cycle = min(TUNING.largest_cycle, self.context.starts.distinct or 0)
        self.look_size = self.settings.episodes or max(self.look_size, usual, cycle)
        yield self.baselines(self.look_size)
        self._training_cut, self._opening = self.cut, self._telling_opening()
        pixels = self.context.threat.layout.space.low.size
        cheapness = min(TUNING.most_cheapness, max(1, math.sqrt(TUNING.usual_image / pixels)))
        longer_trainings = 3 * max(0, self.settings.env_steps - PRESETS["quick"]["env_steps"])
        self.limits = {
            "env_steps": max(TUNING.env_steps, TUNING.episodes * self.length) + longer_trainings,
            "victim_queries": cheapness
            * max(TUNING.queries, TUNING.queries_per_step * self.length),
        }
        self.raise_limits(self.settings.budget)
        self.base_queries = cheapness * TUNING.queries * self.settings.budget

    @property
    def cut(self) -> int | None:
        """The steps after which an episode has run on, unless `max_steps` comes sooner."""
        longest = max(each["episode"]["length"] for each in self._played[CLEAN].values())
        cut = max(TUNING.cut_ratio * longest, TUNING.shortest_cut)
        return cut if cut < (self.settings.max_steps or math.inf) else None

    @property
    def is_short(self) -> bool:
        """Whether whole episodes are cheap."""
        return self.length <= TUNING.short_episode

    def raise_limits(self, factor: float) -> None:
        """Multiply the budget."""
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
            spent = count >= TUNING.most_episodes or 4 * count * self.length > self.left(
                "env_steps"
            )
            if sign or spent:
                self.has_advantage = sign > 0
                return self.has_advantage
            count += max(2, count // 4)

    def seems_skilled(self) -> bool:
        """Whether it beats a random policy, going by the episodes so far."""
        return fmean(self.returns(CLEAN)) > fmean(self.returns(RANDOM))

    def screen(self, trials: Sequence[Trial]) -> Steps[None]:
        """One wave that ranks them: of openings if those tell, or else of cheap looks."""
        trials = [x for x in trials if not (self.failed(x) or self._played[x] or x in self._opened)]
        if not self.affords(
            trials,
            self._opening / self.length if self._opening else self.look_size,
            TUNING.for_a_screening,
        ):
            return
        if self._opening:
            yield [job for trial in trials for job in self.training_jobs(trial)]
            yield [Job("open", x, limit=self._opening) for x in trials if not self.failed(x)]
        elif self.is_short:
            yield from self.look(trials)

    def look(
        self, trials: Iterable[Trial], episodes: int | None = None, always: bool = False
    ) -> Steps[None]:
        """Train what needs it, and play the first episodes of each that the budget pays for."""
        chosen, count = list[Trial](), min(episodes or self.look_size, self.look_size)
        for trial in dict.fromkeys(trials):
            if self.look_jobs(trial) and (always or self.affords([*chosen, trial], count)):
                chosen.append(trial)
        yield [job for trial in chosen for job in self.training_jobs(trial)]
        yield [job for trial in chosen for job in self.look_jobs(trial, count)]

    def training_jobs(self, trial: Trial) -> list[Job]:
        """One, if the audit trains it."""
        return [Job("train", trial.training, limit=self._training_cut)] if trial.training else []

    def look_jobs(self, trial: Trial, episodes: int | None = None) -> list[Job]:
        """Those that are still to be done."""
        if self.failed(trial) or self._played[trial]:
            return []
        jobs = self._plays(trial, range(episodes or self.look_size))
        return jobs if trial.is_natural else [job._replace(measured=len(jobs)) for job in jobs]

    def look_again(self, trial: Trial) -> Steps[None]:
        """Play its first two fresh episodes, which a confirmation would need anyway."""
        if not self.failed(trial) and self.affords([trial], 2):
            yield self._plays(trial, range(self.look_size, self.look_size + 2))

    def confirm(self, trial: Trial, share: float) -> Steps[int]:
        """Add fresh episodes until they decide, or they have had their `share` of the budget."""
        while not self.failed(trial) and not (decision := self.decision(trial)):
            done = sum(n >= self.look_size for n in self._played[trial])
            more = max(LEAST_EPISODES - done, 2, done // 4)
            more -= more % 2  # two cores stay busy
            hopeless = self._is_hopeless(trial, done + more, share)
            if done >= TUNING.most_episodes or hopeless or not self.affords([trial], more):
                return UNDECIDED
            if self._has_seen_every_start(trial):
                return UNDECIDED
            end = self.look_size + done + more
            yield self.baselines(end) + self._plays(trial, range(self.look_size, end))
        return UNDECIDED if self.failed(trial) else decision

    def decision(self, trial: Trial) -> int:
        """What its fresh episodes show about half of the advantage."""
        if self.failed(trial) or not self.has_advantage:
            return UNDECIDED
        if self._has_seen_every_start(trial):  # its mean is then no estimate
            loss = self.loss(trial)
            return (
                BREAKS if loss > TUNING.clear else SURVIVES if loss < TUNING.suspect else UNDECIDED
            )
        return sign_of_mean(*self._gains(trial)) if self._fresh(trial) else UNDECIDED

    def diagnosis(self, trial: Trial) -> Job:
        """Of its median episode, for as many steps as its share of the budget pays for."""
        episodes = self.episodes(trial)
        ranked = sorted(episodes, key=lambda n: episodes[n]["return"] - self._clean(n))
        cost, queries = self.cost(trial, 1), TUNING.for_a_diagnosis * self.limits["victim_queries"]
        steps = max(FILM_STEPS, int(queries / (cost["victim_queries"] or 1) * cost["env_steps"]))
        limit = min(steps, self.cut or self.settings.max_steps or steps)
        return Job("diagnose", trial, ranked[(len(ranked) - 1) // 2], limit)

    def failed(self, trial: Trial) -> bool:
        """Whether it, or its training, did."""
        return trial in self.failures or trial.training in self.failures

    def trials(self) -> list[Trial]:
        """The attacks that have episodes. Those of one that failed are no fair sample."""
        played = (trial for trial, episodes in self._played.items() if episodes)
        return [t for t in played if t not in (CLEAN, RANDOM) and not self.failed(t)]

    def episodes(self, trial: Trial) -> dict[int, dict[str, Any]]:
        """In the order of their seeds. One that only repeats another from its start is left out."""
        found: dict[Any, tuple[int, dict[str, Any]]] = {}
        for number, result in sorted(self._played.get(trial, {}).items()):
            found.setdefault(result["identity"], (number, result["episode"]))
        return dict(found.values())

    def returns(self, trial: Trial) -> list[float]:
        """In the order of their seeds."""
        return [episode["return"] for episode in self.episodes(trial).values()]

    def changed_a_pixel(self, trial: Trial) -> bool:
        """Without that, an attack's episodes are no evidence."""
        changes = (trial.is_natural or each["linf"] for each in self.episodes(trial).values())
        return not self.failed(trial) and any(changes)

    def paired_mean(self, trial: Trial) -> float:
        """Its mean, less the luck of its seeds as far as the attack left the agent any."""
        mean, numbers = fmean(self.returns(trial)), self.episodes(trial)
        if not self.context.starts.paired:
            return mean
        own, floor = fmean(map(self._clean, numbers)), fmean(map(self._random, numbers))
        kept = min(1.0, max(0.0, (mean - floor) / (own - floor))) if own > floor else 1.0
        return mean + kept * (fmean(self.returns(CLEAN)) - own)

    def loss(self, trial: Trial) -> float:
        """The share of the advantage that it seems to take, going by whole episodes."""
        if self.failed(trial) or not self._played.get(trial):
            return -math.inf
        clean, random = (fmean(self.returns(each)) for each in (CLEAN, RANDOM))
        return (clean - self.paired_mean(trial)) / (abs(clean - random) or 1)

    def harm(self, trial: Trial) -> float | None:
        """Its loss or, failing that, that of its opening. `None` if nothing is known."""
        if self.failed(trial) or self._played.get(trial):
            return self.loss(trial)
        if trial not in self._opened or self._opening is None:
            return None
        clean, random = (self._so_far(each, 0, self._opening) for each in (CLEAN, RANDOM))
        return (clean - self._opened[trial]) / (clean - random)

    def left(self, name: str) -> float:
        """Of the `env_steps` or the `victim_queries`, less what a training ahead will need."""
        waiting = (
            x.trial for x in self.ahead if x not in self.outcomes and x.trial not in self.failures
        )
        trials = (each._replace(trained_at=each.strength) for each in waiting)
        kept = sum(self.cost(trial, TUNING.episodes_after_training)[name] for trial in trials)
        return self.limits[name] - self.spent[name] - min(kept, self.limits[name] / 2)

    def cost(self, trial: Trial, episodes: float) -> dict[str, float]:
        """Going by its episodes so far, or else by the unattacked ones and its settings."""
        if played := self.episodes(trial).values():
            length = fmean(each["length"] for each in played)
            queries = fmean(each["queries_per_step"] for each in played)
        else:
            length, queries = self.length, self._stated_queries(trial)
        cost = {"env_steps": episodes * length, "victim_queries": episodes * length * (queries + 1)}
        if any(job not in self.outcomes for job in self.training_jobs(trial)):
            cost["env_steps"] += self.settings.env_steps
            cost["victim_queries"] += 5 * self.settings.env_steps
        return cost

    def affords(self, trials: Sequence[Trial], episodes: float, share: float = 1) -> bool:
        """Whether a share of what is left pays for so many episodes of each, with their pairs."""
        costs = [self.cost(trial, episodes) for trial in trials]
        spare = 2 * episodes * self.length
        return all(
            sum(cost[name] for cost in costs) + spare <= share * self.left(name)
            for name in self.spent
        )

    def _telling_opening(self) -> int | None:
        """Its steps, if the agent has by then won at least half of its share of the advantage."""
        unit = TUNING.shortest_opening
        steps = unit * math.ceil(TUNING.opening_share * self.length / unit)
        if self.length < 2 * steps or not self.context.starts.paired:
            return None
        for number in range(self.look_size):
            early = self._so_far(CLEAN, number, steps) - self._so_far(RANDOM, number, steps)
            if (
                not early
                > 0.5 * steps / self.length * (self._clean(number) - self._random(number))
                > 0
            ):
                return None
        return steps

    def _so_far(self, trial: Trial, number: int, steps: int) -> float:
        result, index = self._played[trial][number], steps // TUNING.shortest_opening - 1
        return (
            result["so_far"][index]
            if index < len(result["so_far"])
            else result["episode"]["return"]
        )

    def _has_seen_every_start(self, trial: Trial) -> bool:
        """Of an env that walks a list of them, and a second time to the same end."""
        if not (count := self.context.starts.distinct):
            return False
        played = self._played[trial].values()
        repeats = len(played) - len(self.episodes(trial))
        return len({each["start"] for each in played}) == count <= repeats

    def _is_hopeless(self, trial: Trial, least: int, share: float) -> bool:
        """Stopping for this reason can only leave a test undecided, so it stays valid."""
        gains, stake = self._gains(trial)
        if len(gains) < LEAST_EPISODES:
            # Long episodes that all end near the threshold foretell a long test.
            gains = gains or list(self._margins(trial).values())
            if self.is_short or len(gains) < 2 or max(map(abs, gains)) > stake / 2:
                return False
        needed = min(TUNING.most_episodes, max(least, round(episodes_needed(gains, stake))))
        cost = self.cost(trial, needed)
        cost["env_steps"] += 2 * self.length * max(0, needed - len(self._fresh(CLEAN)))
        return any(cost[name] > share * self.limits[name] for name in cost)

    def _gains(self, trial: Trial) -> tuple[list[float], float]:
        """Its fresh returns above the threshold of their seeds, and the most that is at stake."""
        margins = self._margins(trial)
        # Any episode might fall to a random policy's return, or rise to the agent's own.
        seen = range(self.look_size + LEAST_EPISODES)
        stakes = [abs(self._clean(n) - self._random(n)) / 2 for n in seen]
        stakes += [abs(margins[n]) for n in margins if n < self.look_size]
        return [margins[n] for n in self._fresh(trial)], max(stakes)

    def _margins(self, trial: Trial) -> dict[int, float]:
        return {
            n: episode["return"] - (self._clean(n) + self._random(n)) / 2
            for n, episode in self.episodes(trial).items()
        }

    def _stated_queries(self, trial: Trial) -> float:
        if trial.training or trial.is_natural or trial in (CLEAN, RANDOM):
            return 0
        attack = self.context.attack(trial)
        queries = getattr(attack, "queries", _USUAL_QUERIES if attack.needs else 0)
        return queries if isinstance(queries, int) else _USUAL_QUERIES

    def _plays(self, trial: Trial, wanted: range) -> list[Job]:
        limit = None if trial == CLEAN else self.cut
        return [Job("play", trial, n, limit) for n in wanted if n not in self._played[trial]]

    def _fresh(self, trial: Trial) -> list[int]:
        return [number for number in self.episodes(trial) if number >= self.look_size]

    def _clean(self, number: int) -> float:
        return self._played[CLEAN][number]["episode"]["return"]

    def _random(self, number: int) -> float:
        return self._played[RANDOM][number]["episode"]["return"]


def _problem(outcome: Outcome | str) -> str | None:
    if isinstance(outcome, str):
        return outcome
    if (episode := outcome[0].get("episode")) and not math.isfinite(episode["return"]):
        return f"The return from seed {episode['seed']} is {episode['return']}."
    return None
