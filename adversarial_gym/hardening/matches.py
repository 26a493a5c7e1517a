"""The episodes of a proof, and the audit's own test of them."""

from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from statistics import fmean
from typing import Any

from adversarial_gym.adversaries.patch.search import PatchSearch
from adversarial_gym.evaluation.statistics import (
    ABOVE,
    BELOW,
    LEAST_EPISODES,
    UNDECIDED,
    Margins,
    differences,
    least_episodes,
    summarise,
)
from adversarial_gym.evaluation.threshold import choose_floor, habits_in
from adversarial_gym.playing.conditions import AT_RANDOM, CLEAN, Condition, Habits
from adversarial_gym.playing.engine import Engine, Request, queries_per_step
from adversarial_gym.playing.outcomes import (
    RETURN,
    Episode,
    Metric,
    exhausts,
    usual_metric,
    without_repeats,
)
from adversarial_gym.playing.pool import Pool
from adversarial_gym.threats.patch import Patch
from adversarial_gym.victims.victim import Victim

QUERIES = 10
"""Of PGD, in the checks as in the proof: a student may learn to resist only a weaker one."""
_CUT_RATIO, _SHORTEST_CUT = 10, 5_000  # a student that is stuck must not hold up the proof
_MOST_EPISODES = 512  # of one row
_MOST_STEPS = 150_000  # likewise
_MOST_QUERIES = 600_000  # likewise

Match = tuple[Victim | None, Condition]
"""The student, or `None` for the original, under a condition."""
ORIGINAL: Match = None, CLEAN
RANDOM: Match = None, AT_RANDOM


class Matches:
    def __init__(self, pool: Pool, metric: Metric | None, report: Callable[..., None]) -> None:
        self._pool, self._report, self._stated = pool, report, metric
        self.played = defaultdict[Match, list[Episode]](list)
        self.metric, self.floor = metric or RETURN, "random"
        self._floors: dict[str, Match | None] = {"random": RANDOM, "zero": None}
        self._cut = pool.engine.testbed.max_steps
        self.play({ORIGINAL: 1})
        self.length = self.played[ORIGINAL][0].length
        self._cut = self._cut or cut_for(self.length)

    def find_floor(self) -> bool:
        """Whether the original is confirmed to beat a random policy, as an audit's agent must."""
        count = least_episodes(self.length)
        self.play(dict.fromkeys((ORIGINAL, RANDOM), count))
        habits = Habits([action for each in self.played[ORIGINAL] for action in habits_in(each)])
        self._floors["blind"] = blind = None, AT_RANDOM._replace(habits=habits)
        records = [self.metric.record(x) for each in (ORIGINAL, RANDOM) for x in self.played[each]]
        self.metric = self._stated or usual_metric(records)
        self.metric.require_in(records)
        while not self.faults():
            self.play(dict.fromkeys((ORIGINAL, RANDOM), count))
            clean, random = (self._scores(each)[:count] for each in (ORIGINAL, RANDOM))
            leads = differences([own - floor for own, floor in zip(clean, random, strict=True)])
            if leads.decide() == ABOVE:
                self.play({blind: count})
                self.floor, _ = choose_floor(clean, random, self._scores(blind))
                return True
            if leads.decide() or leads.is_hopeless(self._most_episodes(ORIGINAL)):
                break
            count += count // 2
        return False

    def confirm(self, match: Match, share: float) -> int:
        """Play until it is decided whether it keeps this share of the way up from the floor."""
        while not self.faults():
            test, done = self._test(match, share), len(self.played[match])
            starts = self._pool.engine.starts.distinct
            if exhausts([each.identity for each in self.played[match]], starts, test.least):
                return ABOVE if fmean(test.values) >= 0 else BELOW
            needed, most = test.needed(hopeful=True), self._most_episodes(match)
            if (decision := test.decide()) or (test.is_hopeless(most) and len(test.values) == done):
                return decision
            if done >= _MOST_EPISODES:
                break
            self.play({match: done + int(min(max(needed - done, 2), max(done, test.least - done)))})
        return UNDECIDED

    def share(self, match: Match) -> float:
        """What it seems to keep, on its own seeds, of the way from the floor up to the original."""
        own, whole = (fmean(self._margins(each, 0, match).values()) for each in (match, ORIGINAL))
        return own / (abs(whole) or 1)

    def is_worse(self, match: Match, other: Match) -> bool:
        """Whether that is confirmed, on the seeds that both have played."""
        pairs = zip(self._scores(match), self._scores(other), strict=False)
        return differences([own - theirs for own, theirs in pairs]).decide() == BELOW

    def summary(self, match: Match) -> dict[str, Any]:
        """Its `mean`, `std` and `interval`, and each episode's value and return."""
        played = self.played[match]
        distinct = self._evidence(match)
        # A lone start that always ends alike is known exactly, and two show that it has no spread.
        episodes = distinct if distinct[1:] else played[:2]
        values = [self.metric.value(self.metric.record(each)) for each in episodes]
        seen = [self.metric.sign * x for each in list(self.played) for x in self._scores(each)]
        found = summarise(values, (min(seen), max(seen)), self.metric.is_rate)
        return found | {"values": values, "returns": [each.total for each in episodes]}

    def faults(self) -> list[str]:
        """Of episodes that no mean can be taken over."""
        records = (self.metric.record(x) for played in self.played.values() for x in played)
        return list(filter(None, map(self.metric.fault_in, records)))

    def play(self, counts: Mapping[Match, int]) -> None:
        """Play what is missing. An attack's rows stay together, and a player's others mix."""
        pool, jobs, groups = self._pool, {}, defaultdict[Any, list[Request]](list)
        for (student, condition), count in counts.items():
            for seed in range(len(self.played[student, condition]), count):
                groups[student, id(condition.attack)].append(Request(condition, seed, self._cut))
        for (student, _), group in groups.items():
            whole = len(groups) > pool.size and len(group) <= pool.engine.envs.limit
            for share in [group] if whole else pool.share_out(group):
                jobs[pool.submit(partial(_play, student, share))] = student, share
        for future in pool.as_completed(jobs):
            student, share = jobs[future]
            for request, episode in zip(share, future.result(), strict=True):
                insort(self.played[student, request.condition], episode, key=lambda x: x.seed)
        if jobs:
            self._report(sum(map(len, self.played.values())), "episodes played")

    def _test(self, match: Match, share: float) -> Margins:
        """As in an audit, an episode might be as bad as the floor's, or at first as any at all."""
        own, floor = self._margins(match, share, match), self._floors[self.floor]
        plausible, others = (
            [x for each in matches for x in self._margins(each, share, match).values()]
            for matches in ((ORIGINAL, floor), list(self.played))
        )
        if self.metric.is_rate:
            plausible += [
                x - score for x, score in zip(own.values(), self._scores(match), strict=True)
            ]
        least = least_episodes(self.length, queries_per_step(self.played[match]))
        return Margins([own[each.seed] for each in self._evidence(match)], plausible, others, least)

    def _margins(self, match: Match | None, share: float, like: Match) -> dict[int, float]:
        """Over the bar of each seed that `like` has played. `None` is the floor of zero."""
        count, floor = len(self.played[like]), self._floors[self.floor]
        self.play(dict.fromkeys(filter(None, (ORIGINAL, floor)), count))
        own, high, low = (self._scores(x) if x else [0.0] * count for x in (match, ORIGINAL, floor))
        seeds = range(min(count, len(own)))
        return {n: own[n] - low[n] - share * (high[n] - low[n]) for n in seeds}

    def _evidence(self, match: Match) -> list[Episode]:
        played = self.played[match]
        return [played[place] for place in without_repeats([each.identity for each in played])]

    def _scores(self, match: Match) -> list[float]:
        return [self.metric.score(self.metric.record(each)) for each in self.played[match]]

    def _most_episodes(self, match: Match) -> float:
        queries = self.length * (1 + queries_per_step(self.played[match]))
        most = min(_MOST_EPISODES, _MOST_STEPS / self.length, _MOST_QUERIES / queries)
        return max(most, 2 * LEAST_EPISODES)


def cut_for(length: int) -> int:
    """The steps after which a student's episode is cut, by the length of the agent's."""
    return max(_CUT_RATIO * length, _SHORTEST_CUT)


def under_a_fresh_patch(
    engine: Engine, area: float, gradients: bool, metric: Metric | None, queries: int, seed: int
) -> Condition:
    """One whose place and picture are searched for against the engine's agent as it is now."""
    search = PatchSearch(
        engine, area, None, gradients=gradients, metric=metric, queries=queries, seed=seed
    )
    patch = search.run()
    return Condition(patch.confine(Patch(engine.testbed.image(engine.envs))), area, patch)


def _play(student: Victim | None, requests: Sequence[Request], engine: Engine) -> list[Episode]:
    return (engine if student is None else engine.playing(student)).play(requests)
