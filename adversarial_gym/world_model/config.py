"""The size of a world model, and how long it trains."""

from dataclasses import dataclass
from typing import Any

from adversarial_gym.runtime.arguments import apply_preset, build_settings, check_settings
from adversarial_gym.runtime.errors import UsageError

DIGITS = 3
"""A token is this many digits in base `levels`. A keypoint's are its x, y and strength."""


@dataclass(frozen=True, kw_only=True)
class WorldModelConfig:
    """The defaults train on a CPU. docs/world-model.md explains each field."""

    tokens: int = 10
    keypoints: int = 0
    levels: int = 256
    channels: int = 32
    layers: int = 3
    heads: int = 4
    width: int = 128
    context: int = 4
    parallel: bool = True
    tokenizer_updates: int = 7_000
    transformer_updates: int = 4_000
    batch_size: int = 32
    learning_rate: float = 0.01

    def __post_init__(self) -> None:
        check_settings(self, may_be_zero=("keypoints",))
        if self.keypoints > self.tokens or self.levels < 2 or self.width % self.heads:
            raise UsageError(
                "A world model needs keypoints <= tokens, levels >= 2 and a width that its heads "
                f"divide, unlike {self}."
            )

    @classmethod
    def preset(cls, name: str, **changes: Any) -> "WorldModelConfig":
        """`"default"`, `"sprites"` for small moving objects, or `"iris"`, its size, for a GPU.

        Examples:
            >>> iris = WorldModelConfig.preset("iris")
            >>> iris.tokens, iris.levels**DIGITS, iris.layers, iris.heads, iris.width
            (16, 512, 10, 4, 256)
        """
        return build_settings(cls, apply_preset(_PRESETS, name, **changes))


_PRESETS: dict[str, dict[str, Any]] = {
    "default": {},
    "sprites": {"tokens": 12, "keypoints": 10, "tokenizer_updates": 4_000},
    "iris": {
        "tokens": 16,
        "levels": 8,
        "channels": 64,
        "layers": 10,
        "heads": 4,
        "width": 256,
        "context": 20,
        "parallel": False,
        "tokenizer_updates": 200_000,
        "transformer_updates": 200_000,
        "batch_size": 64,
        "learning_rate": 0.003,
    },
}
