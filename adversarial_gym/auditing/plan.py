"""Which attacks a bracket plays: cheap ones to find a break, and the strongest to rule one out."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from gymnasium.spaces import Discrete

from adversarial_gym.attacks.registry import ATTACK_NAMES, CONTROLS, TRAINED
from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.settings import needs
from adversarial_gym.auditing.trials import Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.screening import GRADIENT_FAMILY, SCORE_FAMILY, lead_of
from adversarial_gym.victims.access import Access

Screen = Mapping[str, Any]
CONTROL_TRIALS = tuple(map(Trial, CONTROLS))


@dataclass(frozen=True, kw_only=True)
class Plan:
    """Its trials have no strength yet."""

    cheap: tuple[Trial, ...]
    """Screened at every rung."""
    strongest: tuple[Trial, ...] = ()
    """None of these may break the agent where it survives. The likeliest comes first."""
    searches: tuple[Trial, ...] = ()
    """Likewise, each with as many of its queries as the budget can confirm."""
    asked: tuple[Trial, ...] = ()
    """Each of these must be confirmed to fail."""
    promotes: bool = False
    """Whether the cheap attack that did most harm joins the strongest, with all its queries."""
    aims: bool = False
    """Whether PGD also aims at each action, direction and memory that is within reach."""
    pgd_queries: int | None = None
    """Fewer than PGD's own, if they do as much to this agent."""
    retrains: bool = True
    """Whether the strongest are trained anew at each strength."""
    white_box: bool = False
    """Whether attacks with gradients count."""
    monotone: bool = True
    """Whether what does no harm at one strength does none at a milder one."""
    confirms_survival: bool = True
    look: int | None = None
    """Episodes, if fewer than usual."""
    for_a_break: float = TUNING.for_a_break
    for_a_survival: float = TUNING.for_a_survival
    doubts: tuple[str, ...] = ()
    """What the checks found, and changed it for."""

    def at(self, trial: Trial, strength: Any) -> Trial:
        """One of the strongest, at a strength."""
        return trained_for(trial, strength) if self.retrains else trial.at(strength)


def named_attacks(context: Context) -> list[str]:
    """Those that the user named or else all, if the victim's access allows, less the controls."""
    asked = context.settings.attacks
    kinds = {each.kind for each in context.given.values() if isinstance(each, TrainedAttack)}
    if asked is None and Access.GRADIENTS in context.access:
        kinds.add("clone")  # it only stands in for them, once they are in doubt
    return [
        name
        for name in (ATTACK_NAMES if asked is None else asked)
        if name not in (*CONTROLS, *kinds) and needs(name) in context.access
    ]


def own_attacks(context: Context) -> list[Trial]:
    """Those that the user gave as objects, folders or with options."""
    return [Trial(label, own=True) for label in context.given]


def has_white_box(context: Context) -> bool:
    """Whether any attack with gradients is wanted."""
    return any(
        map(context.is_white_box, (*map(Trial, named_attacks(context)), *own_attacks(context)))
    )


def to_screen(context: Context) -> tuple[str, ...]:
    """A search on scores is screened beside any gradients, as a check on them."""
    if context.settings.attacks is not None:
        return ("pgd", "square") if has_white_box(context) else ()
    return tuple(x for x in (*GRADIENT_FAMILY, *SCORE_FAMILY) if x in named_attacks(context))


def grid(context: Context) -> list[Trial]:
    """Every attack at its own settings, and with each objective that aims at harm."""
    names = named_attacks(context)
    trials = [*(_named(context, name) for name in names), *own_attacks(context)]
    if context.settings.attacks is None and "pgd" in names:
        trials += [Trial("pgd").using(objective=aim) for aim in ("worst", "hold", "hold-opposite")]
    return trials


def plan_for(context: Context, screen: Screen, white_box: bool, short: bool) -> Plan:
    """For one access. Where episodes are not `short`, PGD takes no more steps than it needs."""
    settings, own = context.settings, own_attacks(context)
    chooses, cheap = settings.attacks is None, [*_cheap(context, white_box), *own]
    if settings.thorough or not chooses:
        strongest = grid(context)
    elif white_box:
        noisy = [Trial("apgd")] if screen.get("noisy_network") else []
        strongest = [Trial(lead_of(GRADIENT_FAMILY, screen)), *noisy, *own]
    else:
        strongest = [*(_named(context, each.attack) for each in cheap if each.training), *own]

    def usable(trials: Sequence[Trial]) -> tuple[Trial, ...]:
        """With no gradient at all, a gradient attack would only play noise."""
        allowed = white_box and screen.get("sloped") != 0
        return tuple(x for x in dict.fromkeys(trials) if allowed or not context.is_white_box(x))

    cheap = [each for each in cheap if context.is_white_box(each) == white_box]
    if not (chooses or grid(context)):  # the controls alone count only where they were asked for
        strongest = list(CONTROL_TRIALS)
    quick = white_box and chooses and not settings.thorough
    plan = Plan(
        cheap=usable(cheap) if white_box else usable(cheap) + CONTROL_TRIALS,
        strongest=usable(strongest),
        asked=usable(own if chooses else strongest),
        promotes=quick,
        aims=Trial("pgd") in usable(grid(context)),
        pgd_queries=_fewest_queries(screen) if quick and not short else None,
        white_box=white_box,
    )
    searches = chooses and not white_box and bool(context.access)
    return with_searches(plan, context, screen) if searches else plan


def with_searches(plan: Plan, context: Context, screen: Screen) -> Plan:
    """The plan, with the attacks that need no gradients but many queries."""
    scored = Access.SCORES in context.access
    other = (
        Trial(lead_of(SCORE_FAMILY, screen)) if scored else Trial("steer").using(objective="change")
    )
    return replace(plan, searches=(Trial("steer"), other))


def with_clone(plan: Plan, context: Context) -> Plan:
    """The plan, with the attack that stands in for gradients that cannot be trusted."""
    if "clone" in context.given or (clone := _named(context, "clone")) in plan.strongest:
        return plan
    cheap = plan.cheap if plan.white_box else (*plan.cheap, clone)
    return replace(plan, cheap=cheap, strongest=(*plan.strongest, clone))


def trained_for(trial: Trial, strength: float) -> Trial:
    """At this strength, and trained at it if it is the audit's to train and names no other."""
    trains = trial.attack in TRAINED and not trial.own
    trained_at = trial.trained_at or strength
    return trial._replace(strength=strength, trained_at=trained_at if trains else None)


def harshest(context: Context) -> Trial:
    """The cheap attack with gradients that seeks the worst action, and not the nearest."""
    if "critic" in named_attacks(context):
        return Trial("critic").using(queries=TUNING.cheap_queries)
    return Trial("pgd").using(objective="worst", queries=TUNING.cheap_queries)


def _cheap(context: Context, white_box: bool) -> list[Trial]:
    settings, names = context.settings, named_attacks(context)
    if settings.attacks is not None:
        return [trained_for(_named(context, name), settings.ladder[-1]).at(0) for name in names]
    if white_box:
        pgd = Trial("pgd").using(queries=TUNING.cheap_queries)
        holds = (pgd.using(objective=each) for each in ("hold", "hold-opposite"))
        return [pgd, *holds, harshest(context)] if "pgd" in names else []
    learner = "seba" if context.access else "optimal"  # which makes no probes
    # A discrete action flips early in training, and a continuous one moves ever further.
    brief = (
        learner == "seba" and isinstance(context.action_space, Discrete) and not settings.thorough
    )
    trials = Trial(learner, trained_at=settings.ladder[-1], brief=brief), _named(context, "clone")
    return [each for each in trials if each.attack in names]


def _named(context: Context, name: str) -> Trial:
    """One clone serves every strength."""
    return Trial(name, trained_at=context.clone_epsilon if name == "clone" else None)


def _fewest_queries(screen: Screen) -> int | None:
    full = screen.get("gains", {}).get("pgd", [0])
    for queries, gains in zip(TUNING.fewer_queries, screen.get("fewer", ()), strict=False):
        if all(
            x >= TUNING.enough_of_the_gain * most > 0 for x, most in zip(gains, full, strict=True)
        ):
            return queries
    return None
