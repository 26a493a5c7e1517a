"""The audit of a few bad frames: the usual attacks at one ε, each on the steps of some timing."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from adversarial_gym.adversaries.timing import learn_timings
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.registry import require_access
from adversarial_gym.attacks.timed import FROM, LEARNED, RANDOM, TimedAttack, Timings
from adversarial_gym.auditing import checks, plan
from adversarial_gym.auditing.attack_audit import AttackAudit
from adversarial_gym.auditing.bracket import BLACK_BOX, WHITE_BOX, Bracket
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.jobs import Context, Outcome
from adversarial_gym.auditing.plan import Plan, Screen
from adversarial_gym.auditing.strategy import check_for_attacks, search_with_checks
from adversarial_gym.auditing.trials import Job, Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.playing.engine import Engine
from adversarial_gym.playing.outcomes import Metric
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.timed import Timed
from adversarial_gym.victims.access import Access

_TIMING = Trial("timing", 1.0)
_NO_MOMENTS = (
    "No moments were found that matter more than others. If a few do, and come at other times in "
    "each episode, more env_steps may find them."
)


@dataclass(frozen=True, kw_only=True)
class TimedContext(Context):
    """A trial's `timing` option names one of the timings. By default it is the likeliest."""

    untimed: Context
    """That of the same attacks on every step, which screens, aims and trains them."""
    learnt: dict[str, Any] = field(default_factory=dict)
    """The `metric` and the `length` that the timings are learnt for, and then the `timings`."""

    @property
    def epsilon(self) -> float:
        """On the steps that are attacked."""
        return self.untimed.settings.ladder[-1]

    @property
    def clone_epsilon(self) -> float:
        return self.epsilon

    @property
    def timings(self) -> Timings:
        """Once they are learnt."""
        return self.learnt["timings"]

    @property
    def paced(self) -> Timed:
        """The threat, once the length of an episode is known."""
        return Timed(self.threat.layout, self.epsilon, self.timings.length)

    def attack(self, trial: Trial) -> Attack:
        if (key := trial.at(0)) not in self._attacks:
            inner = self.untimed.attack(trial.using(timing=None))
            self._attacks[key] = TimedAttack(inner, self.timings, self._timing(trial), self.paced)
        return self._attacks[key]

    def learn(self, training: Trial, outcome: Outcome) -> None:
        if training != _TIMING:
            self.untimed.learn(training, outcome)
        else:
            self.learnt["timings"] = Timings(outcome[0]["length"], outcome[0]["checks"], outcome[1])

    def label(self, trial: Trial) -> str:
        return trial.using(timing=self._timing(trial)).label

    def controls(self, trial: Trial) -> list[Trial]:
        return [trial.using(timing=RANDOM)]

    def stated_queries(self, trial: Trial) -> float:
        return 1 + trial.strength * self.untimed.stated_queries(trial.using(timing=None))

    def work(self, jobs: Sequence[Job], home: Path | None) -> Callable[[Engine], list[Outcome]]:
        job, settings = jobs[0], self.settings
        if job.trial == _TIMING:
            steps = int(min(settings.env_steps, self.max_queries / 8))
            sizes = self.learnt["length"], steps, job.limit, settings.seed
            return partial(_learn, self.learnt["metric"], sizes)
        if job.kind == "aim":
            return self.untimed.work([job._replace(trial=job.trial.at(self.epsilon))], home)
        if job.kind in ("screen", "train"):
            return self.untimed.work(jobs, home)
        return super().work(jobs, home)

    def _timing(self, trial: Trial) -> str:
        return dict(trial.options).get("timing") or self.timings.names[0]


class TimedAudit(AttackAudit):
    """It has one bracket, for the most access that the agent gives."""

    def __init__(self, evidence: Evidence) -> None:
        assert isinstance(evidence.context, TimedContext)
        self._context: TimedContext = evidence.context
        self._is_white = plan.has_white_box(self._context.untimed)
        ladder = self._context.threat.ladders(evidence.settings.shares)[0].strengths
        bracket = Bracket(ladder, Plan(cheap=(), white_box=self._is_white), evidence)
        super().__init__(evidence, {WHITE_BOX if self._is_white else BLACK_BOX: bracket})

    def search(self) -> Steps[None]:
        evidence, context, bracket = self.evidence, self._context, self.widest
        if not (yield from evidence.begin()):
            return
        context.learnt.update(metric=evidence.metric, length=evidence.length)
        evidence.ahead = [Job("train", _TIMING, limit=evidence.cut)]
        yield from evidence.find_floor()
        screen = yield from self.screen(context.untimed)
        yield evidence.ahead
        if evidence.failed(_TIMING):
            return
        if not (shares := [each for each in bracket.strengths if context.paced.steps(each)]):
            raise UsageError(
                f"A share of {Timed.describe(bracket.strengths[-1])} is less than one step of an "
                f"episode of {context.timings.length:.0f}."
            )
        bracket.strengths, bracket.plan = shares, self._plan(screen)
        evidence.raise_limits(TUNING.timed_budget if self._is_white else TUNING.without_gradients)
        yield from self._close_in()
        yield from search_with_checks(bracket, screen) if self._is_white else bracket.search()
        yield from self.settle()
        is_bracketed = bracket.survived is not None and bracket.broken is not None
        if is_bracketed and LEARNED not in context.timings.names:
            self.doubts.append(_NO_MOMENTS)

    def _close_in(self) -> Steps[None]:
        """Attack ever shorter runs of steps within the last one that seemed to break the agent."""
        evidence, bracket, paced = self.evidence, self.widest, self._context.paced
        shares = {x for x in (*Timed.usual, *bracket.strengths) if bracket.strengths[0] <= x < 1}
        for attack in self._harshest(bracket.plan.cheap):
            first, span = 0, paced.steps(1)
            for share in sorted(shares, reverse=True):
                starts = range(first, first + span, paced.steps(share))
                runs = {attack.using(timing=f"{FROM}{n}").at(share): n for n in starts}
                yield from evidence.look(runs, None if evidence.is_short else 1)
                if evidence.loss(worst := max(runs, key=evidence.loss)) < TUNING.promising:
                    break
                first, span = runs[worst], starts.step

    def _harshest(self, cheap: Sequence[Trial]) -> Sequence[Trial]:
        return [x for x in cheap if x == plan.harshest(self._context.untimed)] or cheap[:1]

    def _plan(self, screen: Screen) -> Plan:
        """Each attack on the likeliest timing, and the harshest on every other."""
        untimed, others = self._context.untimed, self._context.timings.names[1:]
        usual = plan.plan_for(untimed, screen, self._is_white, self.evidence.is_short)
        cheap, strongest, asked = (
            tuple(plan.trained_for(x, self._context.epsilon).at(0) for x in trials)
            for trials in (usual.cheap, usual.strongest, usual.asked)
        )
        cheap += tuple(x.using(timing=name) for x in self._harshest(cheap) for name in others)
        timed = replace(usual, cheap=cheap, strongest=strongest, asked=asked, retrains=False)
        return checks.revise(timed, self.evidence, screen) if self._is_white else timed


def prepare(context: Context, engine: Engine) -> TimedAudit:
    """Every mistake that can be named before the work is named here."""
    settings, layout = context.settings, context.threat.layout
    if len(settings.epsilons or ()) > 1:
        raise UsageError("A timed audit is at one epsilon. Its ladder is that of shares=.")
    require_access("A timed attack", Access.ACTIONS, engine.testbed.victim, context.action_space)
    context.threat.ladders(settings.shares)
    every_step = replace(
        settings, threat="observation", epsilons=settings.epsilons or Linf.usual[-1:]
    )
    untimed = check_for_attacks(
        replace(context, settings=every_step, threat=Linf(layout), _attacks={}), engine
    )
    threat = Timed(layout, untimed.settings.ladder[-1])
    timed = TimedContext(**vars(replace(context, threat=threat)), untimed=untimed)
    return TimedAudit(Evidence(timed))


def _learn(metric: Metric, sizes: tuple[Any, ...], engine: Engine) -> list[Outcome]:
    timings, spent = learn_timings(engine, metric, *sizes)
    return [({"length": timings.length, "checks": timings.checks, **spent}, dict(timings.tensors))]
