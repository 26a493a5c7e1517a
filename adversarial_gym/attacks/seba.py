"""A trained generator as an attack. It makes no victim queries."""

from torch import Tensor

from adversarial_gym.attacks.generator import Generator
from adversarial_gym.attacks.trained import TrainedAttack, stretch
from adversarial_gym.core.attack import AttackContext


class SEBAAttack(TrainedAttack):
    kind = "seba"
    _network_class = Generator

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        return stretch(self._outputs(images), images).mul_(context.epsilon).add_(images)
