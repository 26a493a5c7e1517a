"""The search for each access's bracket, which spends its work where the verdict is still open."""

import math
from collections.abc import Iterable, Sequence

from adversarial_gym.attacks.registry import CONTROLS
from adversarial_gym.auditing import checks
from adversarial_gym.auditing.arsenal import Arsenal
from adversarial_gym.auditing.evidence import BREAKS, SURVIVES, Evidence, Steps
from adversarial_gym.auditing.jobs import Job, Trial
from adversarial_gym.auditing.settings import BEYOND
from adversarial_gym.evaluation.sequential import LEAST_EPISODES
from adversarial_gym.victims.access import Access

BLACK, WHITE = False, True
_PROMISING, _SUSPECT, _MOST_SUSPECTS = 0.45, 0.25, 3  # shares of the advantage; trials
_CLEAR, _FEWEST_EPISODES = 0.75, 2
_SEARCH_EPISODES = 3  # in the grid, for attacks that query the victim at every step
_WITHOUT_GRADIENTS = 4  # times the budget, since a search needs hundreds of queries a step


class Search:
    def __init__(self, evidence: Evidence) -> None:
        self.evidence, self.arsenal = evidence, Arsenal(evidence)
        self.ladder = evidence.settings.ladder
        self.beyond: Sequence[float] = ()
        """The larger values of ε, if it went on to them."""
        self.doubts: list[str] = []
        self.full_effort: set[float] = set()
        """Where the strongest attack was played."""
        self._unconfirmed: set[Trial] = set()
        self._survived: dict[bool, set[float]] = {BLACK: set(), WHITE: set()}

    def steps(self) -> Steps[None]:
        """The whole strategy."""
        evidence, arsenal, ladder = self.evidence, self.arsenal, self.ladder
        yield from evidence.begin()
        yield from self._screen()
        yield from self._open()
        if (yield from evidence.confirm_advantage()):
            yield from self._find_break(BLACK, ladder)
            # Once it is known to break, searches only narrow the bracket.
            arsenal.frugal = self.breaks_at(BLACK) is not None
            if not (arsenal.frugal or self._trusts_gradients()):
                evidence.raise_limits(_WITHOUT_GRADIENTS)
            yield from self._play_strongest(ladder[-1])
            if arsenal.has_white_box:
                yield from self._find_break(WHITE, ladder)
                yield from self._find_survival(WHITE, ladder)
            yield from self._find_survival(BLACK, ladder)
        yield from self._fill_ladder()
        nothing_broke = evidence.has_advantage and self.breaks_at(WHITE) is None
        if nothing_broke and evidence.settings.epsilons is None:
            self.beyond = BEYOND
            evidence.raise_limits(1.25)
            # The largest first, where a break is cheapest to confirm.
            for rungs in (BEYOND[-1:], BEYOND):
                for access in (BLACK, WHITE)[: 1 + arsenal.has_white_box]:
                    if rungs != BEYOND or self.breaks_at(access):
                        yield from self._find_break(access, rungs)

    def breaks_at(self, access: bool, within: float = math.inf) -> float | None:
        """The smallest ε that is confirmed to take half of the advantage."""
        broken = (t for t in self.within(access, within) if self.evidence.decision(t) == BREAKS)
        return min((trial.epsilon for trial in broken), default=None)

    def survives(self, access: bool) -> float | None:
        """The largest ε that is confirmed not to. What withstands gradients withstands less."""
        failed = (trial.epsilon for trial in self.evidence.failures if trial.epsilon)
        ceiling = min([self.breaks_at(access) or math.inf, *failed])
        rungs = self._survived[access] | self._survived[WHITE]
        return max((epsilon for epsilon in rungs if epsilon < ceiling), default=None)

    def survival_episodes(self, access: bool) -> int | None:
        """The most that one attack was confirmed on there."""
        trials = (t for t in self.evidence.trials() if t.epsilon == self.survives(access))
        confirmed = (t for t in trials if self.evidence.decision(t) == SURVIVES)
        return max((len(self.evidence.episodes[trial]) for trial in confirmed), default=None)

    def within(self, access: bool, epsilon: float = math.inf) -> list[Trial]:
        """What has been played, most harmful first. White-box access includes black-box."""
        trials = (t for t in self.evidence.trials() if t.epsilon <= epsilon)
        own = [trial for trial in trials if access or not self.arsenal.is_white_box(trial)]
        return sorted(own, key=lambda trial: (-round(self.evidence.loss(trial), 9), -trial.epsilon))

    def _screen(self) -> Steps[None]:
        evidence, arsenal = self.evidence, self.arsenal
        if not arsenal.access or arsenal.controls_only:
            yield evidence.baselines(evidence.look_size)
            return
        job = Job("screen", Trial("screening"), screened=arsenal.to_screen())
        yield [job, *evidence.baselines(evidence.look_size)]
        if job not in evidence.outcomes:
            return
        screen = arsenal.screen = evidence.outcomes[job][0]
        if not evidence.settings.episodes and self._heed(checks.agent_is_stochastic(screen)):
            evidence.look_size *= 2
        if arsenal.has_white_box:
            arsenal.distrusts_gradients = self._heed(
                checks.gradients_are_dead(screen)
                or checks.network_is_not_the_policy(screen)
                or checks.scores_beat_gradients(screen)
            )

    def _open(self) -> Steps[None]:
        """The baselines and the controls, beside the first training. Or else the whole grid."""
        evidence, arsenal, top = self.evidence, self.arsenal, self.ladder[-1]
        thorough = evidence.settings.thorough
        rungs = self.ladder if thorough else [top]
        trials = [control.at(epsilon) for epsilon in rungs for control in arsenal.controls]
        attacks = [trial.at(top) for trial in arsenal.scouts(BLACK) if trial.training]
        if not evidence.seems_skilled() and not (yield from evidence.confirm_advantage()):
            attacks = []  # no training is spent on an agent that has nothing to lose
        elif thorough:
            attacks = [trial for epsilon in rungs for trial in arsenal.grid(epsilon)]
        yield [
            *(job for trial in attacks for job in evidence.training_jobs(trial)),
            *evidence.baselines(evidence.look_size + LEAST_EPISODES),
            *(job for trial in trials for job in evidence.look_jobs(trial)),
        ]
        searches = [t for t in attacks if not t.training and evidence.context.attack(t).needs]
        yield from evidence.look(searches, _SEARCH_EPISODES)
        yield from evidence.look(attacks)
        if thorough:  # confirming is paid for on top of the grid
            evidence.raise_limits(_WITHOUT_GRADIENTS)
            for name in evidence.limits:
                evidence.limits[name] += evidence.spent[name]

    def _find_break(self, access: bool, ladder: Sequence[float]) -> Steps[None]:
        """Bisect by looks for the smallest ε that seems to break it, and confirm from there up."""
        rungs = [each for each in ladder if each < (self.breaks_at(access) or math.inf)]
        low, high = 0, len(rungs)
        while low < high:
            middle = (low + high - 1) // 2
            promising = yield from self._scout(access, rungs[middle])
            low, high = (low, middle) if promising else (middle + 1, high)
        # A clear break is cheap to confirm, so it comes before a narrow one uses up the budget.
        played = [t for t in self.within(access) if t.epsilon in rungs[low:]]
        clear = min(
            (t for t in played if self.evidence.loss(t) >= _CLEAR),
            key=lambda t: t.epsilon,
            default=None,
        )
        if clear is not None and (yield from self.evidence.confirm(clear, 0.25)) == BREAKS:
            rungs = [each for each in rungs if each < clear.epsilon]
        for epsilon in rungs[low:]:
            for _ in range(2):
                for trial in (yield from self._scout(access, epsilon))[:1]:
                    if (yield from self.evidence.confirm(trial, 0.25)) == BREAKS:
                        return
                    self._unconfirmed.add(trial)

    def _scout(self, access: bool, epsilon: float) -> Steps[list[Trial]]:
        """Look until one seems to break it at this ε, the most harmful so far first."""
        evidence, scouts = self.evidence, self.arsenal.scouts(access)
        if access is BLACK:  # a control that does nothing at the largest ε does nothing below it
            controls = self.arsenal.controls
            if epsilon < self.ladder[-1]:
                top = sorted((c.at(self.ladder[-1]) for c in controls), key=evidence.loss)
                controls = [each for each in top[-2:] if evidence.loss(each) >= _SUSPECT]
            scouts += controls
        # One that broke it at a larger ε has earned a try.
        scouts += [t for t in self.within(access) if evidence.decision(t) == BREAKS][:1]
        harm = {t.at(epsilon): evidence.loss(t) for t in reversed(self.within(access))}
        for trial in sorted((t.at(epsilon) for t in scouts), key=lambda t: -harm.get(t, _SUSPECT)):
            if not self._promising(access, epsilon):
                yield from self._look([trial])
        return self._promising(access, epsilon)

    def _promising(self, access: bool, epsilon: float) -> list[Trial]:
        evidence, here = self.evidence, (t for t in self.within(access) if t.epsilon == epsilon)
        return [t for t in here if evidence.loss(t) >= _PROMISING and t not in self._unconfirmed]

    def _play_strongest(self, epsilon: float) -> Steps[None]:
        access, top = self.arsenal.has_white_box, self.ladder[-1]
        strongest = self.arsenal.strongest(access, epsilon)
        trials = (strongest or [])[: 1 if self.arsenal.chooses else None]
        if not self.evidence.settings.thorough:  # a look is not worth a training of its own
            shared = {t.attack: t.at(epsilon) for t in self.arsenal.scouts(BLACK) if t.training}
            trials = [shared.get(t.attack, t) if t.training else t for t in trials]
        broken = (self.breaks_at(access) or math.inf) <= epsilon
        yield from self._look(trials, epsilon == top, _FEWEST_EPISODES if broken else None)
        for trial in trials:  # the gate must not trust a lucky look where a weaker attack broke it
            if broken and self._is_evidence(trial) and self.evidence.loss(trial) < _CLEAR:
                yield from self.evidence.confirm(trial, 0.1)
        played = all(self.evidence.episodes.get(trial) for trial in trials)
        if played and (any(map(self._is_evidence, trials)) or (broken and strongest is None)):
            self.full_effort.add(epsilon)

    def _find_survival(self, access: bool, ladder: Sequence[float]) -> Steps[None]:
        """From under the break downwards, until the strongest attacks are confirmed to fail."""
        for epsilon in reversed(ladder):
            if epsilon <= (self.survives(access) or 0):
                return
            if epsilon >= (self.breaks_at(access) or math.inf):
                continue
            if (yield from self._withstands(access, epsilon)):
                self._survived[access].add(epsilon)
            elif (self.breaks_at(access) or math.inf) <= epsilon:
                yield from self._find_break(access, ladder)

    def _withstands(self, access: bool, epsilon: float) -> Steps[bool]:
        evidence, arsenal = self.evidence, self.arsenal
        strongest = arsenal.strongest(access, epsilon)
        if strongest is None:
            return False
        for trial in strongest:  # one at a time, since a break makes the rest needless
            yield from self._look([trial])
            if (
                evidence.loss(trial) >= _PROMISING
                and (yield from evidence.confirm(trial)) == BREAKS
            ):
                return False
        if access is WHITE and self._suspects_gradients():
            return (yield from self._withstands(access, epsilon))
        if any(evidence.failed(trial) or not evidence.episodes.get(trial) for trial in strongest):
            return False
        if not (strongest := list(filter(self._is_evidence, strongest))):
            if not arsenal.controls_only or arsenal.chooses:  # the controls alone show nothing
                return False
            strongest = [control.at(epsilon) for control in arsenal.controls]
            yield from self._look(strongest)
        if access == arsenal.has_white_box:
            self.full_effort.add(epsilon)
        worst = max(strongest, key=lambda trial: round(evidence.loss(trial), 9))
        suspects = [t for t in self.within(access, epsilon) if evidence.loss(t) >= _SUSPECT]
        asked = [t for t in strongest if t.own or not arsenal.chooses]
        for trial in dict.fromkeys([*suspects[:_MOST_SUSPECTS], worst, *asked]):
            if (yield from evidence.confirm(trial)) != SURVIVES:
                return False
        # A look can flatter the likeliest attack, so it is confirmed too if that is cheap.
        if evidence.affords(strongest[:1], 4 * LEAST_EPISODES):
            return (yield from evidence.confirm(strongest[0])) == SURVIVES
        return True

    def _suspects_gradients(self) -> bool:
        """Whether a check has just added to the strongest attacks."""
        evidence, arsenal, played = self.evidence, self.arsenal, self.within(WHITE)
        white = [trial for trial in played if arsenal.is_white_box(trial)]
        black = [trial for trial in played if trial not in white]
        if not arsenal.distrusts_gradients and self._heed(
            checks.black_box_beats_white(evidence, black, white)
        ):
            arsenal.distrusts_gradients = True
        elif not arsenal.widened and self._heed(checks.return_rises_with_epsilon(evidence, white)):
            arsenal.widened = True
        else:
            return False
        return True

    def _fill_ladder(self) -> Steps[None]:
        """So that each ε has a worst case, and a gate has evidence below the break."""
        evidence, ladder = self.evidence, self.ladder
        if self.arsenal.controls_only and not self.arsenal.chooses:  # as the user asked
            yield from self._look(c.at(each) for each in ladder for c in self.arsenal.controls)
            self.full_effort |= {
                e for e in ladder if all(self._is_evidence(c.at(e)) for c in self.arsenal.controls)
            }
        for epsilon in ladder:
            if epsilon < (self.breaks_at(WHITE) or math.inf) and evidence.has_advantage:
                yield from self._play_strongest(epsilon)
        # The controls stand beside each end of the bracket too, if they are cheap.
        ends = {self.breaks_at(WHITE), self.survives(WHITE)} - {None}
        trials = [
            control.at(end) for end in ladder if end in ends for control in self.arsenal.controls
        ]
        if evidence.length <= 200:
            yield from self._look(trials)
        if not self.within(BLACK, ladder[0]):
            known = self.within(BLACK)
            free = [t for t in known if t.training or t.attack in CONTROLS] or self.arsenal.controls
            yield from self._look([free[0].at(ladder[0])], always=True)

    def _look(
        self, trials: Iterable[Trial], always: bool = False, episodes: int | None = None
    ) -> Steps[None]:
        evidence, chosen = self.evidence, list[Trial]()
        for trial in dict.fromkeys(trials):
            if evidence.look_jobs(trial) and (
                always or evidence.affords([*chosen, trial], evidence.look_size)
            ):
                chosen.append(trial)
        yield from evidence.look(chosen, episodes)

    def _is_evidence(self, trial: Trial) -> bool:
        """It was played, and it changed a pixel."""
        episodes = self.evidence.episodes.get(trial, {}).values()
        return not self.evidence.failed(trial) and any(each["linf"] for each in episodes)

    def _trusts_gradients(self) -> bool:
        return Access.GRADIENTS in self.arsenal.access and not self.arsenal.distrusts_gradients

    def _heed(self, doubt: str | None) -> bool:
        self.doubts += [doubt] if doubt else []
        return bool(doubt)
