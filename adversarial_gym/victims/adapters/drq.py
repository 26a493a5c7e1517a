"""The state dicts of DrQ and DrQ-v2, as their authors' code names them, as victims."""

import os
import pickle
import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.runtime.devices import mixed_precision, resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.victims.adapters.module import victim_from_module
from adversarial_gym.victims.victim import Victim

StateDict = Mapping[str, Tensor]
_SAFE = (
    *("collections.OrderedDict", "collections.defaultdict", "builtins.dict", "__builtin__.dict"),
    *("torch._utils._rebuild_tensor_v2", "torch._utils._rebuild_parameter"),
)


@dataclass(frozen=True)
class _Names:
    """Where each part sits. The critic's convolutions are the actor's, in both versions."""

    convolutions: str
    projection: str
    actor: str


_V1 = _Names("encoder.convs", "encoder.head", "trunk")
_V2 = _Names("convnet", "trunk", "policy")


def victim_from_drq(
    actor: Any,
    *,
    encoder: StateDict | None = None,
    critic: StateDict | None = None,
    device: str = "cpu",
) -> Victim:
    """A DrQ agent from `agent.actor.state_dict()`; DrQ-v2 also needs its `encoder`'s.

    In their place, pass the agent itself or the path of DrQ-v2's `snapshot.pt`, which is read
    without its code.

    It takes uint8 stacks with channels first, and gives the mean action, in [-1, 1]. The
    `critic`'s state dict unlocks the `critic` attack.
    """
    if isinstance(actor, str | os.PathLike):
        actor = _read_snapshot(actor)
    agent = actor.get("agent") if isinstance(actor, Mapping) else actor
    if hasattr(agent, "actor"):
        parts = (getattr(agent, name, None) for name in ("actor", "encoder", "critic"))
        actor, encoder, critic = (part and part.state_dict() for part in parts)
    if not all(isinstance(part, Mapping) for part in (actor, encoder or {}, critic or {})):
        raise UsageError("Pass state dicts, such as agent.actor.state_dict().")
    names = _V2 if "policy.0.weight" in actor else _V1
    if names is _V2 and encoder is None:
        raise UsageError("This is a DrQ-v2 actor: also pass encoder=agent.encoder.state_dict().")
    network = _DrQ({**actor, **(encoder or {})}, critic, names).to(resolve_device(device))
    value = None if critic is None else network.value
    victim = victim_from_module(network.eval(), "actions", critic=value)
    victim.name = "DrQ-v2" if names is _V2 else "DrQ"
    return victim


class _Inert(nn.Module):
    """Stands for any class or function that a snapshot names."""

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__()

    def forward(self, *arguments: Any) -> "_Inert":
        return self

    def __setstate__(self, state: Any) -> None:
        super().__init__()
        self.__dict__.update(state if isinstance(state, dict) else {})


class _Snapshot(pickle.Unpickler):
    """Builds tensors and containers, and runs nothing else."""

    def find_class(self, module: str, name: str) -> Any:
        if f"{module}.{name}" in _SAFE:
            return super().find_class(module, name)
        return _Inert


def _read_snapshot(path: Any) -> Any:
    reader = SimpleNamespace(__name__="snapshot", Unpickler=_Snapshot)
    try:
        return torch.load(path, "cpu", pickle_module=reader, weights_only=False)
    except Exception as error:
        raise UsageError(f"Cannot read {path} as a DrQ-v2 snapshot: {error}") from error


class _DrQ(nn.Module):
    """Takes pixels from 0 to 255. Its weights are rearranged, to spare passes over the images."""

    def __init__(self, actor: StateDict, critic: StateDict | None, names: _Names) -> None:
        super().__init__()
        self.first_version = names is _V1
        self.convolutions = _layers(actor, names.convolutions).to(memory_format=torch.channels_last)
        kernel, offset = self.convolutions[0]
        if not self.first_version:  # it centres its images, and pads nothing
            offset -= kernel.sum((1, 2, 3)) / 2
        kernel /= 255
        self.projection, self.actor = self._projection(actor, names), _layers(actor, names.actor)
        if critic is not None:
            self.critic_projection = self._projection(critic, names)
            self.critics = nn.ModuleList(_layers(critic, name) for name in ("Q1", "Q2"))

    def forward(self, images: Tensor) -> Tensor:
        outputs = _mlp(self.actor, self._features(images, self.projection))
        means = outputs.chunk(2, 1)[0] if self.first_version else outputs  # the rest is the spread
        return means.tanh()

    def value(self, images: Tensor, actions: Tensor) -> Tensor:
        joint = torch.cat([self._features(images, self.critic_projection), actions], 1)
        return torch.cat([_mlp(critic, joint) for critic in self.critics], 1).amin(1)

    def _projection(self, weights: StateDict, names: _Names) -> Any:
        """One that reads the feature maps with their channels last."""
        layers, channels = _layers(weights, names.projection), len(self.convolutions[-1][0])
        matrix = layers[0][0]
        matrix.copy_(matrix.unflatten(1, (channels, -1)).mT.flatten(1).clone())
        return layers

    def _features(self, images: Tensor, projection: Any) -> Tensor:
        maps = images.contiguous(memory_format=torch.channels_last)
        # Only a search's convolutions: in bfloat16, a saturated tanh would lose its gradient.
        searching = images.requires_grad and images.is_cpu
        with mixed_precision(images.device) if searching else nullcontext():
            for index, (kernel, offset) in enumerate(self.convolutions):
                maps = F.conv2d(maps, kernel, offset, stride=1 if index else 2).relu_()
        linear, (weight, bias) = projection
        features = F.linear(maps.permute(0, 2, 3, 1).flatten(1).float(), *linear)
        return F.layer_norm(features, weight.shape, weight, bias).tanh()


def _mlp(layers: Any, inputs: Tensor) -> Tensor:
    for index, layer in enumerate(layers):
        inputs = F.linear(inputs.relu() if index else inputs, *layer)
    return inputs


def _layers(weights: StateDict, prefix: str) -> Any:
    """The (weight, bias) of each numbered layer under `prefix`, in order, as frozen copies."""
    pattern = re.compile(rf"{re.escape(prefix)}\.(\d+)\.bias")
    numbers = sorted(int(match[1]) for key in weights if (match := pattern.fullmatch(key)))
    keys = [[f"{prefix}.{number}.{part}" for part in ("weight", "bias")] for number in numbers]
    if not keys or any(weight not in weights for weight, _ in keys):
        raise UsageError(
            f"This is not a DrQ or DrQ-v2 state dict: it has no layers under {prefix!r}. "
            f"Its keys begin {list(weights)[:3]}."
        )
    layers = (
        nn.ParameterList(weights[key].detach().float().clone() for key in pair) for pair in keys
    )
    return nn.ModuleList(layers).requires_grad_(False)
