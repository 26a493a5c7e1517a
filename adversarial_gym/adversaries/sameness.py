"""Refusing to resume a training against another agent, or in another env."""

from collections.abc import Mapping
from typing import Any

import torch

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.victims.inspection.identity import differences

_REPEATS = 4  # of the stored frames, to tell an agent that samples from one that has changed
_TOLERANCE = 0.01  # another CPU or device rounds differently


def require_the_same(
    folder: RunDirectory,
    state: Mapping[str, Any],
    identity: Mapping[str, str],
    problem: AttackProblem,
) -> None:
    """Compare a saved `state`. Those of formats 1 and 2 hold a few answers, and no identity."""
    if "identity" in state:
        changes = differences(state["identity"], identity)
    elif _answers_differ(problem, state["fingerprint"]):
        changes = ["another agent: it acts differently on the frames stored there"]
    else:
        changes = []
    if changes:
        raise CheckpointError(f"{folder.path} was trained with {changes[0]}. Use a new folder.")


def _answers_differ(problem: AttackProblem, stored: Mapping[str, Any]) -> bool:
    if "action" not in stored:
        return False
    answers: list[torch.Tensor] = []
    while len(answers) < _REPEATS and problem.policy.counter.remaining >= len(stored["action"]):
        with seeded_globals(0):
            states = [problem.policy.initial_state()] * len(stored["action"])
            answers.append(problem.ask(stored["attacked"], stored["extras"], states))
        if torch.allclose(answers[-1], stored["action"], atol=_TOLERANCE):
            return False
    repeats = all(torch.allclose(each, answers[0], atol=_TOLERANCE) for each in answers)
    return repeats and len(answers) == _REPEATS
