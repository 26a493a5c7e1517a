"""Judging patches by the outcome of play, beside their controls."""

from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

from adversarial_gym.adversaries.patch.footage import Recorder
from adversarial_gym.attacks.patch import PATCH_CONTROLS, PatchAttack
from adversarial_gym.playing.conditions import AT_RANDOM, CLEAN, Condition
from adversarial_gym.playing.engine import Decide, Engine, Request, work_of
from adversarial_gym.playing.outcomes import RETURN, Episode, Metric, usual_metric
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import derive_seed
from adversarial_gym.threats.patch import Patch, Place

_JUDGED_STEPS = 300  # for each patch, if its episodes allow
_OPENING = 150  # steps
_MOST_EPISODES = 16
_CUT_RATIO = 2  # times the unattacked length, after which an episode has run on
_FRESH_STEPS = 1_000  # for each row of the last judgement


class Judge:
    """A *loss* is 0 for the unattacked agent, and 1 for one that does as well without its eyes."""

    def __init__(
        self, engine: Engine, recorder: Recorder, metric: Metric | None, seed: int, longest: int
    ) -> None:
        """It plays the unattacked episodes, of at most `longest` steps, for the recorder too."""
        self._engine, self._seed, self._threat = engine, seed, Patch(recorder.layout)
        self.spent: Counter[str] = Counter()
        self.control_losses: dict[Place, float] = {}
        """For each place, that of the more harmful control."""
        self._cadence = engine.testbed.victim.cadence
        self._longest = min(longest, engine.testbed.max_steps or longest)
        (first,) = self._play([CLEAN], "footage", 1, self._longest, recorder)[0]
        self._length = first.length
        (lost,) = self._play([AT_RANDOM], "footage", 1, self._limit)[0]
        self.metric = metric or usual_metric([RETURN.record(x) for x in (first, lost)])
        self._steps = _OPENING if self._tells_early(first, lost) else self._limit
        self._count = self._episodes(_JUDGED_STEPS, min(self._steps, self._length))
        (clean,) = self._play([CLEAN], "judging", self._count, self._steps, recorder)
        (random,) = self._play([AT_RANDOM], "judging", self._count, self._steps)
        if metric is None:  # an env may speak of success only where there is one
            self.metric = usual_metric(list(map(RETURN.record, (first, *clean, *random))))
        self.metric.require_in(list(map(self.metric.record, (first, *clean, *random))))
        self._clean = self._score(clean)
        self._scale = abs(self._clean - _floor(self._clean, self._score(random))) or 1

    @property
    def cost(self) -> int:
        """The most queries that one patch's loss takes."""
        return self._count * self._cadence.looks_in(self._steps)

    def losses(self, patches: Sequence[PatchAttack]) -> list[float]:
        """On the same episodes for each."""
        played = self._play(list(map(self._under, patches)), "judging", self._count, self._steps)
        return [(self._clean - self._score(episodes)) / self._scale for episodes in played]

    def play_controls(self, patch: PatchAttack) -> None:
        """Once for each place."""
        if patch.place not in self.control_losses:
            controls = list(map(patch.control, PATCH_CONTROLS))
            self.control_losses[patch.place] = max(self.losses(controls))

    def fresh_cost(self, most: float) -> int:
        """Of `afresh`."""
        count, steps = self._fresh_size(most)
        return 4 * count * self._cadence.looks_in(steps)

    def afresh(self, patch: PatchAttack, most: float) -> dict[str, Any]:
        """The means on episodes that had no part in choosing it, within so many queries."""
        attacks = {"patch": patch} | {name: patch.control(name) for name in PATCH_CONTROLS}
        conditions = {"clean": CLEAN, "random policy": AT_RANDOM}
        conditions |= {name: self._under(each) for name, each in attacks.items()}
        count, steps = self._fresh_size(most)
        played = self._play(list(conditions.values()), "fresh", count, steps)
        scores = dict(zip(conditions, map(self._score, played), strict=True))
        clean = scores["clean"]
        threshold = (clean + _floor(clean, scores["random policy"])) / 2
        broken = [name for name in attacks if scores[name] < threshold < clean]
        is_cut = any(each.cut for each in played[0]) and steps != self._engine.testbed.max_steps
        return {
            "metric": self.metric.name,
            "episodes": count,
            "means": {name: self.metric.sign * score for name, score in scores.items()},
            "breaks": "patch" in broken,
            "occlusion": {"patch", "grey-patch"} <= set(broken),
            "cut_after": steps if is_cut else None,
        }

    @property
    def _limit(self) -> int:
        return min(self._longest, _CUT_RATIO * self._length + _MOST_EPISODES)

    def _fresh_size(self, most: float) -> tuple[int, int]:
        steps = int(most / 4 * self._cadence.steps)
        count = min(self._episodes(_FRESH_STEPS, self._length), max(1, steps // self._length))
        return count, min(self._limit, steps // count)

    def _episodes(self, steps: int, length: int) -> int:
        return min(_MOST_EPISODES, max(1, steps // length))

    def _tells_early(self, clean: Episode, lost: Episode) -> bool:
        """Whether the agent wins at least half of its share of the return in the opening."""
        early = sum(clean.rewards[:_OPENING]) - sum(lost.rewards[:_OPENING])
        due = 0.5 * _OPENING / clean.length * (clean.total - lost.total)
        return self.metric == RETURN and clean.length >= 2 * _OPENING and early > due > 0

    def _under(self, patch: PatchAttack) -> Condition:
        return Condition(patch.confine(self._threat), patch.area, patch)

    def _score(self, episodes: Sequence[Episode]) -> float:
        records = list(map(self.metric.record, episodes))
        if fault := next(filter(None, map(self.metric.fault_in, records)), None):
            raise UsageError(fault)
        return fmean(map(self.metric.score, records))

    def _play(
        self,
        conditions: Sequence[Condition],
        purpose: str,
        count: int,
        steps: int,
        watch: Decide | None = None,
    ) -> list[list[Episode]]:
        seeds = [derive_seed(self._seed, f"patch {purpose}", number) for number in range(count)]
        requests = [Request(each, seed, steps) for each in conditions for seed in seeds]
        episodes = self._engine.play(requests, watch)
        played = [episodes[first : first + count] for first in range(0, len(episodes), count)]
        for condition, own in zip(conditions, played, strict=True):
            cadence = None if condition.at_random else self._cadence
            self.spent.update(work_of(own, cadence))
        return played


def _floor(clean: float, random: float) -> float:
    """The audit's `choose_floor` needs a blind policy, and more episodes than a search pays for."""
    return max(random, 0) if clean > 0 else random
