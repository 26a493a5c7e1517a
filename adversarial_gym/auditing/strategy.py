"""The audit of a threat under which an attacker chooses the pixels: a bracket for each access."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from adversarial_gym.auditing import checks, plan
from adversarial_gym.auditing.bracket import Bracket
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.plan import CONTROL_TRIALS, Screen
from adversarial_gym.auditing.trials import Job, Steps, Trial, together
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.sequential import LEAST_EPISODES

BLACK_BOX, WHITE_BOX = "black_box", "white_box"
Brackets = dict[str, Bracket]
"""By access, the weaker first."""


@dataclass(frozen=True)
class Verdict:
    brackets: Brackets
    further: Brackets
    """For the strengths past the ladder, if it went on to them."""
    doubts: Sequence[str]


def search_attacks(evidence: Evidence) -> Steps[Verdict]:
    """The whole strategy."""
    yield from evidence.begin()
    screen, doubts = yield from _screen(evidence)
    brackets = _brackets(evidence, screen)
    black, white = brackets[BLACK_BOX], brackets.get(WHITE_BOX)
    yield from _open(brackets)
    if evidence.has_advantage:
        trusted = white is not None and not white.plan.searches
        if white is not None and trusted:  # meanwhile, the generator is trained
            yield from white.find_break()
            top = len(white.strengths) - 1
            yield from together([_cover(white, black, top), white.find_survival()])
        yield evidence.ahead  # once it is paid for, what was kept back for it is free to use
        yield from black.find_break()
        if black.broken is None and not trusted:
            evidence.raise_limits(TUNING.without_gradients)
        yield from _cover(white or black, black, len(black.strengths) - 1)
        if white is not None:
            yield from _search_with_checks(white, screen)
        yield from black.find_survival(above=white.survived if white else None)
    yield from _complete(white or black, black)
    further = yield from _go_further(brackets)
    return Verdict(brackets, further, [*doubts, *(white.plan.doubts if white else ())])


def _screen(evidence: Evidence) -> Steps[tuple[Screen, list[str]]]:
    """Try attacks and gradients on stored frames, beside the baselines and the first training."""
    context, baselines = evidence.context, evidence.baselines(evidence.look_size + LEAST_EPISODES)
    # No training is spent on an agent that has nothing to lose.
    if evidence.seems_skilled():
        cheap = plan.plan_for(context, {}, white_box=False, short=True).cheap
        evidence.ahead = [job for trial in cheap for job in evidence.training_jobs(trial)]
    if not (context.access and plan.grid(context)):
        return {}, []
    job = Job("screen", Trial("screening"), screened=plan.to_screen(context))
    yield [job, *baselines]
    screen = evidence.outcomes[job][0] if job in evidence.outcomes else {}
    if evidence.settings.episodes or not checks.is_stochastic(screen):
        return screen, []
    evidence.look_size *= 2
    return screen, [checks.STOCHASTIC]


def _brackets(evidence: Evidence, screen: Screen) -> Brackets:
    context, ladder = evidence.context, evidence.settings.ladder
    black = plan.plan_for(context, screen, white_box=False, short=evidence.is_short)
    if not plan.has_white_box(context):
        return {BLACK_BOX: Bracket(ladder, black, evidence)}
    white = plan.plan_for(context, screen, white_box=True, short=evidence.is_short)
    white = checks.revise(white, evidence, screen)
    black = replace(black, searches=black.searches or white.searches)
    return {
        BLACK_BOX: Bracket(ladder, black, evidence),
        WHITE_BOX: Bracket(ladder, white, evidence),
    }


def _open(brackets: Brackets) -> Steps[None]:
    """The advantage and the controls, or for a thorough audit the whole grid."""
    *_, widest = brackets.values()
    evidence, thorough = widest.evidence, widest.evidence.settings.thorough
    rungs = widest.strengths if thorough else widest.strengths[-1:]
    controls = [control.at(each) for each in rungs for control in CONTROL_TRIALS]
    looks = [job for trial in controls for job in evidence.look_jobs(trial)]
    yield evidence.baselines(evidence.look_size + LEAST_EPISODES) + looks
    if not ((yield from evidence.confirm_advantage()) and thorough):
        return
    trials = [plan.trained_for(x, each) for each in rungs for x in widest.plan.strongest]
    querying = [x for x in trials if not x.training and evidence.context.attack(x).needs]
    yield from evidence.look(querying, TUNING.grid_look, always=True)
    yield from evidence.look(trials, always=True)
    evidence.raise_limits(TUNING.without_gradients)  # and confirming is paid for on top of the grid
    evidence.limits = {name: most + evidence.spent[name] for name, most in evidence.limits.items()}


def _search_with_checks(white: Bracket, screen: Screen) -> Steps[None]:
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
    """Play the strongest attack at this rung, so that a gate has evidence there."""
    evidence, strength = bracket.evidence, bracket.strengths[rung]
    strongest = bracket.strongest(rung)
    trials = (strongest or [])[: 1 if evidence.settings.attacks is None else None]
    if not evidence.settings.thorough:  # a look is not worth a training of its own
        shared = {each.attack: each.at(strength) for each in black.plan.cheap if each.training}
        trials = [shared.get(each.attack, each) if each.training else each for each in trials]
    broken = bracket.broken is not None and bracket.broken <= rung
    episodes, last = TUNING.smallest_look if broken else None, rung == len(bracket.strengths) - 1
    yield from evidence.look(trials, episodes, always=last)
    for trial in trials:  # the gate must not trust a lucky look where a weaker attack broke it
        if broken and evidence.changed_a_pixel(trial) and evidence.loss(trial) < TUNING.clear:
            yield from evidence.confirm(trial, TUNING.for_the_gate)
    shows = any(map(evidence.changed_a_pixel, trials)) or (broken and strongest is None)
    if shows and all(map(evidence.episodes, trials)):
        bracket.full_effort.add(strength)


def _complete(widest: Bracket, black: Bracket) -> Steps[None]:
    """So that each strength has a worst case, and a gate has evidence below the break."""
    evidence, strengths = widest.evidence, widest.strengths
    controls_only = widest.plan.strongest == CONTROL_TRIALS
    for rung in range(len(strengths))[: None if controls_only else widest.broken]:
        if evidence.has_advantage or controls_only:
            yield from _cover(widest, black, rung)
    if evidence.is_short:  # the controls stand beside each end of the bracket too
        ends = (strengths[each] for each in (widest.broken, widest.survived) if each is not None)
        yield from evidence.look(control.at(end) for end in ends for control in CONTROL_TRIALS)
    if not black.at(0):
        known = black.within(len(strengths) - 1)
        free = [each for each in known if each.training or each.at(0) in CONTROL_TRIALS]
        yield from evidence.look([(free or CONTROL_TRIALS)[0].at(strengths[0])], always=True)


def _go_further(brackets: Brackets) -> Steps[Brackets]:
    """Where nothing broke and the user named no strengths, look briefly at harsher ones."""
    *_, widest = brackets.values()
    evidence, strengths = widest.evidence, widest.evidence.context.threat.further
    if (
        widest.broken is not None
        or evidence.settings.epsilons
        or not (evidence.has_advantage and strengths)
    ):
        return {}
    evidence.raise_limits(TUNING.further_budget)
    further = {name: Bracket(strengths, each.plan, evidence) for name, each in brackets.items()}
    for bracket in further.values():  # the harshest first, where a break is cheapest to confirm
        yield from Bracket(strengths[-1:], bracket.plan, evidence).find_break()
    for bracket in further.values():
        if bracket.broken is not None:
            yield from bracket.find_break()
    return further
