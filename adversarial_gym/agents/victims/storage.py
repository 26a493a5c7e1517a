"""Saving victims, and loading them as `Victim`s with every kind of access."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym import zoo
from adversarial_gym.agents.victims.drq import DrQNetwork
from adversarial_gym.core.checkpoint import (
    PathLike,
    blame_checkpoint,
    load_checkpoint,
    save_checkpoint,
)
from adversarial_gym.core.devices import resolve_device
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.victim import Victim


def save_drq(network: DrQNetwork, folder: PathLike, training: Mapping[str, Any]) -> None:
    weights = {name: tensor.half() for name, tensor in network.state_dict().items()}
    save_checkpoint(folder, "drq", {"network": network.arguments, "training": training}, weights)


def load_victim(source: PathLike, device: str | torch.device = "cpu") -> Victim:
    """A shipped victim by name, or one that `adversarial-gym train` saved, by its folder.

    >>> victim = load_victim("cheetah-run")
    >>> victim(np.zeros((9, 84, 84), np.uint8)).shape
    (6,)
    """
    folder = zoo.locate(source, "victim")
    manifest, weights = load_checkpoint(folder, "drq")
    with blame_checkpoint(folder), torch.random.fork_rng(devices=[]):
        network = DrQNetwork(**manifest["network"])
        network.load_state_dict(weights)
    return drq_victim(network.to(resolve_device(device)), str(source))


def drq_victim(network: DrQNetwork, name: str) -> Victim:
    network.eval().requires_grad_(False)
    device, shape = network.projection.weight.device, tuple(network.arguments["image_shape"])

    def features(pixels: Tensor) -> Tensor:
        if pixels.shape[1:] != shape:
            raise UsageError(f"{name} takes {shape} observations, not {tuple(pixels.shape[1:])}.")
        return network.features(pixels.to(device) / 255)

    def act(pixels: Tensor) -> Tensor:
        return network.act(features(pixels))

    def value(pixels: Tensor, actions: Tensor) -> Tensor:
        return network.values(features(pixels), actions.to(device)).amin(1)

    def policy(observations: np.ndarray) -> np.ndarray:
        return act(torch.from_numpy(np.array(observations, order="C"))).cpu().numpy()

    return Victim(policy, batched=True, network=act, critic=value, name=name)
