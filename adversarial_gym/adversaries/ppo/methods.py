"""What OPTIMAL and PA-AD each choose, and how a choice becomes pixels."""

from collections.abc import Callable
from dataclasses import dataclass

from gymnasium.spaces import Discrete
from torch import Tensor, nn
from torch.distributions import Bernoulli, Distribution, Independent, Normal, OneHotCategorical

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.optimal import BlockActor, OptimalAttack, apply_blocks
from adversarial_gym.attacks.pa_ad import Director, PAADAttack, follow
from adversarial_gym.attacks.trained import TrainedAttack

Actor = tuple[nn.Module, Callable[[Tensor], Distribution]]
"""A network, and the distribution over its choices that its outputs stand for."""


def _blocks(outputs: Tensor) -> Distribution:
    return Independent(Bernoulli(logits=outputs), 3)


def _target(outputs: Tensor) -> Distribution:
    return OneHotCategorical(logits=outputs)


def _direction(outputs: Tensor) -> Distribution:
    return Independent(Normal(outputs, 0.5), 1)


def _block_actor(problem: AttackProblem) -> Actor:
    return BlockActor(problem.layout.shape), _blocks


def _director(problem: AttackProblem) -> Actor:
    one_choice = isinstance(problem.codec.space, Discrete) and problem.codec.steps == 1
    return Director(problem.layout.shape, problem.codec.size), _target if one_choice else _direction


@dataclass(frozen=True)
class Method:
    product: type[TrainedAttack]
    make_actor: Callable[[AttackProblem], Actor]
    apply: Callable[[Tensor, Tensor, AttackContext], Tensor]
    queries_per_step: int
    """The victim's own decision included."""


METHODS = {
    "optimal": Method(OptimalAttack, _block_actor, apply_blocks, queries_per_step=1),
    "pa-ad": Method(PAADAttack, _director, follow, queries_per_step=2),
}
