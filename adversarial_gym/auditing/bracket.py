"""The one search along a ladder, for the strengths between which the agent breaks."""

import math
from collections.abc import Sequence
from typing import Any

from adversarial_gym.auditing.aiming import memory_is_hidden, play_aims
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.plan import Plan
from adversarial_gym.auditing.records import BREAKS, SURVIVES
from adversarial_gym.auditing.trials import Steps, Trial, together
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.statistics import LEAST_EPISODES, least_episodes

BLACK_BOX, WHITE_BOX = "black_box", "white_box"


class Bracket:
    """Rungs are indices into `strengths`. It reads the evidence, so a rerun repeats no work."""

    def __init__(
        self, strengths: Sequence[Any], plan: Plan, evidence: Evidence, guess: int | None = None
    ) -> None:
        self.strengths, self.plan, self.evidence = strengths, plan, evidence
        self.guess = guess
        """The rung to begin at, where screening them all would cost too much."""
        self.lowest = 0
        """No break is looked for beneath this rung."""
        self.vouching: dict[Any, list[Trial]] = {}
        """For each strength that had the full effort, the attacks that any claim is tested on."""
        self._vouched_by: dict[Any, Plan] = {}

    def search(self) -> Steps[None]:
        """Both ends: first where they are clear, as a close call may use up the budget."""
        rung = yield from self.find_lead()
        yield from self.confirm_clearest()
        while (rung := rung + 1) < self._ceiling:  # above a narrow lead there is a clear one
            yield from self._seems_to_break(rung)
            yield from self.confirm_clearest()
        yield from self.find_survival(only_clear=True)
        yield from self.find_break()
        yield from self.find_survival()

    def screen(self) -> Steps[None]:
        """Every cheap attack at every rung that is still open, in one wave."""
        rungs = self.strengths[: self.broken] if self.guess is None else ()
        yield from self.evidence.screen([x.at(each) for each in rungs for x in self.plan.cheap])

    def find_lead(self) -> Steps[int]:
        """The mildest rung that seems to break it in whole episodes, or else the first broken one.

        It goes up from where the screening points until one does, and then down while they do.
        """
        yield from self.screen()
        screened = (n for n in range(self._ceiling) if self._harm(n) >= TUNING.promising)
        highest = max(0, self._ceiling - 1)
        unscreened = highest if self.guess is None else min(highest, self.guess)
        rung = max(self.lowest, next(screened, unscreened))
        while rung < self._ceiling and not (yield from self._seems_to_break(rung)):
            rung += 1
        while self._points_lower(rung) and (yield from self._seems_to_break(rung - 1)):
            rung -= 1
        return rung

    def find_break(self) -> Steps[None]:
        """Confirm the clearest lead, and then the mildest."""
        ceiling, rung = self._ceiling, (yield from self.find_lead())
        yield from self.confirm_clearest()
        for each in range(rung, len(self.strengths)):
            if each < self._ceiling and (yield from self._seems_to_break(each)):
                for lead in self._leads(each)[:2]:
                    if each < self._ceiling:
                        yield from self._confirm_break(lead)
        # A narrow lead has proved clear, so the rung beneath it is worth a look after all.
        found = self._ceiling
        if found < ceiling and self._points_lower(found) and not self.at(found - 1):
            yield from self.find_break()

    def confirm_clearest(self) -> Steps[None]:
        """A clear break is cheap to confirm, so it comes before a narrow one uses up the budget."""
        played = (each for rung in range(self._ceiling) for each in self.at(rung))
        if clearest := next((x for x in played if self._loss(x) >= TUNING.clear), None):
            yield from self._confirm_break(clearest, TUNING.still_clear)

    def find_survival(self, above: int | None = None, only_clear: bool = False) -> Steps[None]:
        """From under the break downwards, until the strongest attacks are confirmed to fail.

        `above` is a rung that it is known to survive.
        """
        rung = self._ceiling - 1
        while rung > (-1 if above is None else above) and self.plan.confirms_survival:
            is_close = only_clear and any(self._loss(x) >= TUNING.close for x in self.at(rung))
            if not is_close and (yield from self._withstands(rung)):
                return
            if self._ceiling <= rung:  # a stronger attack has broken it, and may do so below
                yield from self.find_break()
            rung = min(rung, self._ceiling) - 1

    def retest(self) -> Steps[None]:
        """From the mildest up, the rungs whose survival a later episode has put in doubt."""
        for rung in (n for n in range(self._ceiling) if self.strengths[n] in self.vouching):
            if not (yield from self._withstands(rung)):
                return

    def exert(self, rung: int, until_broken: bool = False) -> Steps[bool]:
        """Give a rung the full effort: the strongest attacks, and then every aim within reach."""
        evidence, plan, strength = self.evidence, self.plan, self.strengths[rung]
        if self._vouched_by.get(strength) == plan:
            return strength in self.vouching
        self.vouching.pop(strength, None)
        if (strongest := self.strongest(rung)) is None:
            return False
        for trial in strongest:  # one at a time, since a break makes the rest needless
            yield from evidence.look([trial], plan.look)
            if until_broken and (yield from self._falls_to(trial)):
                return False
        if any(evidence.failed(trial) or not evidence.episodes(trial) for trial in strongest):
            return False
        aims = (yield from play_aims(evidence, strength)) if plan.aims else []
        if aims and self._loss(aims[0]) >= TUNING.harmful:
            yield from evidence.look([promoted := aims[0].using(queries=plan.pgd_queries)])
            strongest += [promoted]
        for trial in self._leads(rung)[: TUNING.most_suspects] if aims and until_broken else ():
            if (yield from self._falls_to(trial)):
                return False
        strongest = list(filter(evidence.changed_a_pixel, strongest))
        if aims is None or not strongest or (plan.aims and memory_is_hidden(evidence)):
            return False
        asked = [x for x in strongest if x in (plan.at(each, strength) for each in plan.asked)]
        vouching = [max(strongest, key=self._loss), *asked]
        # A look can flatter an attack, so the likeliest and the aims are tested too, if cheap.
        if evidence.affords(strongest[:1], 4 * LEAST_EPISODES):
            vouching.append(strongest[0])
        if evidence.is_short and evidence.affords(aims, least_episodes(evidence.length), 0.5):
            vouching += aims
        self.vouching[strength], self._vouched_by[strength] = list(dict.fromkeys(vouching)), plan
        return True

    @property
    def survived(self) -> int | None:
        """The harshest rung below the break at which every test that is due has been passed."""
        vouched = (n for n in range(self._ceiling) if self.strengths[n] in self.vouching)
        return max((rung for rung in vouched if not self._untested(rung)), default=None)

    @property
    def broken(self) -> int | None:
        """The mildest rung that is confirmed to take the agent below the threshold."""
        return next((n for n in range(len(self.strengths)) if self.breaker(n)), None)

    @property
    def may_break_lower(self) -> bool:
        """Whether an attack seems to break it at a milder rung than any that is confirmed."""
        return any(map(self._leads, range(self._ceiling)))

    @property
    def first_breaker(self) -> Trial | None:
        """What is confirmed to break it there."""
        return None if (rung := self.broken) is None else self.breaker(rung)

    def breaker(self, rung: int) -> Trial | None:
        """Likewise for any rung."""
        return next((x for x in self.at(rung) if self.evidence.decision(x) == BREAKS), None)

    def at(self, *rungs: int) -> list[Trial]:
        """What has been played there and counts for this access, the most harmful first."""
        wanted = [self.strengths[n] for n in rungs]
        is_white_box = self.evidence.context.is_white_box
        played = (each for each in self.evidence.trials() if each.strength in wanted)
        own = [each for each in played if self.plan.white_box or not is_white_box(each)]
        return sorted(own, key=lambda each: (-self._loss(each), -wanted.index(each.strength)))

    def within(self, rung: int) -> list[Trial]:
        """Likewise for this rung and all milder ones."""
        return self.at(*range(rung + 1))

    def strongest(self, rung: int) -> list[Trial] | None:
        """The full effort, likeliest to succeed first. `None` if the budget cannot pay for it."""
        plan, strength = self.plan, self.strengths[rung]
        if (searches := self._searches()) is None:
            return None
        trials = [*searches, *plan.strongest]
        if plan.promotes and (cheap := self._cheap(rung)):
            trials.append(cheap[0] if cheap[0].own else cheap[0].using(queries=None))
        trials = [
            x.using(queries=plan.pgd_queries)
            if x.attack == "pgd" and plan.pgd_queries and not x.own
            else x
            for x in trials
        ]
        return list(dict.fromkeys(plan.at(each, strength) for each in trials))

    @property
    def _ceiling(self) -> int:
        return len(self.strengths) if (broken := self.broken) is None else broken

    def _loss(self, trial: Trial) -> float:
        return round(self.evidence.loss(trial), 9)  # rounding errors must not break ties

    def _points_lower(self, rung: int) -> bool:
        """Where episodes are long, only a clear loss suggests a break at a milder strength."""
        if not self.lowest < rung < len(self.strengths):
            return False
        return self.evidence.is_short or any(self._loss(x) >= TUNING.clear for x in self.at(rung))

    def _harm(self, rung: int) -> float:
        """The most that a cheap attack is known to do there."""
        harms = (self.evidence.harm(each.at(self.strengths[rung])) for each in self.plan.cheap)
        return max((each or 0 for each in harms), default=0)

    def _cheap(self, rung: int) -> list[Trial]:
        """At this rung, by the harm that each did here, or else at the nearest rung."""
        nearest = sorted(self.strengths, key=lambda x: abs(self.strengths.index(x) - rung - 0.25))

        def harm(trial: Trial) -> float:
            known = (self.evidence.harm(trial.at(each)) for each in nearest)
            return round(next((each for each in known if each is not None), TUNING.suspect), 9)

        return [x.at(self.strengths[rung]) for x in sorted(self.plan.cheap, key=harm, reverse=True)]

    def _leads(self, rung: int) -> list[Trial]:
        promising = (each for each in self.at(rung) if self._loss(each) >= TUNING.promising)
        return [each for each in promising if self.evidence.decision(each) != SURVIVES]

    def _seems_to_break(self, rung: int) -> Steps[bool]:
        """Look at the likeliest attack, and if need be at all others that could do harm here."""
        harsher, evidence = range(rung + 1, len(self.strengths)), self.evidence

        def is_harmless(trial: Trial) -> bool:
            harms = [evidence.harm(trial.at(self.strengths[n])) for n in (rung, *harsher[:1])]
            known = harms[-1] is not None and len(harms) > 1
            return self.plan.monotone and known and max(x or 0 for x in harms) < TUNING.suspect

        # What broke it at a harsher strength has earned a try.
        earned = [x.at(self.strengths[rung]) for x in filter(None, map(self.breaker, harsher))][:1]
        cheap = [each for each in self._cheap(rung) if not is_harmless(each)]
        earned = [each for each in earned if not is_harmless(each)]
        for wave, enough in ((earned, TUNING.clear), (cheap[:1], TUNING.clear), (cheap, 0)):
            if not any(self._loss(each) >= enough for each in self._leads(rung)):
                yield from evidence.look(wave, self.plan.look)
        return bool(self._leads(rung))

    def _confirm_break(self, trial: Trial, least_loss: float = TUNING.promising) -> Steps[None]:
        """One episode may mislead, so a lead with a harsher one behind it is first checked."""
        if self.plan.look == 1 and trial.strength != self.strengths[-1]:
            yield from self.evidence.look_again(trial)
            if self._loss(trial) < TUNING.promising:
                return
        yield from self.evidence.confirm(trial, self.plan.for_a_break, least_loss)

    def _falls_to(self, trial: Trial) -> Steps[bool]:
        """Whether it can no longer survive at this trial's strength."""
        if self._loss(trial) < TUNING.promising:
            return False
        decision = yield from self.evidence.confirm(trial, self.plan.for_a_survival)
        # With long episodes, the other attacks could at best narrow a known break.
        settled = decision != SURVIVES and self.broken is not None and not self.evidence.is_short
        return decision == BREAKS or settled

    def _withstands(self, rung: int) -> Steps[bool]:
        if self._vouched_by.get(self.strengths[rung]) != self.plan:
            if self.strongest(rung) is None:
                return False
            yield from self._seems_to_break(rung)
            yield from self.confirm_clearest()  # which may spare the strongest attacks
            if self._ceiling <= rung:
                return False
        if not (yield from self.exert(rung, until_broken=True)):
            return False
        size = 1  # the most harmful plays alone, since its failure makes the rest needless
        while untested := self._untested(rung)[:size]:
            tests = (self.evidence.confirm(each, self.plan.for_a_survival) for each in untested)
            if any(each != SURVIVES for each in (yield from together(tests))):
                return False
            size = len(self.evidence.trials())
        return True

    def _untested(self, rung: int) -> list[Trial]:
        """Those that vouch for it, and the most harmful others, until each is confirmed to fail."""
        played = self.within(rung) if self.plan.monotone else self.at(rung)
        suspects = [each for each in played if self._loss(each) >= TUNING.suspect]
        due = dict.fromkeys(
            [*suspects[: TUNING.most_suspects], *self.vouching[self.strengths[rung]]]
        )
        return [each for each in due if self.evidence.decision(each) != SURVIVES]

    def _searches(self) -> list[Trial] | None:
        evidence, searches = self.evidence, list(self.plan.searches)
        if not searches or evidence.settings.thorough:
            return searches
        # Once it is known to break without gradients, searches only narrow the bracket.
        black = (each for each in evidence.trials() if not evidence.context.is_white_box(each))
        broken = any(evidence.decision(each) == BREAKS for each in black)
        left = min(evidence.left("victim_queries"), evidence.base_queries if broken else math.inf)
        looks = math.ceil(evidence.length / evidence.context.chunk)
        queries = int(left / (2 * evidence.look_size + LEAST_EPISODES + 2) / looks)
        if queries < TUNING.least_search_queries:
            return None
        queries -= queries % 50
        full = (getattr(evidence.context.attack(each), "queries", 0) for each in searches)
        return [
            x.using(queries=queries) if queries < most else x
            for x, most in zip(searches, full, strict=True)
        ]


Brackets = dict[str, Bracket]
"""By access, the weaker first."""
