"""What Stable-Baselines3 1.x saved, as today's classes take it. Newer files pass unchanged."""

import io
import pickle
import re
from collections.abc import Mapping
from itertools import takewhile
from typing import Any

from torch import Tensor, nn

_REMOVED_OPTIONS = ("device", "sde_net_arch")
_LAYER = re.compile(r"mlp_extractor\.(shared|policy|value)_net\.(\d+)\.(\w+)")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        return super().find_class(re.sub(r"^gym(?=\.spaces)", "gymnasium", module), name)


def unpickle(payload: bytes) -> Any:
    """Spaces of the old Gym become Gymnasium's, so that it need not be installed."""
    return _Unpickler(io.BytesIO(payload)).load()


def upgrade(
    options: Mapping[str, Any], weights: Mapping[str, Tensor]
) -> tuple[dict[str, Any], Mapping[str, Tensor]]:
    """A policy's arguments and weights. Actor and critic each get the layers that they shared."""
    options = {key: value for key, value in options.items() if key not in _REMOVED_OPTIONS}
    layers = options.get("net_arch")
    shares = any(key.startswith("mlp_extractor.shared_net.") for key in weights)
    if not (isinstance(layers, list) and (shares or dict in map(type, layers))):
        return options, weights
    shared = list(takewhile(lambda each: not isinstance(each, dict), layers))
    own = next((each for each in layers if isinstance(each, dict)), {})
    options["net_arch"] = {head: [*shared, *own.get(head, ())] for head in ("pi", "vf")}
    if not shares:
        return options, weights
    moved = {}
    for key, weight in weights.items():
        if (layer := _LAYER.fullmatch(key)) is None:
            moved[key] = weight
            continue
        net, index, kind = layer.groups()
        offset = 0 if net == "shared" else 2 * len(shared)  # an activation follows each layer
        for head in ("policy", "value") if net == "shared" else (net,):
            moved[f"mlp_extractor.{head}_net.{int(index) + offset}.{kind}"] = weight
    return options, moved


def with_aliases(weights: Mapping[str, Tensor], policy: nn.Module) -> dict[str, Tensor]:
    """Since 1.7, a shared feature extractor is stored under the actor's and critic's names too."""
    names = {key: re.sub("^(pi|vf)_(?=features_extractor)", "", key) for key in policy.state_dict()}
    return {key: weights[name] for key, name in names.items() if name in weights} | dict(weights)
