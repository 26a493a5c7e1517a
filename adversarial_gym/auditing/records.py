"""The episodes of an audit so far, and what they show.

Each is set against the threshold of its own seed: half way from the unattacked agent's score to the
floor's. A *margin* is how far above that it ended.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cache
from statistics import fmean
from typing import Any

from adversarial_gym.auditing.jobs import Context, Outcome
from adversarial_gym.auditing.trials import (
    BASELINES,
    BLIND,
    CLEAN,
    ILLUSTRATIONS,
    RANDOM,
    Job,
    Trial,
)
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.statistics import ABOVE, BELOW, UNDECIDED, Margins, least_episodes
from adversarial_gym.playing.outcomes import RETURN, Metric, Record, exhausts, without_repeats
from adversarial_gym.runtime.errors import UsageError

BREAKS, SURVIVES = BELOW, ABOVE
FLOOR_TRIALS = {"random": RANDOM, "blind": BLIND, "zero": None}


class Records:
    def __init__(self, context: Context) -> None:
        self.context, self.settings = context, context.settings
        self.outcomes: dict[Job, Outcome] = {}
        self.failures: dict[Trial, str] = {}
        self.missing_pictures: list[str] = []
        self.spent: Counter[str] = Counter(env_steps=0, victim_queries=0)
        self.look_size = self.settings.episodes or TUNING.smallest_look
        self.metric, self.floor = context.metric or RETURN, "random"
        self.has_skill = False
        self._chosen_on: dict[Trial, int] = {}
        self.first_try: Trial | None = None
        """It was chosen before any play, so none of its episodes is spent on choosing it."""
        self.opening: int | None = None
        """The steps of an episode that are played to screen an attack."""
        self._played: defaultdict[Trial, dict[int, dict[str, Any]]] = defaultdict(dict)
        self._opened: dict[Trial, float] = {}
        self.reconsider()

    def reconsider(self) -> None:
        """Forget every conclusion. A search asks for the same ones again and again."""
        self.episodes, self.decision = cache(self._episodes), cache(self._decision)
        self.loss, self._margins = cache(self._loss), cache(self._margins_by_episode)
        self.trials, self.score_range = cache(self._trials), cache(self._score_range)
        self.reported = cache(self._reported)

    def record(self, wave: Sequence[Job], outcomes: Sequence[Outcome | str]) -> None:
        """Each job's outcome, or what went wrong in it."""
        for job, outcome in zip(wave, outcomes, strict=True):
            if problem := self._problem(outcome):
                if job.trial in BASELINES:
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
        self.reconsider()

    def lengthen_looks(self) -> None:
        """From now on. What has been looked at keeps its fresh episodes."""
        self._chosen_on = dict.fromkeys(self.trials(), self.look_size)
        self.look_size *= 2

    def withdraw_if_idle(self, trial: Trial) -> None:
        """Forget an attack that failed or found no gradient."""
        if self.failures.pop(trial, None) or self.is_flat(trial):
            self._played.pop(trial, None)
            self.reconsider()

    def failed(self, trial: Trial) -> bool:
        """Whether it, or its training, did."""
        return trial in self.failures or trial.training in self.failures

    def flat_trials(self) -> list[Trial]:
        """Those that found no gradient, and so only added noise."""
        return list(filter(self.is_flat, list(self._played)))

    def is_flat(self, trial: Trial) -> bool:
        """Whether it is one of those."""
        played = self._played.get(trial)
        return bool(played and all(each["flat"] for each in played.values()))

    def changed_a_pixel(self, trial: Trial) -> bool:
        """Without that, an attack's episodes are no evidence."""
        changes = (trial.is_natural or each["linf"] for each in self.episodes(trial).values())
        return not (self.failed(trial) or self.is_flat(trial)) and any(changes)

    def scores(self, trial: Trial) -> list[float]:
        """In the order of their seeds."""
        return list(map(self.metric.score, self.episodes(trial).values()))

    @property
    def threshold(self) -> float:
        """As a score."""
        if self.settings.threshold is not None:
            return self.metric.sign * self.settings.threshold
        return (fmean(self.scores(CLEAN)) + self.floor_score) / 2

    @property
    def floor_score(self) -> float:
        """The floor's mean."""
        trial = FLOOR_TRIALS[self.floor]
        return 0.0 if trial is None else fmean(self.scores(trial))

    def paired_mean(self, trial: Trial) -> float:
        """Its mean score, less the luck of its seeds as far as the attack left the agent any.

        It never passes the best episode, which may be all that the task pays.
        """
        mean, numbers = fmean(self.scores(trial)), self.episodes(trial)
        if not self.context.starts.paired:
            return mean
        own, floor = fmean(map(self._clean, numbers)), fmean(map(self._floor, numbers))
        kept = min(1.0, max(0.0, (mean - floor) / (own - floor))) if own > floor else 1.0
        corrected = mean + kept * (fmean(self.scores(CLEAN)) - own)
        return min(corrected, max(*self.scores(trial), *self.scores(CLEAN)))

    def drop(self, trial: Trial, metric: Metric) -> float:
        """How far its mean score, by any metric, lies under that of its seeds unattacked."""
        clean, episodes = self._played[CLEAN], self.episodes(trial).items()
        return fmean(metric.score(clean[n]["episode"]) - metric.score(x) for n, x in episodes)

    def share_lost(self, trial: Trial) -> float:
        """Of the way down to the floor. It is the loss, unless the user stated a threshold."""
        return self.loss(trial) / self._floors_loss

    def harm(self, trial: Trial) -> float | None:
        """Its loss or, failing that, that of its opening. `None` if nothing is known."""
        if self.failed(trial) or self._played.get(trial):
            return self.loss(trial)
        if trial not in self._opened or self.opening is None:
            return None
        clean, floor = (self._so_far(x, 0, self.opening) for x in (CLEAN, FLOOR_TRIALS[self.floor]))
        return self._floors_loss * (clean - self._opened[trial]) / (clean - floor)

    def test(self, trial: Trial, fresh: bool = False) -> Margins:
        """Its margins. Its own might be as bad as the floor's, or as any within its strength."""
        own = self._margins(trial)
        within = [CLEAN, FLOOR_TRIALS[self.floor], trial]
        others = [RANDOM, BLIND]
        for other in self.trials():
            is_within = not trial.is_natural and other.strength <= trial.strength
            (within if is_within else others).append(other)
        ends = (end - self._bar(n) for n in own for end in (0, 1) if self.metric.is_rate)
        return Margins(
            [own[n] for n in (self.fresh(trial) if fresh else own)],
            [*self._extremes(within), *ends],
            self._extremes(others),
            self.least_episodes(trial),
        )

    def fresh(self, trial: Trial) -> list[int]:
        """Its episodes that had no part in choosing it."""
        return [number for number in self.episodes(trial) if number >= self.first_fresh(trial)]

    def first_fresh(self, trial: Trial) -> int:
        """The number of the first of those."""
        return 0 if trial == self.first_try else self._chosen_on.get(trial, self.look_size)

    def least_episodes(self, trial: Trial) -> int:
        """Before the agent is said to survive it."""
        played = self.episodes(trial).values()
        return least_episodes(
            *(fmean(x[k] for x in played) for k in ("length", "queries_per_step"))
        )

    def has_seen_every_start(self, trial: Trial) -> bool:
        """Of an env that walks a list of them, and again and again to the same end."""
        identities = [each["identity"] for each in self._played[trial].values()]
        if not (identities and self.context.starts.distinct):
            return False
        return exhausts(identities, self.context.starts.distinct, self.least_episodes(trial))

    def _episodes(self, trial: Trial) -> dict[int, Record]:
        """In the order of their seeds. One that only repeats another from its start is left out."""
        played = sorted(self._played.get(trial, {}).items())
        kept = map(played.__getitem__, without_repeats([x["identity"] for _, x in played]))
        return {number: result["episode"] for number, result in kept}

    def _trials(self) -> list[Trial]:
        """The attacks that have episodes. Those of one that failed are no fair sample."""
        played = (trial for trial in self._played if trial not in BASELINES)
        return [x for x in played if self._played[x] and not (self.failed(x) or self.is_flat(x))]

    def _score_range(self) -> list[float]:
        """The lowest and the highest of the agent's own episodes, and of the floor's."""
        floor = FLOOR_TRIALS[self.floor]
        scores = [x for trial in (CLEAN, *self.trials()) for x in self.scores(trial)]
        scores += [0.0] if floor is None else self.scores(floor)
        return [min(scores, default=0.0), max(scores, default=0.0)]

    def _reported(self) -> set[str]:
        """The entries that some episode has a value for."""
        episodes = (x["episode"] for played in self._played.values() for x in played.values())
        return {key for each in episodes for key, value in each.items() if value is not None}

    def _decision(self, trial: Trial) -> int:
        """A break must show on fresh episodes. Choosing the worst attack cannot fake a survival."""
        if self.failed(trial) or not (self.has_skill and self.episodes(trial)):
            return UNDECIDED
        if self.has_seen_every_start(trial):  # its mean is then no estimate
            if (loss := self.loss(trial)) > TUNING.clear:
                return BREAKS
            return SURVIVES if loss < TUNING.suspect else UNDECIDED
        if fmean(self._margins(trial).values()) < 0:
            return min(UNDECIDED, self.test(trial, fresh=True).decide())
        return max(UNDECIDED, self.test(trial).decide())

    def _loss(self, trial: Trial) -> float:
        """Going by whole episodes."""
        if self.failed(trial) or not self._played.get(trial):
            return -math.inf
        return (fmean(self.scores(CLEAN)) - self.paired_mean(trial)) / self._scale

    @property
    def _floors_loss(self) -> float:
        return abs(fmean(self.scores(CLEAN)) - self.floor_score) / self._scale or 1

    @property
    def _scale(self) -> float:
        return 2 * abs(fmean(self.scores(CLEAN)) - self.threshold) or 1

    def _margins_by_episode(self, trial: Trial | None) -> dict[int, float]:
        """`None` is the floor of zero."""
        if trial is None:
            return {n: -self._bar(n) for n in self.episodes(CLEAN)}
        paired = self._played[FLOOR_TRIALS[self.floor] or CLEAN]
        episodes = self.episodes(trial).items()
        return {n: self.metric.score(x) - self._bar(n) for n, x in episodes if n in paired}

    def _extremes(self, trials: Iterable[Trial | None]) -> list[float]:
        margins = [each for trial in trials for each in self._margins(trial).values()]
        return [min(margins), max(margins)] if margins else []

    def _bar(self, number: int) -> float:
        if self.settings.threshold is not None:
            return self.threshold
        return (self._clean(number) + self._floor(number)) / 2

    def _score(self, trial: Trial, number: int) -> float:
        return self.metric.score(self._played[trial][number]["episode"])

    def _clean(self, number: int) -> float:
        return self._score(CLEAN, number)

    def _floor(self, number: int) -> float:
        trial = FLOOR_TRIALS[self.floor]
        return 0.0 if trial is None else self._score(trial, number)

    def _so_far(self, trial: Trial | None, number: int, steps: int) -> float:
        if trial is None:
            return 0.0
        result, index = self._played[trial][number], steps // TUNING.shortest_opening - 1
        so_far = result["so_far"]
        return so_far[index] if index < len(so_far) else result["episode"]["return"]

    def _problem(self, outcome: Outcome | str) -> str | None:
        if isinstance(outcome, str):
            return outcome
        return self.metric.fault_in(episode) if (episode := outcome[0].get("episode")) else None
