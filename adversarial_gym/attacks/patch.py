"""An adversarial patch (Brown et al., 2017): one still picture at one place."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self

import torch
from PIL import Image
from torch import Tensor

from adversarial_gym.attacks.attack import BuiltIn
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    load_checkpoint,
    save_checkpoint,
    write_atomically,
)
from adversarial_gym.threats.patch import Patch, Place, Surface
from adversarial_gym.threats.threat import Threat, percent

PATCH_CONTROLS = ("grey-patch", "random-patch")
PICTURE = "patch.png"


class PatchAttack(BuiltIn):
    """What `train_patch` returns. It makes no queries, and takes no `epsilon`.

    Attributes:
        picture: Its pixels, as `(colours, height, width)` bytes.
        place: Its `top`, `left`, `height` and `width`, and the cameras of its `surface`.
        area: The share of the image that it was allowed.
        training: How it was made, and how it and its controls did on fresh episodes.
    """

    kind = "patch"

    def __init__(
        self, picture: Tensor, place: Place, area: float, training: Mapping[str, Any] | None = None
    ) -> None:
        self.picture, self.place, self.training = picture, place, dict(training or {})
        self.area = self.epsilon = area

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        planes, colours = self.place.surface.planes(context.layout)
        ys, xs = self.place.box
        images[:, planes.tolist(), ys, xs] = (self.picture[colours] / 255).to(images.device)
        return images

    def confine(self, threat: Threat) -> Threat:
        return Patch(threat.layout, self.place)

    def control(self, name: str) -> "PatchAttack":
        """An untrained patch of the same size in the same place.

        Args:
            name: `"grey-patch"` or `"random-patch"`.
        """
        require_choice(PATCH_CONTROLS, name=name)
        picture = torch.full_like(self.picture, 128)
        if name == "random-patch":
            picture.random_(256, generator=torch.Generator().manual_seed(0))
        return PatchAttack(picture, self.place, self.area)

    def stored(self) -> tuple[dict[str, Any], dict[str, Tensor]]:
        """A checkpoint's details and tensors."""
        place = self.place._asdict() | {"surface": self.place.surface._asdict()}
        details = {"area": self.area, "place": place, "training": self.training}
        return details, {"picture": self.picture}

    @classmethod
    def of_stored(cls, details: Mapping[str, Any], tensors: Mapping[str, Tensor]) -> Self:
        """The inverse of `stored`."""
        surface = Surface(**details["place"]["surface"])
        surface = surface._replace(cameras=tuple(surface.cameras))
        place = Place(**details["place"] | {"surface": surface})
        picture = tensors["picture"].view(surface.colours, place.height, place.width)
        return cls(picture, place, details["area"], details["training"])

    def save(self, folder: PathLike) -> None:
        """Write a checkpoint that `load_attack` and every wrapper open, and `patch.png` in it."""
        save_checkpoint(folder, self.kind, *self.stored())
        pixels = self.picture.permute(1, 2, 0).squeeze(2).numpy()
        Image.fromarray(pixels).save(png := io.BytesIO(), "png")
        write_atomically(Path(folder, PICTURE), png.getvalue())

    @classmethod
    def load(cls, folder: PathLike) -> Self:
        """The inverse of `save`."""
        manifest, tensors = load_checkpoint(folder, cls.kind)
        with blame_checkpoint(folder):
            return cls.of_stored(manifest, tensors)

    def __repr__(self) -> str:
        _, top, left, height, width = self.place
        return f"PatchAttack({percent(self.area)}: {height}x{width} at row {top}, column {left})"
