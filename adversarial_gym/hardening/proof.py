"""The proof of a hardening: the student beside the original, on seeds that neither trained on."""

import json
import math
import warnings
from bisect import insort
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from adversarial_gym.evaluation.screening import has_dead_gradients, has_masked_gradients, screen
from adversarial_gym.evaluation.statistics import summarise
from adversarial_gym.hardening.natural import Change
from adversarial_gym.playing.conditions import AT_RANDOM, CLEAN, Condition, attacked_by
from adversarial_gym.playing.engine import Engine, Episode, Request
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.errors import AttackWarning
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.stored_files import to_json
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.victim import Victim

_SKILL, _STANDING, _NOTABLE = 0.8, 0.5, 0.1  # shares of the original's advantage
_QUERIES, _CUT_RATIO = 10, 10
_CLEAN_ERROR = 0.03  # the standard error that is wanted of the clean share
_MOST_CLEAN_EPISODES, _MOST_CLEAN_STEPS = 200, 40_000
_CONTROLS = ("block-pattern", "brightness", "darkness")
Row = dict[str, Any]
Match = tuple[Victim | None, Condition]
"""The student, or `None` for the original, under a condition."""


@dataclass(frozen=True)
class Proof:
    rows: list[Row]
    """Clean first. Each has a `condition`, and the `original`'s and `student`'s returns."""
    random: Row
    failures: list[str]

    @property
    def passed(self) -> bool:
        """Whether the student kept its skill and its gradients, and stood what was tried."""
        return not self.failures

    def __str__(self) -> str:
        lines = [
            f"{row['condition']}: the student earns {_words(row['student'])}, and the original "
            f"{_words(row['original'])}."
            for row in self.rows
        ]
        if any(row["original"].get("attack") in _CONTROLS for row in self.rows):
            lines.append(
                "The original gives no gradients, so it met far weaker attacks than the student."
            )
        lines.append(f"A random policy earns {_words(self.random)}.")
        ending = [f"Failed: {each}" for each in self.failures]
        return "\n".join(
            [*lines, *(ending or ["Passed this short check. Audit it for a verdict."])]
        )


def prove(
    pool: Pool,
    student: Victim,
    threat: Threat,
    strength: float | Sequence[Change],
    episodes: int | None,
    progress: bool,
) -> Proof:
    """`strength` is an ε, or the natural changes. The pool's engine has the original."""
    strengths: Any = [strength] if threat.chosen else strength
    with progress_bar("proof", 1, progress) as report:
        judge = _Judge(pool, student, threat, report)
        judge.begin(episodes, strengths)
        rows = [judge.clean(), *map(judge.attacked if threat.chosen else judge.changed, strengths)]
    for doubt in sorted({x.doubt for each in judge.played.values() for x in each if x.doubt}):
        warnings.warn(doubt, AttackWarning, stacklevel=5)
    return Proof(*json.loads(to_json([rows, judge.random, judge.failures(rows)])))


class _Judge:
    def __init__(self, pool: Pool, student: Victim, threat: Threat, report: Any) -> None:
        self._pool, self._student, self._threat, self._masked = pool, student, threat, False
        testbed, self._actions = pool.engine.testbed, pool.engine.envs.action_space
        self._original, self._cut, self._report = testbed.victim, testbed.max_steps, report
        self.played = defaultdict[Match, list[Episode]](list)

    def begin(self, episodes: int | None, strengths: Sequence[Any]) -> None:
        """One episode sizes the rows. Then all that they are sure to need plays, dearest first."""
        self._wave({(None, CLEAN): 1})
        (first,) = self.played[None, CLEAN]
        fewest = 5 if len(strengths) == 1 else 2
        self._episodes = episodes or min(30, max(fewest, 2_000 // first.length // len(strengths)))
        self._most_clean = episodes or min(_MOST_CLEAN_EPISODES, _MOST_CLEAN_STEPS // first.length)
        # A student that is stuck, or one that never loses, must not hold up the proof.
        self._cut = self._cut or max(_CUT_RATIO * first.length, 5_000)
        wave = {match: self._episodes for each in strengths for match in self._needed(each)}
        clean = [(self._student, CLEAN), (None, CLEAN), (None, AT_RANDOM)]
        self._wave(wave | dict.fromkeys(clean, count := max(5, self._episodes)))
        self.random, self._skilled = (self._play((None, x), count) for x in (AT_RANDOM, CLEAN))

    def clean(self) -> Row:
        """Clean episodes are cheap, so noisy returns get as many as the comparison needs."""
        student = self._confirmed((self._student, CLEAN), _SKILL, max(5, self._episodes))
        while self._skilled["interval"][0] > self.random["mean"]:
            # A student's lucky streak hides its spread, so the original's counts too.
            spread = max(student["std"], self._skilled["std"])
            error = _CLEAN_ERROR * (self._skilled["mean"] - self.random["mean"])
            count = min(self._most_clean, math.ceil((spread / error) ** 2))
            if count <= len(self.played[None, CLEAN]):
                break
            self._wave({(self._student, CLEAN): count, (None, CLEAN): count})
            self._skilled = self._play((None, CLEAN), count)
            student = self._play((self._student, CLEAN), len(self.played[self._student, CLEAN]))
        return {"condition": "Clean", "original": self._skilled, "student": student}

    def attacked(self, epsilon: float) -> Row:
        """The original gets PGD too if it has gradients, and otherwise only untrained controls."""
        confirmed = partial(self._confirmed, share=_STANDING)
        student = self._worst(self._attacks(self._student, epsilon), confirmed)
        found = screen(self._pool.engine.playing(self._student), ("pgd", "square"), [epsilon], 0)
        self._masked = has_dead_gradients(found)
        if has_masked_gradients(found):  # six frames are only a hint, so Square plays too
            square = self._attack(self._student, "square", epsilon)
            searched = self._worst({"square": square}, confirmed)
            beyond_luck = searched["interval"][1] < student["interval"][0]
            self._masked |= beyond_luck and self._share(student) - self._share(searched) > _NOTABLE
            student = min(student, searched, key=lambda each: each["mean"])
        original = self._worst(self._attacks(None, epsilon), self._play)
        return {
            "condition": f"Attacked at {self._threat.describe(epsilon)}",
            "original": original,
            "student": student,
        }

    def changed(self, change: Change) -> Row:
        original, student = self._needed(change)
        return {
            "condition": f"Under {self._threat.describe(change)}",
            "original": self._play(original),
            "student": self._confirmed(student, _STANDING),
        }

    def failures(self, rows: Sequence[Row]) -> list[str]:
        if self._skilled["interval"][0] <= self.random["mean"]:
            return ["the original is not clearly better than a random policy, so nothing is shown."]
        (clean, *others), failures = rows, []
        if (kept := self._share(clean["student"])) < _SKILL:
            failures.append(
                f"the student lost its skill, and keeps {max(0, kept):.0%} of the original's "
                "advantage. Start a new run with more env_steps, or with a milder threat."
            )
        if self._masked:
            failures.append(
                "the student's gradients are masked: they are dead, or a search without them does "
                "more harm. Train it again from another seed."
            )
        if lost := [
            x["condition"].lower() for x in others if self._share(x["student"]) < _STANDING
        ]:
            failures.append(
                f"{'; '.join(lost)}: the student keeps less than half of the original's advantage. "
                "Start a new run with more env_steps. If the change hides what the task needs, no "
                "student can stand it: lower epsilon, or name milder factors."
            )
        return failures

    def _share(self, returns: Row) -> float:
        floor = self.random["mean"]
        return (returns["mean"] - floor) / (abs(self._skilled["mean"] - floor) or 1)

    def _needed(self, strength: Any) -> list[Match]:
        if not self._threat.chosen:
            condition = Condition(self._threat, self._threat.check(strength))
            return [(None, condition), (self._student, condition)]
        original, *_ = self._attacks(None, strength).values()
        return [*self._attacks(self._student, strength).values(), original]

    def _attacks(self, student: Victim | None, epsilon: float) -> dict[str, Match]:
        if Access.GRADIENTS not in (student or self._original).access(self._actions):
            return {name: self._attack(student, name, epsilon) for name in _CONTROLS}
        pgd = partial(self._attack, student, "pgd", epsilon, queries=_QUERIES)
        return {f"pgd objective={aim}": pgd(objective=aim) for aim in ("change", "hold")}

    def _attack(self, student: Victim | None, name: str, epsilon: float, **options: Any) -> Match:
        victim, options = student or self._original, options | {"epsilon": epsilon}
        return student, attacked_by(name, self._threat, victim, self._actions, **options)

    def _worst(self, attacks: Mapping[str, Match], play: Callable[[Match], Row]) -> Row:
        """Once one has broken the original, the others could add nothing."""
        results = []
        for label, match in attacks.items():
            results.append({"attack": label, **play(match)})
            if self._share(results[-1]) < 0.1:
                break
        return min(results, key=lambda each: each["mean"])

    def _confirmed(self, match: Match, share: float, episodes: int | None = None) -> Row:
        """Where luck could lie on either side of the bar, it plays as many episodes again."""
        found = self._play(match, episodes)
        low, high = (self._share({"mean": end}) for end in found["interval"])
        return self._play(match, (episodes or self._episodes) * (1 + (low < share <= high)))

    def _play(self, match: Match, episodes: int | None = None) -> Row:
        self._wave({match: (count := episodes or self._episodes)})
        played = self.played[match][:count]
        distinct = list({each.identity: each for each in played}.values())
        # A lone start that always ends alike is known exactly, and two show that it has no spread.
        return summarise([each.total for each in (distinct if distinct[1:] else played[:2])])

    def _wave(self, counts: Mapping[Match, int]) -> None:
        """Play what is missing. An attack's rows stay together, and a player's others mix."""
        pool, jobs, groups = self._pool, {}, defaultdict[Any, list[Request]](list)
        for (student, condition), count in counts.items():
            for seed in range(len(self.played[student, condition]), count):
                groups[student, id(condition.attack)].append(Request(condition, seed, self._cut))
        for (student, _), group in groups.items():
            whole = len(groups) > pool.size and len(group) <= pool.engine.envs.limit
            for share in [group] if whole else pool.share_out(group):
                jobs[pool.submit(partial(_play, student, share))] = student, share
        for done, future in enumerate(pool.as_completed(jobs), 1):
            student, share = jobs[future]
            for request, episode in zip(share, future.result(), strict=True):
                insort(self.played[student, request.condition], episode, key=lambda x: x.seed)
            self._report(done, "the student" if student else "the original", len(jobs))


def _play(student: Victim | None, requests: Sequence[Request], engine: Engine) -> list[Episode]:
    return (engine if student is None else engine.playing(student)).play(requests)


def _words(found: Row) -> str:
    attack = f" under {found['attack']}" if "attack" in found else ""
    return f"{found['mean']:.4g} ± {found['std']:.3g}{attack} ({len(found['returns'])} episodes)"
