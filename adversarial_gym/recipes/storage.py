"""Saving victims, and loading them as `Victim`s with every kind of access."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym import zoo
from adversarial_gym.hardening.proof import Proof
from adversarial_gym.hardening.student import Student
from adversarial_gym.hardening.victim import ARCHITECTURE, HardenedVictim
from adversarial_gym.recipes.networks import DrQNetwork, RainbowNetwork
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    is_checkpoint,
    load_checkpoint,
    read_manifest,
    save_checkpoint,
)
from adversarial_gym.spaces.batches import to_tensors
from adversarial_gym.spaces.descriptions import EnvSpaces
from adversarial_gym.victims.victim import Victim

KIND = "victim"
Network = DrQNetwork | RainbowNetwork
_ARCHITECTURES: dict[str, type[Network]] = {"drq": DrQNetwork, "rainbow": RainbowNetwork}


def save_victim(
    network: Network, spaces: EnvSpaces, folder: PathLike, training: Mapping[str, Any]
) -> None:
    """In float16. `training` records how it was made."""
    (architecture,) = (name for name, kind in _ARCHITECTURES.items() if type(network) is kind)
    details = {
        "architecture": architecture,
        "network": network.arguments,
        "interface": spaces.description,
        "training": training,
    }
    weights = {name: tensor.half() for name, tensor in network.state_dict().items()}
    save_checkpoint(folder, KIND, details, weights)


def load_network(source: PathLike) -> tuple[Network, EnvSpaces]:
    """From a shipped name or a folder."""
    folder = zoo.locate(source, "victim")
    manifest, weights = load_checkpoint(folder, KIND)
    if manifest.get("architecture") == ARCHITECTURE:
        raise UsageError(
            f"{source} is a hardened student, and this needs DrQ's or Rainbow's network."
        )
    with blame_checkpoint(folder), torch.random.fork_rng(devices=[]):
        network = _ARCHITECTURES[manifest["architecture"]](**manifest["network"])
        network.load_state_dict(weights)
        return network, EnvSpaces(manifest["interface"])


@torch.inference_mode(False)
def load_victim(source: PathLike, device: str | torch.device = "cpu") -> Victim:
    """Open a shipped agent, or one that was trained or hardened here.

    Args:
        source: The shipped agent's name, or the other's folder.
        device: Where it runs.

    Examples:
        >>> victim = load_victim("cheetah-run")
        >>> victim(np.zeros((9, 84, 84), np.uint8)).shape
        (6,)
    """
    folder = zoo.locate(source, "victim")
    if (folder / "proof.json").is_file() and not is_checkpoint(folder):
        raise UsageError(
            f"{source} holds your own network, in the form that it came in. Open it as you did the "
            "original: pass an SB3 or a LeRobot folder itself as the agent, or load state_dict.pt "
            "into your module."
        )
    if read_manifest(folder, KIND).get("architecture") == ARCHITECTURE:
        return _load_hardened(folder, str(source), resolve_device(device))
    network, spaces = load_network(source)
    victim = as_network_victim(network.to(resolve_device(device)), spaces, str(source))
    victim.source = folder.resolve()
    return victim


def as_network_victim(network: Network, spaces: EnvSpaces, name: str) -> Victim:
    """Freezes the network, and gives every kind of access to it."""
    network.eval().requires_grad_(False)
    device, layout, codec = next(network.parameters()).device, spaces.layout, spaces.codec

    def images(batch: Any) -> Tensor:
        return spaces.images(batch, name).to(device)

    def outputs(batch: Any) -> Tensor:
        raw = network(images(batch))
        return raw if codec.discrete else codec.scale(raw)

    def answer(observations: Any) -> np.ndarray:
        pixels = to_tensors(layout.entry(observations))
        return outputs(layout.replace(observations, pixels)).cpu().numpy()

    def choose(observations: Any) -> np.ndarray:
        return answer(observations).argmax(1) + codec.space.start

    def value(batch: Any, actions: Tensor) -> Tensor:
        assert isinstance(network, DrQNetwork)
        return network.critics(
            network.features(images(batch)), codec.encode(actions).to(device)
        ).amin(1)

    shared: Any = {"batched": True, "network": outputs, "name": name, "module": network}
    if codec.discrete:
        return Victim(choose, scores=answer, critic=outputs, **shared)
    return Victim(answer, critic=value, **shared)


def _load_hardened(folder: Path, name: str, device: torch.device) -> HardenedVictim:
    manifest, weights = load_checkpoint(folder, KIND)
    with blame_checkpoint(folder), torch.random.fork_rng(devices=[]):
        student = Student(**manifest["network"])
        student.load_state_dict(weights)
        victim = HardenedVictim(student.to(device), manifest["training"], name)
        victim.proof, victim.source = Proof(**manifest["proof"]), folder.resolve()
    return victim
