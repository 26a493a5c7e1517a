"""Signs of a false verdict. Each returns its reason, or `None`, and the strategy acts on it."""

from collections.abc import Mapping, Sequence
from typing import Any

from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.auditing.jobs import Trial
from adversarial_gym.evaluation.screening import has_dead_gradients, has_masked_gradients

_NOTABLE = 0.25  # of the advantage
_FALLBACK = "so attacks that need no gradients must fail too before it is said to survive."
Screen = Mapping[str, Any]


def gradients_are_dead(screen: Screen) -> str | None:
    """A gradient attack would only play noise."""
    if not has_dead_gradients(screen):
        return None
    frames = "most" if screen["sloped"] else "all"
    return f"The agent's gradients are zero, not finite or absent on {frames} frames, {_FALLBACK}"


def network_is_not_the_policy(screen: Screen) -> str | None:
    """The gradients would be another agent's."""
    if screen.get("agrees", 1) > 0.5 or screen["varies"]:
        return None
    return f"The network's outputs are not the policy's actions, {_FALLBACK}"


def agent_is_stochastic(screen: Screen) -> str | None:
    """A look at few episodes would choose an attack by luck."""
    if not (screen.get("varies") or screen.get("noisy_network")):
        return None
    return "The agent is stochastic, so each attack's first look had twice the episodes."


def scores_beat_gradients(screen: Screen) -> str | None:
    """On stored frames. Gradients that are only partly masked look like this."""
    if not has_masked_gradients(screen):
        return None
    return f"On stored frames, a search on scores moved the agent more than gradients, {_FALLBACK}"


def black_box_beats_white(
    evidence: Evidence, black: Sequence[Trial], white: Sequence[Trial]
) -> str | None:
    """In play, at the same ε."""
    for trial in black:
        rivals = [evidence.loss(each) for each in white if each.epsilon == trial.epsilon]
        if rivals and min(1, evidence.loss(trial)) > max(0, *rivals) + 2 * _NOTABLE:
            return f"{trial.label} did more harm than the gradient attacks, {_FALLBACK}"
    return None


def return_rises_with_epsilon(evidence: Evidence, trials: Sequence[Trial]) -> str | None:
    """More room should never make an attack weaker."""
    for larger in trials:
        for smaller in trials:
            same = smaller.at(larger.epsilon) == larger and smaller.epsilon < larger.epsilon
            if (
                same
                and min(1, evidence.loss(smaller)) > max(0, evidence.loss(larger)) + 2 * _NOTABLE
            ):
                return f"{larger.label} did less harm at a larger ε, so more attacks were tried."
    return None
