"""The proof of a hardening: the student beside the original, on seeds that neither trained on."""

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from adversarial_gym.adversaries.patch.search import USUAL_QUERIES
from adversarial_gym.evaluation.numbers import amount, episodes, number
from adversarial_gym.evaluation.reach import as_options, find_aims
from adversarial_gym.evaluation.screening import (
    GRADIENT_FAMILY,
    has_dead_gradients,
    has_masked_gradients,
    lead_of,
    screen,
)
from adversarial_gym.evaluation.statistics import ABOVE, BELOW, LEAST_EPISODES, least_episodes
from adversarial_gym.evaluation.threshold import FLOORS
from adversarial_gym.hardening.demands import Demand
from adversarial_gym.hardening.matches import (
    ORIGINAL,
    QUERIES,
    RANDOM,
    Match,
    Matches,
    under_a_fresh_patch,
)
from adversarial_gym.playing.conditions import CLEAN, Condition, attacked_by
from adversarial_gym.playing.outcomes import Metric
from adversarial_gym.playing.pool import Pool
from adversarial_gym.runtime.errors import AttackWarning
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.stored_files import to_json
from adversarial_gym.threats.linf import DEFAULT_EPSILON
from adversarial_gym.threats.patch import Patch
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.victim import Victim

# Shares of the way from the floor up to the original.
_SKILL = 0.8
_STANDING = 0.5
_SUSPECT = 0.75  # an aim that leaves less is confirmed too
_NOTABLE = 0.1

_MOST_SUSPECTS = 3
_QUERIES_FOR_AN_AIM = 5
_STEPS_IN_A_LOOK = 2_000  # over all the strengths
_LARGEST_LOOK = 30  # episodes
_CONTROLS = ("block-pattern", "brightness", "darkness")
Row = dict[str, Any]


@dataclass(frozen=True)
class Proof:
    rows: list[Row]
    """Clean first. Each has a `condition`, and the `original`'s and `student`'s results."""
    random: Row
    failures: list[str]
    metric: str = "return"
    floor: str = "random"

    @property
    def passed(self) -> bool:
        """Whether the student is confirmed to keep its skill, and to stand what was tried."""
        return not self.failures

    def __str__(self) -> str:
        words = partial(_words, self.metric)
        lines = [
            f"{row['condition']}: the student has {words(row['student'])}, and the original "
            f"{words(row['original'])}."
            for row in self.rows
        ]
        if any(row["original"].get("attack") in _CONTROLS for row in self.rows):
            lines.append(
                "The original gives no gradients, so it met far weaker attacks than the student."
            )
        lines.append(f"A random policy has {words(self.random)}.")
        ending = [f"Failed: {each}" for each in self.failures]
        return "\n".join(
            [*lines, *(ending or ["Passed this short check. Audit it for a verdict."])]
        )


def prove(
    pool: Pool,
    student: Victim,
    demands: Sequence[Demand],
    first_look: int | None,
    progress: bool,
    metric: Metric | None = None,
) -> Proof:
    """The pool's engine has the original."""
    with progress_bar("proof", None, progress) as report:
        matches = Matches(pool, metric, report)
        judge = _Judge(pool, matches, student, demands, first_look)
        rows = [judge.clean(), *map(judge.under, demands)]
    for doubt in sorted({x.doubt for each in matches.played.values() for x in each if x.doubt}):
        warnings.warn(doubt, AttackWarning, stacklevel=5)
    found = [rows, matches.summary(RANDOM), judge.failures(), matches.metric.name, matches.floor]
    return Proof(*json.loads(to_json(found)))


class _Judge:
    def __init__(
        self,
        pool: Pool,
        matches: Matches,
        student: Victim,
        demands: Sequence[Demand],
        first_look: int | None,
    ) -> None:
        """All that the rows are sure to need plays in one wave, dearest first."""
        self._engine, self._matches, self._student = pool.engine, matches, student
        self._masked = False
        self._doubtful: dict[str, tuple[Match, int]] = {}
        """The conditions that the student is not confirmed to stand, and what is confirmed."""
        fewest = LEAST_EPISODES if len(demands) == 1 else 2
        usual = _STEPS_IN_A_LOOK // matches.length // len(demands)
        self._look = first_look or min(_LARGEST_LOOK, max(fewest, usual))
        needed = (match for each in demands for match in self._needed(each))
        matches.play(dict.fromkeys([*needed, (student, CLEAN), ORIGINAL], self._look))
        self._is_skilled = matches.find_floor()

    def clean(self) -> Row:
        self._confirm("Clean", student := (self._student, CLEAN), _SKILL)
        return self._row("Clean", ORIGINAL, student)

    def under(self, demand: Demand) -> Row:
        if isinstance(demand.threat, Patch):
            return self._patched(demand.strength)
        return self._attacked(demand) if demand.threat.chosen else self._changed(demand)

    def _patched(self, area: float) -> Row:
        """Each agent meets patches that were made for it, and the student both kinds."""
        title, engine = f"Under a patch over {Patch.describe(area)}", self._engine

        def fresh(student: Victim | None, gradients: bool) -> tuple[str, Match]:
            own = engine.playing(student or engine.testbed.victim)
            found = under_a_fresh_patch(
                own, area, gradients, self._matches.metric, USUAL_QUERIES, 0
            )
            return "gradient-patch" if gradients else "patch", (student, found)

        patches = dict(fresh(self._student, gradients) for gradients in (True, False))
        self._matches.play(dict.fromkeys(patches.values(), self._look))
        for match in sorted(patches.values(), key=self._matches.share):
            self._confirm(title, match, _STANDING)
        if engine.testbed.victim.access(engine.envs.action_space):
            label, match = fresh(None, self._original_has_gradients)
        else:  # it cannot be probed
            label, match = "the student's patch", (None, patches["patch"][1])
        return self._worst_row(title, {label: match}, patches)

    def _attacked(self, demand: Demand) -> Row:
        """The original gets PGD too if it has gradients, and otherwise only untrained controls."""
        title, matches = f"Attacked at {demand.threat.describe(demand.strength)}", self._matches
        attacks = self._attacks(self._student, demand)
        for match in sorted(attacks.values(), key=matches.share):
            self._confirm(title, match, _STANDING)
        if self._is_skilled and title not in self._doubtful:
            aims = self._aims(demand)
            matches.play(
                dict.fromkeys(aims.values(), least_episodes(matches.length) // LEAST_EPISODES)
            )
            for label in sorted(aims, key=lambda x: matches.share(aims[x]))[:_MOST_SUSPECTS]:
                if matches.share(aims[label]) < _SUSPECT:
                    attacks[label] = aims[label]
                    self._confirm(title, aims[label], _STANDING)
        engine, (threat, strength) = self._engine.playing(self._student), demand
        found = screen(engine, (*GRADIENT_FAMILY, "square"), [strength], 0, threat=threat)
        # A student may have learnt to resist only the PGD that it was trained against.
        if (lead := lead_of(GRADIENT_FAMILY, found)) != "pgd" and title not in self._doubtful:
            attacks[lead] = self._attack(self._student, lead, demand)
            matches.play({attacks[lead]: min(self._look, LEAST_EPISODES)})
            self._confirm(title, attacks[lead], _STANDING)
        self._masked |= has_dead_gradients(found)
        if has_masked_gradients(found):  # six frames are only a hint, so Square plays too
            pgd = min(attacks.values(), key=matches.share)
            attacks["square"] = square = self._attack(self._student, "square", demand)
            matches.play({square: max(self._look, LEAST_EPISODES)})
            self._confirm(title, square, _STANDING)
            is_notable = matches.share(pgd) - matches.share(square) > _NOTABLE
            self._masked |= is_notable and matches.is_worse(square, pgd)
        return self._worst_row(title, self._attacks(None, demand), attacks)

    def _changed(self, demand: Demand) -> Row:
        title, (original, student) = (
            f"Under {demand.threat.describe(demand.strength)}",
            self._needed(demand),
        )
        self._confirm(title, student, _STANDING)
        return self._row(title, original, student)

    def failures(self) -> list[str]:
        if faults := self._matches.faults():
            return [f"nothing is shown. {faults[0]}"]
        if not self._is_skilled:
            return ["the original is not clearly better than a random policy, so nothing is shown."]
        floor = FLOORS[self._matches.floor].replace("its own", "the original's")
        failures, way = [], f"of the way from {floor} up to the original"
        for title, (match, decision) in self._doubtful.items():
            kept = f"{max(0, self._matches.share(match)):.0%} {way}"
            bar, count = _SKILL if title == "Clean" else _STANDING, len(self._matches.played[match])
            if decision != BELOW:
                failures.append(
                    f"{title.lower()}: the student seems to keep {kept}, and {episodes(count)} did "
                    f"not confirm {bar:.0%}. Start a new run with more env_steps."
                )
            elif title == "Clean":
                failures.append(
                    f"the student lost its skill, and keeps {kept}. Start a new run with more "
                    "env_steps, or with a milder threat."
                )
            else:
                failures.append(
                    f"{title.lower()}: the student keeps {kept}, which is less than half. Start a "
                    "new run with more env_steps, or with another network= if its checks did not "
                    "rise. If the change hides what the task needs, no student can stand it: lower "
                    "epsilon or area, or name milder factors."
                )
        if self._masked:
            failures.append(
                "the student's gradients are masked: they are dead, or a search without them does "
                "more harm. Train it again from another seed."
            )
        return failures

    def _confirm(self, title: str, match: Match, share: float) -> None:
        if self._is_skilled and title not in self._doubtful:
            decision = self._matches.confirm(match, share)
            self._doubtful |= {} if decision == ABOVE else {title: (match, decision)}

    def _row(self, title: str, original: Match, student: Match) -> Row:
        summary = self._matches.summary
        return {"condition": title, "original": summary(original), "student": summary(student)}

    def _worst_row(self, title: str, *attacks: Mapping[str, Match]) -> Row:
        """Of the original's attacks, and of the student's."""
        original, student = map(self._worst, attacks)
        row = self._row(title, original[1], student[1])
        row["original"]["attack"], row["student"]["attack"] = original[0], student[0]
        return row

    def _worst(self, attacks: Mapping[str, Match]) -> tuple[str, Match]:
        """Once one has broken the agent, the others could add nothing."""
        shares = {}
        for label, match in attacks.items():
            self._matches.play({match: self._look})
            shares[label] = self._matches.share(match)
            if shares[label] < _NOTABLE and match[0] is None:
                break
        return (label := min(shares, key=shares.__getitem__)), attacks[label]

    def _needed(self, demand: Demand) -> list[Match]:
        if isinstance(demand.threat, Patch):
            return []
        if not demand.threat.chosen:
            condition = Condition(demand.threat, demand.threat.check(demand.strength))
            return [(None, condition), (self._student, condition)]
        original, *_ = self._attacks(None, demand).values()
        return [*self._attacks(self._student, demand).values(), original]

    @cached_property
    def _original_has_gradients(self) -> bool:
        """It may declare a network through which none pass."""
        engine = self._engine
        if Access.GRADIENTS not in engine.testbed.victim.access(engine.envs.action_space):
            return False
        return screen(engine, (), [DEFAULT_EPSILON], 0)["sloped"] > 0

    def _attacks(self, student: Victim | None, demand: Demand) -> dict[str, Match]:
        if student is None and not self._original_has_gradients:
            return {name: self._attack(student, name, demand) for name in _CONTROLS}
        pgd = partial(self._attack, student, "pgd", demand, queries=QUERIES)
        return {f"pgd objective={aim}": pgd(objective=aim) for aim in ("change", "hold")}

    def _aims(self, demand: Demand) -> dict[str, Match]:
        """PGD towards each action and direction that is within reach, as in an audit."""
        engine, queries = self._engine.playing(self._student), _QUERIES_FOR_AN_AIM
        found = find_aims(engine, *demand, queries, self._matches.length, 0)
        aims = {}
        for options in ({"queries": queries} | as_options(each) for each in found["aims"]):
            label = " ".join(["pgd", *(f"{name}={value}" for name, value in options.items())])
            aims[label] = self._attack(self._student, "pgd", demand, **options)
        return aims

    def _attack(self, student: Victim | None, name: str, demand: Demand, **options: Any) -> Match:
        victim, actions = student or self._engine.testbed.victim, self._engine.envs.action_space
        options["epsilon"] = demand.strength
        return student, attacked_by(name, demand.threat, victim, actions, **options)


def _words(metric: str, found: Row) -> str:
    attack = f" under {found['attack']}" if "attack" in found else ""
    spread = "" if metric == "success" else f" ± {number(metric, found['std'])}"
    return f"{amount(metric, found['mean'])}{spread}{attack} ({episodes(len(found['returns']))})"
