"""Attacks that were trained before the audit, standing in for its own training."""

import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

from adversarial_gym.attacks.trained import TrainedAttack
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.layout import ImageLayout
from adversarial_gym.evaluation.audits.jobs import Context
from adversarial_gym.wrappers.resolve import AttackLike, load_attack


def load_given(sources: Sequence[AttackLike], image: ImageLayout) -> dict[str, TrainedAttack]:
    if not isinstance(sources, list | tuple):
        raise UsageError(f"trained must be a list, such as [{sources!r}].")
    given: dict[str, TrainedAttack] = {}
    for source in sources:
        if not isinstance(attack := load_attack(source), TrainedAttack):
            raise UsageError(f"{source!r} is not a trained attack. Name it in attacks instead.")
        if attack.kind in given:
            raise UsageError(f"An audit takes one trained {attack.kind} attack, and got two.")
        attack.check(image.shape)
        given[attack.kind] = attack
    return given


def describe_given(attack: TrainedAttack) -> dict[str, Any]:
    """For the settings, which a resumed audit must match."""
    digest = hashlib.sha256()
    for weight in attack._network.state_dict().values():
        digest.update(weight.cpu().numpy().tobytes())
    return {
        "epsilon": attack.epsilon,
        "victim": attack.training.get("victim"),
        "weights": digest.hexdigest()[:16],
    }


def store_given(context: Context, given: Mapping[str, TrainedAttack]) -> None:
    for kind, attack in given.items():
        job = context.plan.training(kind, attack.epsilon)
        assert job is not None
        if not context.is_saved(job):
            context.adopt(job, attack)
