"""The two networks with which the procedural back ends look at a photo."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.core.devices import mixed_precision
from adversarial_gym.core.hub import blame_model

RECOGNISER, SEGMENTER = "convnext_tiny.fb_in22k_ft_in1k", "vit_small_patch16_224.dino"
PATCHES = 24


@dataclass(frozen=True)
class Impression:
    features: Tensor
    scores: Tensor
    """For ImageNet's classes. The user's label is never used, so it may be of any kind."""


@torch.no_grad()
def recognise(photo: np.ndarray, device: str) -> Impression:
    network = _load(RECOGNISER, device)
    with mixed_precision(torch.device(device)):
        maps = network.forward_features(_prepare(photo, network, 224).to(device)).float()
    features = network.forward_head(maps, pre_logits=True)[0]
    return Impression(features.cpu(), network.head.fc(features).cpu())


@torch.no_grad()
def attend(photo: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    """The last layer's attention to each of `PATCHES`² patches, and the patches' unit keys."""
    network = _load(SEGMENTER, device, img_size=16 * PATCHES)
    last, batch = network.blocks[-1], _prepare(photo, network, 16 * PATCHES).to(device)
    with mixed_precision(torch.device(device)):
        tokens = network.blocks[:-1](network._pos_embed(network.patch_embed(batch)))[0].float()
    queries, keys, _ = (
        last.attn.qkv(last.norm1(tokens)).view(len(tokens), 3, last.attn.num_heads, -1).unbind(1)
    )
    attention = ((queries[0] * keys[1:]).sum(2) * last.attn.scale).softmax(0).mean(1)
    return attention.cpu(), F.normalize(keys[1:].flatten(1)).cpu()


@cache
def _load(name: str, device: str, **arguments: Any) -> Any:
    import timm

    with blame_model(f"timm/{name}"), torch.random.fork_rng(devices=[]):
        return timm.create_model(name, pretrained=True, **arguments).eval().to(device)


def _prepare(photo: np.ndarray, network: Any, side: int) -> Tensor:
    pixels = torch.from_numpy(cv2.resize(photo, (side, side), interpolation=cv2.INTER_AREA))
    mean, deviation = (torch.tensor(network.pretrained_cfg[key]) for key in ("mean", "std"))
    return ((pixels / 255 - mean) / deviation)[None].permute(0, 3, 1, 2)
