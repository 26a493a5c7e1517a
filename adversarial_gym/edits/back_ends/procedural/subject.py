"""A photo's subject: where it is, and whether it survives an edit. Two networks look at it."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any

import cv2
import numpy as np
import torch
import torch.nn.functional as F
from scipy.ndimage import binary_fill_holes
from torch import Tensor

from adversarial_gym.runtime.devices import mixed_precision
from adversarial_gym.runtime.errors import blame_model

RECOGNISER, SEGMENTER = "convnext_tiny.fb_in22k_ft_in1k", "vit_small_patch16_224.dino"
PATCHES = 24
_SIDE = 192
_SURELY, _LIKELY, _UNLIKELY = 0.6, 0.3, 0.1
_TEMPERATURE, _SPREADINGS = 0.08, 2
_LEAST_SIMILARITY, _LOWEST_RANK, _LEAST_CONTRAST = 0.62, 2, 0.25


@dataclass(frozen=True)
class Impression:
    features: Tensor
    scores: Tensor
    """For ImageNet's classes. The user's label is never used, so it may be of any kind."""


@torch.no_grad()
def _recognise(photo: np.ndarray, device: str) -> Impression:
    network = _load(RECOGNISER, device)
    with mixed_precision(torch.device(device)):
        maps = network.forward_features(_prepare(photo, network, 224).to(device)).float()
    features = network.forward_head(maps, pre_logits=True)[0]
    return Impression(features.cpu(), network.head.fc(features).cpu())


@torch.no_grad()
def _attend(photo: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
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


def subject_mask(photo: np.ndarray, device: str) -> np.ndarray:
    """float32 `(H, W)`, from 0 to 1. In doubt it is too large, which spares the subject."""
    return _find_mask(photo.tobytes(), photo.shape, device).copy()


@lru_cache(maxsize=1)  # the editor and the verifier ask about one photo for a whole search
def _find_mask(pixels: bytes, shape: tuple[int, ...], device: str) -> np.ndarray:
    photo = np.frombuffer(pixels, np.uint8).reshape(shape)
    small = cv2.resize(photo, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    attention, keys = _attend(photo, device)
    # Attention picks out a few telling parts. It is spread to the patches that are like them.
    heat, likeness = attention.sqrt(), (keys @ keys.T / _TEMPERATURE).softmax(1)
    for _ in range(_SPREADINGS):
        heat = likeness @ heat
    coarse = heat.view(PATCHES, PATCHES).numpy()
    low, high = np.quantile(coarse, (0.05, 0.97))
    level = cv2.resize(
        (coarse - low) / (high - low + 1e-9), (_SIDE, _SIDE), interpolation=cv2.INTER_CUBIC
    )
    kinds = np.array([cv2.GC_BGD, cv2.GC_PR_BGD, cv2.GC_PR_FGD, cv2.GC_FGD], np.uint8)
    labels = kinds[np.digitize(level, (_UNLIKELY, _LIKELY, _SURELY))]
    if 0.02 < (level >= _LIKELY).mean() < 0.98:  # GrabCut needs samples of both sides
        cv2.setRNGSeed(0)
        models = np.zeros((1, 65)), np.zeros((1, 65))
        cv2.grabCut(small, labels, (0, 0, 0, 0), *models, 3, cv2.GC_INIT_WITH_MASK)
    inside = np.isin(labels, (cv2.GC_FGD, cv2.GC_PR_FGD)).astype(np.uint8)
    inside = binary_fill_holes(
        cv2.morphologyEx(cv2.medianBlur(inside, 5), cv2.MORPH_CLOSE, np.ones((5, 5)))
    )
    feathered = cv2.GaussianBlur(inside.astype(np.float32), (0, 0), 1.0)
    return cv2.resize(feathered, photo.shape[1::-1], interpolation=cv2.INTER_LINEAR)


class SubjectVerifier:
    name = f"subject check with {RECOGNISER}"

    def __init__(self, device: str = "cpu") -> None:
        self._device, self._photo = device, np.zeros(0)
        self._before: Impression | None = None

    def __call__(
        self, photo: np.ndarray, edited: np.ndarray, subject: str, instruction: str
    ) -> str | None:
        # The network sees through far thicker fog than people do.
        if _is_faded(photo, edited):
            return "The photo is too faint to make out."
        # It also guesses an erased subject from its outline and its surroundings.
        inside = subject_mask(photo, self._device) > 0.99
        if inside.any() and _is_faded(photo[inside], edited[inside]):
            return "The subject is too faint to make out."
        if self._before is None or not np.array_equal(photo, self._photo):
            self._photo, self._before = photo.copy(), _recognise(photo, self._device)
        before, after = self._before, _recognise(edited, self._device)
        if before.scores.argmax() not in after.scores.topk(_LOWEST_RANK).indices:
            return "The subject is no longer recognisable."
        if F.cosine_similarity(before.features, after.features, 0) < _LEAST_SIMILARITY:
            return "Too little of the photo is left."
        return None


def _is_faded(before: np.ndarray, after: np.ndarray) -> bool:
    return bool(after.mean(-1).std() < _LEAST_CONTRAST * before.mean(-1).std())
