"""The proof of a hardening: the student beside the original, on seeds that neither trained on."""

import json
import math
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
    with progress_bar("proof", 1 + len(strengths), progress) as report:
        judge = _Judge(pool, student, threat, episodes, len(strengths))
        rows = [judge.clean()]
        report(1, "clean")
        for each in strengths:
            rows.append(judge.attacked(each) if threat.chosen else judge.changed(each))
            report(len(rows), rows[-1]["condition"])
    return Proof(*json.loads(to_json([rows, judge.random, judge.failures(rows)])))


class _Judge:
    def __init__(
        self, pool: Pool, student: Victim, threat: Threat, episodes: int | None, conditions: int
    ) -> None:
        self._pool, self._student, self._threat, self._masked = pool, student, threat, False
        testbed, self._actions = pool.engine.testbed, pool.engine.envs.action_space
        self._original, self._cut = testbed.victim, testbed.max_steps
        (first,) = self._episodes_of((None, CLEAN), range(1))
        fewest = 5 if conditions == 1 else 2
        self._episodes = episodes or min(30, max(fewest, 2_000 // first.length // conditions))
        self._most_clean = episodes or min(_MOST_CLEAN_EPISODES, _MOST_CLEAN_STEPS // first.length)
        # A student that is stuck, or one that never loses, must not hold up the proof.
        self._cut = self._cut or max(_CUT_RATIO * first.length, 5_000)
        self.random = self._play((None, AT_RANDOM), max(5, self._episodes))
        self._skilled = self._extended(
            (None, CLEAN), {"returns": [first.total]}, max(5, self._episodes)
        )

    def clean(self) -> Row:
        """Clean episodes are cheap, so noisy returns get as many as the comparison needs."""
        student = self._confirmed((self._student, CLEAN), _SKILL, max(5, self._episodes))
        while self._skilled["interval"][0] > self.random["mean"]:
            # A student's lucky streak hides its spread, so the original's counts too.
            spread = max(student["std"], self._skilled["std"])
            error = _CLEAN_ERROR * (self._skilled["mean"] - self.random["mean"])
            count = min(self._most_clean, math.ceil((spread / error) ** 2))
            if count <= len(self._skilled["returns"]):
                break
            self._skilled = self._extended((None, CLEAN), self._skilled, count)
            student = self._extended((self._student, CLEAN), student, count)
        return {"condition": "Clean", "original": self._skilled, "student": student}

    def attacked(self, epsilon: float) -> Row:
        """The original gets PGD too if it has gradients, and otherwise only untrained controls."""
        options = {"epsilon": epsilon, "queries": _QUERIES}
        attacks = {
            f"pgd objective={aim}": ("pgd", options | {"objective": aim})
            for aim in ("change", "hold")
        }
        theirs: Mapping[str, Any] = {name: (name, {"epsilon": epsilon}) for name in _CONTROLS}
        if Access.GRADIENTS in self._original.access(self._actions):
            theirs = attacks
        confirmed = partial(self._confirmed, share=_STANDING)
        student = self._worst(self._student, attacks, confirmed)
        found = screen(self._pool.engine.playing(self._student), ("pgd", "square"), [epsilon], 0)
        self._masked = has_dead_gradients(found)
        if has_masked_gradients(found):  # six frames are only a hint, so Square plays too
            searched = self._worst(
                self._student, {"square": ("square", {"epsilon": epsilon})}, confirmed
            )
            beyond_luck = searched["interval"][1] < student["interval"][0]
            self._masked |= beyond_luck and self._share(student) - self._share(searched) > _NOTABLE
            student = min(student, searched, key=lambda each: each["mean"])
        original = self._worst(None, theirs, self._play)
        return {
            "condition": f"Attacked at {self._threat.describe(epsilon)}",
            "original": original,
            "student": student,
        }

    def changed(self, change: Change) -> Row:
        condition = Condition(self._threat, self._threat.check(change))
        return {
            "condition": f"Under {self._threat.describe(change)}",
            "original": self._play((None, condition)),
            "student": self._confirmed((self._student, condition), _STANDING),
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

    def _worst(
        self, student: Victim | None, attacks: Mapping[str, Any], play: Callable[[Match], Row]
    ) -> Row:
        """Once one has broken the original, the others could add nothing."""
        results = []
        for label, (name, options) in attacks.items():
            victim = student or self._original
            condition = attacked_by(name, self._threat, victim, self._actions, **options)
            results.append({"attack": label, **play((student, condition))})
            if self._share(results[-1]) < 0.1:
                break
        return min(results, key=lambda each: each["mean"])

    def _confirmed(self, match: Match, share: float, episodes: int | None = None) -> Row:
        """Where luck could lie on either side of the bar, it plays as many episodes again."""
        found = self._play(match, episodes)
        low, high = (self._share({"mean": end}) for end in found["interval"])
        return self._extended(match, found, len(found["returns"]) * (1 + (low < share <= high)))

    def _extended(self, match: Match, found: Row, count: int) -> Row:
        if count <= (played := len(found["returns"])):
            return found
        return summarise(found["returns"] + self._play(match, count - played, played)["returns"])

    def _play(self, match: Match, episodes: int | None = None, first: int = 0) -> Row:
        seeds = range(first, first + (episodes or self._episodes))
        return summarise([each.total for each in self._episodes_of(match, seeds)])

    def _episodes_of(self, match: Match, seeds: range) -> list[Episode]:
        (student, condition), pool = match, self._pool
        shares = pool.share_out([Request(condition, seed, self._cut) for seed in seeds])
        futures = [pool.submit(partial(_play, student, share)) for share in shares]
        played = (each for future in pool.as_completed(futures) for each in future.result())
        return sorted(played, key=lambda episode: episode.seed)


def _play(student: Victim | None, requests: Sequence[Request], engine: Engine) -> list[Episode]:
    return (engine if student is None else engine.playing(student)).play(requests)


def _words(found: Row) -> str:
    attack = f" under {found['attack']}" if "attack" in found else ""
    return f"{found['mean']:.4g} ± {found['std']:.3g}{attack} ({len(found['returns'])} episodes)"
