"""Signs of a false verdict. Each one that is found gives a plan with more attacks in it."""

from collections.abc import Sequence
from dataclasses import replace

from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.plan import Plan, Screen, with_clone, with_searches
from adversarial_gym.auditing.trials import Trial
from adversarial_gym.auditing.tuning import TUNING
from adversarial_gym.evaluation.screening import (
    GRADIENT_FAMILY,
    has_dead_gradients,
    has_masked_gradients,
)
from adversarial_gym.evaluation.statistics import LEAST_EPISODES

STOCHASTIC = "The agent is stochastic, so each attack's first look had twice the episodes."
_FALLBACK = "so attacks that need no gradients must fail too before it is said to survive."


def is_stochastic(screen: Screen) -> bool:
    """A look at few episodes would then choose an attack by luck."""
    return bool(screen.get("varies") or screen.get("noisy_network"))


def revise(plan: Plan, evidence: Evidence, screen: Screen) -> Plan:
    """The plan for white-box access, in the light of the stored frames and of all play so far."""
    white = list(filter(evidence.context.is_white_box, evidence.trials()))
    black = [trial for trial in evidence.trials() if trial not in white]
    white = [
        trial
        for trial in white
        if dict(trial.options).get("queries") != TUNING.first_queries or trial.own
    ]
    doubt = _on_frames(screen) or _black_box_beats_white(evidence, black, white)
    if doubt and not plan.searches:
        plan = with_clone(with_searches(plan, evidence.context, screen), evidence.context)
        plan = replace(plan, doubts=(*plan.doubts, f"{doubt}, {_FALLBACK}"))
    more = [each for each in map(Trial, GRADIENT_FAMILY) if each not in plan.strongest]
    if more and (doubt := _return_rises_with_strength(evidence, white)):
        plan = replace(plan, strongest=(*plan.strongest, *more), doubts=(*plan.doubts, doubt))
    return plan


def _on_frames(screen: Screen) -> str | None:
    if has_dead_gradients(screen):
        frames = "most" if screen["sloped"] else "all"
        return f"The agent's gradients are zero, not finite or absent on {frames} frames"
    if screen.get("agrees", 1) <= 0.5 and not screen["varies"]:
        return "The network's outputs are not the policy's actions"
    if has_masked_gradients(screen):
        return "On stored frames, a search on scores moved the agent more than gradients"
    return None


def _black_box_beats_white(
    evidence: Evidence, black: Sequence[Trial], white: Sequence[Trial]
) -> str | None:
    for trial in (each for each in black if len(evidence.episodes(each)) >= LEAST_EPISODES):
        rivals = [evidence.share_lost(each) for each in white if each.strength == trial.strength]
        if rivals and min(1, evidence.share_lost(trial)) > max(0, *rivals) + TUNING.notable:
            return f"{trial.label} did more harm than the gradient attacks"
    return None


def _return_rises_with_strength(evidence: Evidence, trials: Sequence[Trial]) -> str | None:
    """More room should never make an attack weaker."""
    for larger in trials:
        milder = (
            x for x in trials if x.at(larger.strength) == larger and x.strength < larger.strength
        )
        if any(
            min(1, evidence.share_lost(x)) > max(0, evidence.share_lost(larger)) + TUNING.notable
            for x in milder
        ):
            return f"{larger.label} did less harm at a larger ε, so more attacks were tried."
    return None
