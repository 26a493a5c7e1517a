"""All that another process needs to play the same episodes."""

from dataclasses import dataclass
from typing import Any

from adversarial_gym.playing.factories import Factory
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import ImageLayout, find_layout
from adversarial_gym.threats.natural.scene import Scene
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.victim import Victim

PLACEMENT = ("layout", "key", "pixel_range", "device")


@dataclass(frozen=True)
class Testbed:
    """A user's env and agent, the images that may change, and the device that attacks them."""

    factory: Factory
    victim: Victim
    layout: str | None = None
    key: ImageKey = None
    pixel_range: PixelRange = None
    device: str = "cpu"
    max_steps: int | None = None
    batch: int | None = None
    scene: Any = None
    pictures: Any = None

    def __post_init__(self) -> None:
        if self.max_steps is not None:
            require_count(1, max_steps=self.max_steps)

    @property
    def placement(self) -> dict[str, Any]:
        """As the wrappers and the trainers take it."""
        return {name: getattr(self, name) for name in PLACEMENT}

    def image(self, env: Any) -> ImageLayout:
        """Where those images are in the observations of an env, or of `Envs`."""
        return find_layout(env.observation_space, self.layout, self.key, self.pixel_range)

    def threat(self, kind: type[Threat], envs: Any) -> Threat:
        """A threat to those images, and to the scene of `Envs` that have been reset."""
        if self.scene is not None:
            if kind is not Natural or envs.single() is None:
                raise UsageError('scene= is for threat="natural", on envs that are not batched.')
            Scene(envs.single(), self.scene).given_model()
        image = self.image(envs)
        return Natural(image, self.scene, self.pictures) if kind is Natural else kind(image)
