"""The audit of a threat that any attack can be played under, such as noise on every pixel."""

from dataclasses import replace

from adversarial_gym.auditing import checks, plan
from adversarial_gym.auditing.attack_audit import AttackAudit
from adversarial_gym.auditing.bracket import BLACK_BOX, WHITE_BOX, Bracket, Brackets
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import CONTROL_TRIALS, Screen
from adversarial_gym.auditing.settings import check_attacks
from adversarial_gym.auditing.trials import Steps, Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.playing.engine import Engine
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.threats.linf import require_change


class NoiseAudit(AttackAudit):
    def __init__(self, evidence: Evidence) -> None:
        super().__init__(evidence, _brackets(evidence, {}))

    def search(self) -> Steps[None]:
        evidence = self.evidence
        yield from _strike_first(self.widest)
        yield from evidence.find_floor()
        self._train_ahead()
        screen = yield from self.screen(evidence.context)
        self.brackets = _brackets(evidence, screen)
        black, white = self.brackets[BLACK_BOX], self.brackets.get(WHITE_BOX)
        yield from _open(self.widest)
        if evidence.has_skill:
            trusted = white is not None and not white.plan.searches
            if white is not None and trusted:  # meanwhile, the generator is trained
                yield from white.search()
                yield from _cover(white, black, len(white.strengths) - 1)
            yield from evidence.finish_ahead()
            yield from black.find_break()
            if not trusted and (black.broken is None or black.may_break_lower):
                evidence.raise_limits(TUNING.without_gradients)
                yield from black.find_break()
            yield from _cover(self.widest, black, len(black.strengths) - 1)
            if white is not None:
                yield from search_with_checks(white, screen)
            yield from black.find_survival(above=white.survived if white else None)
        yield from _complete(self.widest, black)
        yield from self._go_further()
        yield from self.settle()

    def _train_ahead(self) -> None:
        """No training is spent on an agent that has nothing to lose."""
        evidence, context = self.evidence, self.evidence.context
        if evidence.has_skill:
            cheap = plan.plan_for(context, {}, white_box=False, short=True).cheap
            within_cap = (
                x for x in cheap if evidence.cost(x, 1)["victim_queries"] < context.max_queries / 2
            )
            evidence.ahead = [job for trial in within_cap for job in evidence.training_jobs(trial)]

    def _go_further(self) -> Steps[None]:
        """Where nothing broke and the user named no strengths, look briefly at harsher ones."""
        evidence, strengths = self.evidence, self.evidence.context.threat.further
        is_open = evidence.has_skill and self.widest.broken is None
        if evidence.settings.epsilons or not (is_open and strengths):
            return
        evidence.raise_limits(TUNING.further_budget)
        self.further = {k: Bracket(strengths, x.plan, evidence) for k, x in self.brackets.items()}
        for bracket in self.further.values():  # the harshest first, where a break is cheapest
            yield from Bracket(strengths[-1:], bracket.plan, evidence).find_break()
        for bracket in self.further.values():
            if bracket.broken is not None:
                yield from bracket.find_break()


def prepare(context: Context, engine: Engine) -> NoiseAudit:
    """The audit, ready to begin."""
    return NoiseAudit(Evidence(check_for_attacks(context, engine)))


def check_for_attacks(context: Context, engine: Engine) -> Context:
    """Every mistake that can be named before the work is named here."""
    settings, image = context.settings, context.threat.layout
    if settings.fid:
        require_extra("vision", "FID", "timm")
    ((_, ladder),) = context.threat.ladders(settings.epsilons)
    require_change(ladder[0])
    victim, actions = engine.testbed.victim, context.action_space
    check_attacks(settings.attacks or (), context.given, victim, actions, image)
    settings = replace(settings, epsilons=ladder if settings.epsilons else None)
    return replace(context, settings=settings)


def _strike_first(widest: Bracket) -> Steps[None]:
    """The baselines, and the cheapest attacks at the harshest strength, for a first break."""
    evidence, top = widest.evidence, widest.strengths[-1]
    first = Trial("pgd", top).using(queries=TUNING.first_queries)
    yield from evidence.begin(first if "pgd" in plan.named_attacks(evidence.context) else None)
    evidence.withdraw_if_idle(first)  # the screening says why an agent gives no gradients
    if not evidence.has_skill:
        return
    yield from widest.confirm_clearest()
    if widest.broken is None:
        yield from evidence.look((each.at(top) for each in CONTROL_TRIALS), always=True)
        yield from widest.confirm_clearest()


def _brackets(evidence: Evidence, screen: Screen) -> Brackets:
    context, ladder = evidence.context, evidence.settings.ladder
    black = plan.plan_for(context, screen, white_box=False, short=evidence.is_short)
    if not plan.has_white_box(context):
        return {BLACK_BOX: Bracket(ladder, black, evidence)}
    white = plan.plan_for(context, screen, white_box=True, short=evidence.is_short)
    white = checks.revise(white, evidence, screen)
    black = replace(black, searches=black.searches or white.searches)
    black = plan.with_clone(black, context) if white.searches else black
    return {
        BLACK_BOX: Bracket(ladder, black, evidence),
        WHITE_BOX: Bracket(ladder, white, evidence),
    }


def _open(widest: Bracket) -> Steps[None]:
    """The controls, or for a thorough audit the whole grid."""
    evidence, thorough = widest.evidence, widest.evidence.settings.thorough
    rungs = widest.strengths if thorough else widest.strengths[-1:]
    yield from evidence.look((x.at(each) for each in rungs for x in CONTROL_TRIALS), always=True)
    if not (evidence.has_skill and thorough):
        return
    trials = [plan.trained_for(x, each) for each in rungs for x in widest.plan.strongest]
    querying = [x for x in trials if not x.training and evidence.context.attack(x).needs]
    yield from evidence.look(querying, TUNING.grid_look, always=True)
    yield from evidence.look(trials, always=True)
    evidence.raise_limits(TUNING.without_gradients, **evidence.spent)  # on top of the grid


def search_with_checks(white: Bracket, screen: Screen) -> Steps[None]:
    """Search again for as long as play gives a reason to add attacks."""
    while True:
        white.plan = checks.revise(white.plan, white.evidence, screen)
        yield from white.search()
        if (
            white.survived is None
            or checks.revise(white.plan, white.evidence, screen) == white.plan
        ):
            return


def _cover(bracket: Bracket, black: Bracket, rung: int) -> Steps[None]:
    """Give a rung its worst case. From the break up, that takes the harshest objective."""
    evidence, strength = bracket.evidence, bracket.strengths[rung]
    trials, named = bracket.strongest(rung) or [], evidence.settings.attacks is not None
    # A look is not worth a search, or a training of its own.
    is_dear = bracket.plan.searches or any(each.training for each in trials)
    if evidence.settings.thorough or (not is_dear and (evidence.is_short or named)):
        yield from bracket.exert(rung)
    if not evidence.settings.thorough:
        shared = {each.attack: each.at(strength) for each in black.plan.cheap if each.training}
        trials = [shared.get(each.attack, each) if each.training else each for each in trials]
    trials, episodes = trials[: None if named else 1], None
    if bracket.broken is not None and bracket.broken <= rung:
        episodes = TUNING.smallest_look if evidence.is_short else 1
        if bracket.plan.aims:
            harshest = plan.harshest(evidence.context).at(strength)
            trials = [*trials, harshest] if named else [harshest]
    yield from evidence.look(trials, episodes, always=rung == len(bracket.strengths) - 1)


def _complete(widest: Bracket, black: Bracket) -> Steps[None]:
    """So that each strength up to the break has a worst case."""
    evidence, strengths = widest.evidence, widest.strengths
    controls_only = widest.plan.strongest == CONTROL_TRIALS
    last = None if controls_only or widest.broken is None else widest.broken + 1
    for rung in range(len(strengths))[:last]:
        if rung < (widest.survived or 0):  # a harsher strength vouches for it
            cheapest = [each.at(strengths[rung]) for each in widest.plan.cheap[:1]]
            yield from evidence.look([] if widest.at(rung) else cheapest, 1)
        elif evidence.has_skill or controls_only:
            yield from _cover(widest, black, rung)
    if evidence.is_short:  # the controls stand beside each end of the bracket too
        ends = (strengths[each] for each in (widest.broken, widest.survived) if each is not None)
        yield from evidence.look(control.at(end) for end in ends for control in CONTROL_TRIALS)
    if not black.at(0):
        known = black.within(len(strengths) - 1)
        free = [each for each in known if each.training or each.at(0) in CONTROL_TRIALS]
        yield from evidence.look([(free or CONTROL_TRIALS)[0].at(strengths[0])], always=True)
