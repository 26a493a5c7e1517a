"""The state dicts of DrQ and DrQ-v2, as their authors' code names them, as victims."""

import os
import pickle
import re
from collections.abc import Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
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
_Layers = list[Any]
_PARTS = ("actor", "encoder", "critic")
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

    In their place, pass the agent itself, one state dict with them under `actor.` and `encoder.`,
    or the path of such a dict or of DrQ-v2's `snapshot.pt`, which is read without its code.

    It takes uint8 stacks with channels first, and gives the mean action, in [-1, 1]. The
    `critic`'s state dict unlocks the `critic` attack.
    """
    source = Path(actor).resolve() if isinstance(actor, str | os.PathLike) else None
    actor = actor if source is None else _read_snapshot(actor)
    agent = actor.get("agent") if isinstance(actor, Mapping) else actor
    if hasattr(agent, "actor"):
        parts = (getattr(agent, name, None) for name in _PARTS)
        actor, encoder, critic = (part and part.state_dict() for part in parts)
    elif isinstance(actor, Mapping) and _part(actor, "actor"):
        actor, encoder, critic = (_part(actor, name) for name in _PARTS)
    if not all(isinstance(part, Mapping) for part in (actor, encoder or {}, critic or {})):
        raise UsageError("Pass state dicts, such as agent.actor.state_dict().")
    names = _V2 if "policy.0.weight" in actor else _V1
    if names is _V2 and encoder is None:
        raise UsageError("This is a DrQ-v2 actor: also pass encoder=agent.encoder.state_dict().")
    place: Any = {"device": resolve_device(device), "memory_format": torch.channels_last}
    network = _DrQ(actor, encoder if encoder and names is _V2 else {}, names).to(**place)
    value = None
    if critic is not None:
        held = _holding(critic).to(**place)
        value = partial(network.value, [_layers(held, x) for x in (names.projection, "Q1", "Q2")])
    victim = victim_from_module(network.eval(), "actions", critic=value)
    victim.name, victim.source = "DrQ-v2" if names is _V2 else "DrQ", source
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
    """Takes pixels from 0 to 255. Its `actor` and `encoder` hold the given state dicts."""

    def __init__(self, actor: StateDict, encoder: StateDict, names: _Names) -> None:
        super().__init__()
        self.first_version = names is _V1
        self.actor, self.encoder = _holding(actor), _holding(encoder)
        self._convolutions = _layers(self.encoder if encoder else self.actor, names.convolutions)
        self._projection = _layers(self.actor, names.projection)
        self._head = _layers(self.actor, names.actor)

    def forward(self, images: Tensor) -> Tensor:
        outputs = _mlp(self._head, self._features(images, self._projection))
        means = outputs.chunk(2, 1)[0] if self.first_version else outputs  # the rest is the spread
        return means.tanh()

    def value(self, critic: Sequence[_Layers], images: Tensor, actions: Tensor) -> Tensor:
        projection, *heads = critic
        joint = torch.cat([self._features(images, projection), actions], 1)
        return torch.cat([_mlp(head, joint) for head in heads], 1).amin(1)

    def _features(self, images: Tensor, projection: _Layers) -> Tensor:
        first, *others = self._convolutions
        # Scaling the kernel spares a pass over the images. DrQ-v2 centres them, and pads nothing.
        offset = first.bias if self.first_version else first.bias - first.weight.sum((1, 2, 3)) / 2
        maps, kernel = images.contiguous(memory_format=torch.channels_last), first.weight / 255
        # Only a search's convolutions: in bfloat16, a saturated tanh would lose its gradient.
        searching = images.requires_grad and images.is_cpu
        with mixed_precision(images.device) if searching else nullcontext():
            maps = F.conv2d(maps, kernel, offset, stride=2).relu_()
            for layer in others:
                maps = F.conv2d(maps, layer.weight, layer.bias).relu_()
        linear, norm = projection
        features = F.linear(
            _ChannelsFirst.apply(maps).flatten(1).float(), linear.weight, linear.bias
        )
        return F.layer_norm(features, norm.weight.shape, norm.weight, norm.bias).tanh()


class _ChannelsFirst(torch.autograd.Function):
    """As `contiguous`, whose gradient would stay channels first and slow every layer before it."""

    @staticmethod
    def forward(context: Any, maps: Tensor) -> Tensor:
        return maps.contiguous()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        return gradient.contiguous(memory_format=torch.channels_last)


def _mlp(layers: _Layers, inputs: Tensor) -> Tensor:
    for index, layer in enumerate(layers):
        inputs = F.linear(inputs.relu() if index else inputs, layer.weight, layer.bias)
    return inputs


def _holding(weights: StateDict) -> nn.Module:
    """A module with frozen copies of them, under the same names."""
    root = nn.Module()
    for name, weight in weights.items():
        (*path, own_name), node = name.split("."), root
        for part in path:
            if not hasattr(node, part):
                node.add_module(part, nn.Module())
            node = node.get_submodule(part)
        node.register_parameter(own_name, nn.Parameter(weight.detach().float().clone(), False))
    return root


def _layers(holder: nn.Module, prefix: str) -> _Layers:
    """The numbered layers under `prefix`, in order."""
    keys, pattern = list(holder.state_dict()), re.compile(rf"{re.escape(prefix)}\.(\d+)\.bias")
    numbers = sorted(int(match[1]) for key in keys if (match := pattern.fullmatch(key)))
    if not numbers or any(f"{prefix}.{number}.weight" not in keys for number in numbers):
        raise UsageError(
            f"This is not a DrQ or DrQ-v2 state dict: it has no layers under {prefix!r}. "
            f"Its keys begin {keys[:3]}. Load any other into its own module, and pass "
            "victim_from_module(module, ...)."
        )
    return [holder.get_submodule(f"{prefix}.{number}") for number in numbers]


def _part(weights: StateDict, name: str) -> StateDict | None:
    found = {key.partition(".")[2]: x for key, x in weights.items() if key.startswith(f"{name}.")}
    return found or None
