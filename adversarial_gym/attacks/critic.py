"""Critic-Based (Pattanaik et al., 2018): minimise Q(s, π(s')) with the victim's own critic."""

from dataclasses import dataclass

import torch
from torch import Tensor

from adversarial_gym.attacks.attack import PerStep
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import as_executed, spread
from adversarial_gym.attacks.search import reach_target, sign_ascent
from adversarial_gym.spaces.target import Target
from adversarial_gym.victims.access import Access


@dataclass(frozen=True)
class CriticBased(PerStep):
    needs = Access.GRADIENTS | Access.CRITIC
    queries: int = 20
    target: Target | None = None

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        def harm(actions: Tensor) -> Tensor:
            return -context.critic(as_executed(actions))

        if self.target is not None:  # a forced discrete action leaves the critic no choice
            preference = None if context.discrete else harm
            return reach_target(images, context, self.target, self.queries, preference)
        if context.actions.continuous:
            return sign_ascent(images, context, harm, self.queries)
        if not context.discrete:
            soften = context.actions.soften
            return sign_ascent(images, context, lambda x: harm(soften(x)), self.queries)
        clean = context.network(images).detach()
        one_hots = torch.eye(clean.shape[1]).to(clean)
        values = torch.stack([context.critic(row.expand_as(clean)) for row in one_hots], 1)

        def expected_regret(outputs: Tensor) -> Tensor:
            return context.actions.total(_regret_odds, None, outputs, clean, values)

        return sign_ascent(images, context, expected_regret, self.queries - 1)


def _regret_odds(scores: Tensor, clean: Tensor, values: Tensor) -> Tensor:
    """As log-odds, which order policies the same way and never saturate."""
    regret = (values.amax(1, keepdim=True) - values) / (4 * spread(values))
    logits, regret = scores / spread(clean), regret.clamp(1e-4, 1 - 1e-4)
    return (logits + regret.log()).logsumexp(1) - (logits + (-regret).log1p()).logsumexp(1)
