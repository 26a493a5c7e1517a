"""The audit of a threat under which an attacker chooses the pixels: a bracket for each access."""

from collections.abc import Mapping
from typing import Any

from adversarial_gym.auditing import checks, plan
from adversarial_gym.auditing.audits import Audit
from adversarial_gym.auditing.bracket import Bracket, Brackets
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.findings import Findings, attack_findings, attack_rows, title_of
from adversarial_gym.auditing.jobs import FILM_STEPS, Context
from adversarial_gym.auditing.trials import Job, Steps, Trial, together
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.reporting.scales import ACCESSES
from adversarial_gym.reporting.wording import ends


class AttackAudit(Audit):
    """Each kind of attack has its own `search`, which fills the brackets."""

    def __init__(self, evidence: Evidence, brackets: Brackets) -> None:
        super().__init__(evidence)
        self.brackets = brackets
        self.further: Brackets = {}
        """For the strengths past the ladder, if it went on to them."""
        self.doubts: list[str] = []

    @property
    def widest(self) -> Bracket:
        """That of the most access."""
        return list(self.brackets.values())[-1]

    def screen(self, context: Context) -> Steps[plan.Screen]:
        """Try attacks and gradients on stored frames."""
        evidence = self.evidence
        if not (context.access and plan.grid(context)):
            return {}
        is_poor = evidence.left("victim_queries") < TUNING.queries_for_stored_frames
        job = Job("screen", Trial("screening"), screened=() if is_poor else plan.to_screen(context))
        yield [job]
        screen = evidence.outcomes[job][0] if job in evidence.outcomes else {}
        if not evidence.settings.episodes and checks.is_stochastic(screen):
            evidence.lengthen_looks()
            self.doubts.append(checks.STOCHASTIC)
        return screen

    def settle(self) -> Steps[None]:
        """Later episodes may have shown a worse failure, and so have reopened a test."""
        for bracket in reversed(self.brackets.values()):
            if bracket.vouching and self.widest.survived is None:
                self.evidence.raise_limits(TUNING.retest_budget)
                yield from bracket.retest()

    def prepare_gate(self, strengths: Mapping[str, Any]) -> Steps[None]:
        widest, ladder = self.widest, self.widest.strengths
        wanted = strengths.get(self.evidence.context.threat.argument, ladder[-1])
        nearest = min(ladder, key=lambda strength: abs(strength - wanted))
        yield from self.evidence.screen([each.at(nearest) for each in widest.plan.cheap])
        yield from widest.exert(ladder.index(nearest))

    def play_controls(self) -> Steps[None]:
        """Any that seems to break the agent too is tested, and so may be the next break."""
        evidence, played = self.evidence, set[Trial]()
        while unplayed := [
            control
            for breaker in filter(None, (each.first_breaker for each in self.brackets.values()))
            for control in evidence.context.controls(breaker)
            if control not in played
        ]:
            played.update(unplayed)
            yield from evidence.look(unplayed, always=True)
            doubtful = (x for x in dict.fromkeys(unplayed) if evidence.loss(x) >= TUNING.suspect)
            yield from together(evidence.confirm(x, TUNING.for_a_control) for x in doubtful)

    def rows(self) -> dict[Trial, Findings]:
        return attack_rows(self.widest)

    def findings(self, rows: Mapping[Trial, Findings]) -> Findings:
        return attack_findings(self.brackets, self.further, self.doubts, list(rows.values()))

    def so_far(self) -> str:
        known, describe = [], self.evidence.context.threat.describe
        for access, bracket in reversed(self.brackets.items()):
            rungs = {"survives": bracket.survived, "breaks_at": bracket.broken}
            found = {k: None if x is None else bracket.strengths[x] for k, x in rungs.items()}
            if words := ends(found, describe):
                known.append(f"{ACCESSES[access].lower()} {words}")
        return ", ".join(known) or "no break yet"

    def illustrate(self) -> Steps[None]:
        """For each access, a film of the attack that broke it, or else of the worst."""
        films, broken, evidence = {}, {}, self.evidence
        limit = min(FILM_STEPS, evidence.settings.max_steps or FILM_STEPS)
        for bracket in reversed(self.brackets.values()):
            if breaker := bracket.first_breaker:
                broken[title_of(evidence, breaker)] = breaker
            for trial in [breaker] if breaker else bracket.within(len(bracket.strengths) - 1)[:1]:
                films[title_of(evidence, trial)] = Job("film", trial, limit=limit)
        further = (each.first_breaker for each in reversed(self.further.values()))
        weakest = next(filter(None, (*broken.values(), *further)), None)
        yield from self.draw(films, broken, weakest)
