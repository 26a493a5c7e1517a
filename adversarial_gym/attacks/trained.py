"""What every trained attack shares: one network, a checkpoint, and any image size."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.attacks.attack import BuiltIn
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    load_checkpoint,
    save_checkpoint,
)


class TrainedAttack(BuiltIn):
    """`training` records how it was made: settings, spaces, seed and what was spent."""

    kind: ClassVar[str]
    _network_class: ClassVar[Callable[..., nn.Module]]
    """Its instances keep their constructor's `arguments`, and a `mean_image`."""

    def __init__(self, network: nn.Module, epsilon: float, training: Mapping[str, Any]) -> None:
        # Rounded as a checkpoint stores it, so that saving changes no delivered pixel.
        self._network: Any = network.half().float().eval().requires_grad_(False)
        self.epsilon = epsilon
        self.training = dict(training)

    def check(self, image_shape: tuple[int, int, int]) -> None:
        trained = len(self._network.mean_image)
        if image_shape[0] != trained:
            raise UsageError(
                f"This attack was trained on {trained} channels (frames times colours), and "
                f"the env's images have {image_shape[0]}. Stack frames to match, check layout=, "
                "or train an attack for this env."
            )

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A checkpoint's details and weights."""
        network = self._network
        details = {"epsilon": self.epsilon, "network": network.arguments, "training": self.training}
        return details, {name: each.half().cpu() for name, each in network.state_dict().items()}

    @classmethod
    def of_stored(cls, details: Mapping[str, Any], weights: Mapping[str, Tensor]) -> Self:
        """The inverse of `stored`."""
        # Gradients pass through a clone's weights, so they cannot be inference tensors.
        with torch.inference_mode(False), torch.random.fork_rng(devices=[]):
            network = cls._network_class(**details["network"])
            network.load_state_dict(weights)
            return cls(network, details["epsilon"], details["training"])

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint that `load_attack` and every wrapper open."""
        save_checkpoint(folder, self.kind, *self.stored())

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """From a checkpoint of this class's `kind`."""
        manifest, weights = load_checkpoint(folder, cls.kind)
        with blame_checkpoint(folder):
            return cls.of_stored(manifest, weights)

    def _network_on(self, device: torch.device) -> Any:
        if self._network.mean_image.device != device:
            self._network.to(device)
        return self._network

    def _outputs(self, images: Tensor) -> Tensor:
        """The network's outputs, with the images resized to what it was trained on."""
        size = self._network.mean_image.shape[1:]
        if images.shape[2:] != size:
            images = F.interpolate(images, size, mode="bilinear", antialias=True)
        return self._network_on(images.device)(images)

    def __repr__(self) -> str:
        return f"{type(self).__name__}(epsilon={self.epsilon * 255:.3g}/255)"
