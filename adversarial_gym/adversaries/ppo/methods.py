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


class _Blocks(Independent):
    def __init__(self, outputs: Tensor) -> None:
        super().__init__(Bernoulli(logits=outputs), 3)


class _Target(OneHotCategorical):
    def __init__(self, outputs: Tensor) -> None:
        super().__init__(logits=outputs)


class _Direction(Independent):
    def __init__(self, outputs: Tensor) -> None:
        super().__init__(Normal(outputs, 0.5), 1)


def _director_distribution(problem: AttackProblem) -> type[Distribution]:
    one_choice = isinstance(problem.codec.space, Discrete) and problem.codec.steps == 1
    return _Target if one_choice else _Direction


@dataclass(frozen=True)
class Method:
    product: type[TrainedAttack]
    make_actor: Callable[[AttackProblem], nn.Module]
    distribution: Callable[[AttackProblem], type[Distribution]]
    apply: Callable[[Tensor, Tensor, AttackContext], Tensor]
    learning_rate: float
    queries_per_step: int
    """The victim's own decision included."""


METHODS = {
    "optimal": Method(
        OptimalAttack,
        lambda problem: BlockActor(problem.layout.shape),
        lambda problem: _Blocks,
        lambda images, choice, context: apply_blocks(images, choice > 0, context),
        learning_rate=1e-3,
        queries_per_step=1,
    ),
    "pa-ad": Method(
        PAADAttack,
        lambda problem: Director(problem.layout.shape, problem.codec.size),
        _director_distribution,
        follow,
        learning_rate=1e-3,
        queries_per_step=2,
    ),
}
