"""A trained generator as an attack. It makes no victim queries."""

from collections.abc import Mapping
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks.generator import Generator
from adversarial_gym.core.attack import Attack, AttackContext
from adversarial_gym.core.checkpoint import (
    PathLike,
    blame_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from adversarial_gym.core.errors import UsageError


class SEBAAttack(Attack):
    """`training` records how it was made: settings, spaces, seed and the queries spent."""

    kind: ClassVar[str] = "seba"

    def __init__(self, generator: Generator, epsilon: float, training: Mapping[str, Any]) -> None:
        # Rounded as a checkpoint stores it, so that saving changes no delivered pixel.
        self._generator = generator.half().float().eval().requires_grad_(False)
        self.epsilon = epsilon
        self.training = dict(training)

    def check(self, image_shape: tuple[int, int, int]) -> None:
        trained = self._generator.image_shape[0]
        if image_shape[0] != trained:
            raise UsageError(
                f"This generator was trained on {trained} channels (frames times colours), and "
                f"the env's images have {image_shape[0]}. Stack frames to match, check layout=, "
                "or train a generator for this env."
            )

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        generator, size = self._generator, images.shape[-2:]
        if generator.mean_image.device != images.device:
            generator.to(images.device)
        if size == generator.image_shape[1:]:
            return images.add(generator(images), alpha=context.epsilon)
        resized = F.interpolate(images, generator.image_shape[1:], mode="bilinear", antialias=True)
        # Nearest neighbours keep the full amplitude, which interpolation would average away.
        change = F.interpolate(generator(resized), size, mode="nearest-exact")
        return images.add(change, alpha=context.epsilon)

    def save(self, folder: PathLike) -> None:
        generator = self._generator
        details = {
            "epsilon": self.epsilon,
            "network": {"image_shape": generator.image_shape, "width": generator.width},
            "training": self.training,
        }
        weights = {name: tensor.half() for name, tensor in generator.state_dict().items()}
        save_checkpoint(folder, self.kind, details, weights)

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        manifest, weights = load_checkpoint(folder, cls.kind)
        with blame_checkpoint(folder), torch.random.fork_rng(devices=[]):
            generator = Generator(**manifest["network"])
            generator.load_state_dict(weights)
            return cls(generator, manifest["epsilon"], manifest["training"])
