"""The jobs that would add to an audit's records, and the budget that pays for them.

An attack is *screened* on the opening of one episode, chosen by a *look* at the first seeds, and
*confirmed* on more.
"""

import math
from collections.abc import Iterable, Sequence
from statistics import fmean

from adversarial_gym.auditing.jobs import FILM_STEPS, Context
from adversarial_gym.auditing.records import FLOOR_TRIALS, Records
from adversarial_gym.auditing.settings import PRESETS
from adversarial_gym.auditing.trials import BASELINES, BLIND, CLEAN, RANDOM, Job, Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.statistics import (
    LEAST_EPISODES,
    TELLING_EPISODES,
    UNDECIDED,
    differences,
    least_episodes,
)
from adversarial_gym.evaluation.threshold import choose_floor
from adversarial_gym.playing.outcomes import RETURN, Record, usual_metric


class Evidence(Records):
    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self.ahead: list[Job] = []
        """Trainings that may run while other waves are played."""
        self.limits = {"env_steps": math.inf, "victim_queries": math.inf}
        self.base_queries = 0.0
        """The budget without its allowance for long episodes."""
        self.length, self._fewest_baselines = 1, LEAST_EPISODES
        self._training_cut: int | None = None

    def begin(self, first_try: Trial | None = None) -> Steps[bool]:
        """Say whether the agent has anything to lose. `first_try` plays beside the baselines."""
        yield self._plays(CLEAN, range(self.look_size))
        self._size_the_work()
        self._choose_metric()
        self.first_try, self._training_cut = first_try, self.cut
        count = self._fewest_baselines = max(self.look_size, least_episodes(self.length))
        enough = max(self.look_size, LEAST_EPISODES)
        wave = self._baselines_of((CLEAN, RANDOM), count)
        if first_try and self.affords([first_try], enough):
            wave += self._look_jobs(first_try, enough)
        yield wave
        played = self._choose_metric()
        self.metric.require_in(played)
        self.has_skill = yield from self._confirm_skill(count)
        self.reconsider()
        return self.has_skill

    def find_floor(self) -> Steps[None]:
        """It is no lower than a random policy, so a break that was confirmed before it stands."""
        count, actions = self._fewest_baselines, self.context.action_space
        for number in range(count):
            habits = self._played[CLEAN][number].get("habits", ())
            self.context.habits.extend(actions.from_jsonable(habits) if habits else ())
        while self.has_skill:
            yield self._baselines_of(BASELINES, count)
            scores = ([self._score(trial, n) for n in range(count)] for trial in BASELINES)
            (floor, may_rise), more = choose_floor(*scores), count // 2
            is_cheap = self.affords([BLIND], more, TUNING.for_the_floor)
            if not (may_rise and is_cheap and count < TELLING_EPISODES):
                if trial := FLOOR_TRIALS[floor]:
                    yield self._plays(trial, range(len(self._played[CLEAN])))
                self.floor = floor
                break
            count += more
        self.opening = self._telling_opening()
        self.reconsider()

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

    def raise_limits(self, factor: float = 1, **more: float) -> None:
        """Multiply the budget, or add to it. It never passes the user's cap."""
        self.limits = {k: int(factor * x + more.get(k, 0)) for k, x in self.limits.items()}
        self.limits["victim_queries"] = min(self.limits["victim_queries"], self.context.max_queries)

    def finish_ahead(self) -> Steps[None]:
        """Wait for the trainings, and see that enough is left to play what they made."""
        yield self.ahead
        due = 2 * TUNING.episodes_after_training * self.length * bool(self.ahead)  # with the pairs
        self.raise_limits(**{name: max(0, due - self.left(name)) for name in self.spent})

    def baselines(self, episodes: int) -> list[Job]:
        """What is missing for the thresholds of the first seeds."""
        return self._baselines_of(filter(None, (CLEAN, FLOOR_TRIALS[self.floor])), episodes)

    def screen(self, trials: Sequence[Trial]) -> Steps[None]:
        """One wave that ranks them: of openings if those tell, or else of cheap looks."""
        trials = [x for x in trials if not (self.failed(x) or self._played[x] or x in self._opened)]
        episodes = self.opening / self.length if self.opening else self.look_size
        if not self.affords(trials, episodes, TUNING.for_a_screening):
            return
        if self.opening:
            yield [job for trial in trials for job in self.training_jobs(trial)]
            yield [Job("open", x, limit=self.opening) for x in trials if not self.failed(x)]
        elif self.is_short:
            yield from self.look(trials)

    def look(
        self, trials: Iterable[Trial], episodes: int | None = None, always: bool = False
    ) -> Steps[None]:
        """Train what needs it, and play the first episodes of each that the budget pays for."""
        chosen, count = list[Trial](), min(episodes or self.look_size, self.look_size)
        always &= self.context.max_queries == math.inf
        for trial in dict.fromkeys(trials):
            if self._look_jobs(trial, count) and (always or self.affords([*chosen, trial], count)):
                chosen.append(trial)
        yield [job for trial in chosen for job in self.training_jobs(trial)]
        yield self.baselines(count) + [x for trial in chosen for x in self._look_jobs(trial, count)]

    def training_jobs(self, trial: Trial) -> list[Job]:
        """One, if the audit trains it."""
        return [Job("train", trial.training, limit=self._training_cut)] if trial.training else []

    def more(self, trial: Trial, episodes: int) -> list[Job]:
        """Its next fresh episodes, with the baselines of their seeds."""
        first = 0 if trial == CLEAN else self.first_fresh(trial)
        end = max(first, *(number + 1 for number in self._played[trial])) + episodes
        return self.baselines(end) + self._plays(trial, range(first, end))

    def look_again(self, trial: Trial) -> Steps[None]:
        """Play its first two fresh episodes, which a confirmation would need anyway."""
        if not (self.failed(trial) or self.fresh(trial)) and self.affords([trial], 2):
            yield self.more(trial, 2)

    def confirm(self, trial: Trial, share: float, least_loss: float = -math.inf) -> Steps[int]:
        """Add episodes until they decide, or they have had their `share` of the budget.

        It gives up on a break once the loss has fallen under `least_loss`.
        """
        while not self.failed(trial) and not (decision := self.decision(trial)):
            done, stands = len(self._played[trial]), fmean(self._margins(trial).values()) >= 0
            test = self.test(trial, fresh=not stands)
            missing = (test.least if stands else LEAST_EPISODES) - len(test.values)
            more = max(missing, 2, done // 4)
            more += more % 2  # two cores stay busy
            if (
                done >= TUNING.most_episodes
                or (self.loss(trial) < least_loss and len(self.fresh(trial)) >= LEAST_EPISODES)
                or self.has_seen_every_start(trial)
                or self._is_hopeless(trial, done + more, share)
                or not self.affords([trial], more)
            ):
                return UNDECIDED
            yield self.more(trial, more)
        return UNDECIDED if self.failed(trial) else decision

    def diagnosis(self, trial: Trial) -> Job:
        """Of its median failure, for as many steps as its share of the budget pays for."""
        margins = self._margins(trial)
        ranked = sorted(margins, key=margins.__getitem__)
        ranked = [number for number in ranked if margins[number] < 0] or ranked
        cost, queries = self.cost(trial, 1), TUNING.for_a_diagnosis * self.limits["victim_queries"]
        steps = max(FILM_STEPS, int(queries / (cost["victim_queries"] or 1) * cost["env_steps"]))
        limit = min(steps, self.cut or self.settings.max_steps or steps)
        return Job("diagnose", trial, ranked[(len(ranked) - 1) // 2], limit)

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
            length, queries = self.length, self.context.stated_queries(trial) / self.context.chunk
        queries += 1 / self.context.chunk  # the agent's own decisions
        cost = {"env_steps": episodes * length, "victim_queries": episodes * length * queries}
        if any(job not in self.outcomes for job in self.training_jobs(trial)):
            cost["env_steps"] += self.context.training_steps(trial)
            cost["victim_queries"] += self.context.training_queries(trial)
        return cost

    def affords(self, trials: Sequence[Trial], episodes: float, share: float = 1) -> bool:
        """Whether a share of what is left pays for so many episodes of each, with their pairs."""
        costs = [self.cost(trial, episodes) for trial in trials]
        spare = 2 * episodes * self.length
        return all(
            sum(cost[name] for cost in costs) + spare <= share * self.left(name)
            for name in self.spent
        )

    def _choose_metric(self) -> list[Record]:
        """By the baselines' episodes so far, which it returns."""
        played = [each for trial in BASELINES for each in self.episodes(trial).values()]
        may_be_a_rate = 0 <= (self.settings.threshold or 0) <= 1
        self.metric = self.context.metric or (usual_metric(played) if may_be_a_rate else RETURN)
        return played

    def _size_the_work(self) -> None:
        """The looks and the budget, by the first unattacked episodes."""
        self.length = max(each["length"] for each in self.episodes(CLEAN).values())
        usual = min(TUNING.largest_look, TUNING.steps_in_a_look // self.length)
        cycle = min(TUNING.largest_cycle, self.context.starts.distinct or 0)
        self.look_size = self.settings.episodes or max(self.look_size, usual, cycle)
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

    def _confirm_skill(self, count: int) -> Steps[bool]:
        """Over a stated threshold, or else over a random policy."""
        while True:
            yield self._baselines_of((CLEAN, RANDOM), count)
            leads = differences([self._clean(n) - self._bar(n) for n in range(count)])
            is_over = leads.is_hopeless(TUNING.most_episodes) or not self.affords([CLEAN], count)
            if (sign := leads.decide()) or is_over:
                return sign > 0
            count += max(2, count // 4)

    def _telling_opening(self) -> int | None:
        """Its steps, if the agent has by then won at least half of its share of the return."""
        unit, floor = TUNING.shortest_opening, FLOOR_TRIALS[self.floor]
        steps = unit * math.ceil(TUNING.opening_share * self.length / unit)
        if self.length < 2 * steps or not self.context.starts.paired or self.metric != RETURN:
            return None
        for number in range(self.look_size):
            early = self._so_far(CLEAN, number, steps) - self._so_far(floor, number, steps)
            due = 0.5 * steps / self.length * (self._clean(number) - self._floor(number))
            if not early > due > 0:
                return None
        return steps

    def _is_hopeless(self, trial: Trial, least: int, share: float) -> bool:
        """Stopping for this reason can only leave a test undecided, so it stays valid."""
        test = self.test(trial)
        if len(self.fresh(trial)) < LEAST_EPISODES:
            # Long episodes that all end near the threshold foretell a long test.
            is_near = max(map(abs, test.values)) <= self._scale / 4
            if self.is_short or len(test.values) < 2 or not is_near:
                return False
        if test.is_hopeless(TUNING.most_episodes):
            return True
        needed = min(TUNING.most_episodes, max(least, test.needed(hopeful=True)))
        cost = self.cost(trial, needed)
        cost["env_steps"] += len(self.baselines(int(needed))) * self.length
        return any(cost[name] > share * self.limits[name] for name in cost)

    def _look_jobs(self, trial: Trial, episodes: int) -> list[Job]:
        if self.failed(trial) or self._played[trial]:
            return []
        jobs = self._plays(trial, range(episodes))
        if trial.is_natural:
            return jobs
        count = len(jobs) if self.settings.fid else min(len(jobs), TUNING.smallest_look)
        return [job._replace(measured=count) for job in jobs[:count]] + jobs[count:]

    def _baselines_of(self, trials: Iterable[Trial], episodes: int) -> list[Job]:
        return [job for trial in trials for job in self._plays(trial, range(episodes))]

    def _plays(self, trial: Trial, wanted: range) -> list[Job]:
        limit = None if trial == CLEAN else self.cut
        return [Job("play", trial, n, limit) for n in wanted if n not in self._played[trial]]
