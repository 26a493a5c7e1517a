"""Where a photo's subject is: DINO's attention points at it, and SAM finds its edges."""

from functools import cache, lru_cache, partial
from typing import Any

import cv2
import numpy as np
import timm
import torch
import torch.nn.functional as F
from scipy.ndimage import binary_fill_holes, distance_transform_edt, label
from timm.data import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD
from torch import Tensor

from adversarial_gym.runtime.devices import accelerate, mixed_precision
from adversarial_gym.runtime.errors import blame_model

POINTER, SEGMENTER = "vit_small_patch16_224.dino", "facebook/sam-vit-base"
PATCHES = 24
_SIDE = 192
_SURELY, _LIKELY, _UNLIKELY = 0.6, 0.3, 0.1
_TEMPERATURE, _SPREADINGS = 0.08, 2
_SAM_SIDE, _POINTS = 448, 6  # a fifth of the work of its own 1,024, and more than a photo has
_LEAST_AGREEMENT, _LEAST_QUALITY = 0.6, 0.8


@torch.no_grad()
def _attend(photo: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    """The last layer's attention to each of `PATCHES`² patches, and the patches' unit keys."""
    network = _load_pointer(device)
    pixels = _prepare(photo, 16 * PATCHES, cv2.INTER_AREA)
    last, batch = network.blocks[-1], pixels[None].permute(0, 3, 1, 2).to(device)
    with mixed_precision(torch.device(device)):
        tokens = network.blocks[:-1](network._pos_embed(network.patch_embed(batch)))[0].float()
    queries, keys, _ = (
        last.attn.qkv(last.norm1(tokens)).view(len(tokens), 3, last.attn.num_heads, -1).unbind(1)
    )
    attention = ((queries[0] * keys[1:]).sum(2) * last.attn.scale).softmax(0).mean(1)
    return attention.cpu(), F.normalize(keys[1:].flatten(1)).cpu()


@cache
def _load_pointer(device: str) -> Any:
    with blame_model(f"timm/{POINTER}"), torch.random.fork_rng(devices=[]):
        return timm.create_model(POINTER, pretrained=True, img_size=16 * PATCHES).eval().to(device)


def _prepare(photo: np.ndarray, side: int, interpolation: int) -> Tensor:
    """Both networks were trained with ImageNet's normalisation."""
    pixels = torch.from_numpy(cv2.resize(photo, (side, side), interpolation=interpolation)) / 255
    return (pixels - torch.tensor(IMAGENET_DEFAULT_MEAN)) / torch.tensor(IMAGENET_DEFAULT_STD)


def rough_mask(photo: np.ndarray, device: str) -> np.ndarray:
    """float32 `(H, W)`, from 0 to 1. It is the attention, cut to edges by GrabCut."""
    return _find_mask(photo.tobytes(), photo.shape, device).copy()


@lru_cache(maxsize=6)  # a search is about one photo, and a comparison returns to a few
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


@torch.no_grad()
def subject_mask(photo: np.ndarray, device: str) -> tuple[np.ndarray, bool]:
    """A mask with soft edges, and whether SAM and the attention agree on it.

    Where they do not, as in a whole scene, it is a blur with no edge that an edit could show.
    """
    rough, size = rough_mask(photo, device), photo.shape[1::-1]
    vague = cv2.GaussianBlur(rough, (0, 0), max(size) / 16)
    inside = cv2.resize(rough, (_SAM_SIDE, _SAM_SIDE)) > 0.5
    if not 0.02 < inside.mean() < 0.85:
        return vague, False
    logits, qualities = _segment(photo, inside, device)
    masks, rough_cells = logits > 0, torch.from_numpy(inside)
    within = (masks & rough_cells).sum((1, 2)) / masks.sum((1, 2)).clamp(min=1)
    if not (kept := (within > 0.7) & (qualities > _LEAST_QUALITY)).any():
        return vague, False
    union = logits[kept].amax(0)
    islands = label(binary_fill_holes((union > 0).numpy()))[0]
    areas = np.bincount(islands.ravel())
    found = torch.from_numpy((islands > 0) & (areas[islands] > 0.15 * areas[1:].max(initial=0)))
    if (found & rough_cells).sum() < _LEAST_AGREEMENT * (found | rough_cells).sum():
        return vague, False
    edges = cv2.GaussianBlur(found.float().numpy(), (0, 0), 2)
    return cv2.resize(edges, size, interpolation=cv2.INTER_AREA), True


def _segment(photo: np.ndarray, inside: np.ndarray, device: str) -> tuple[Tensor, Tensor]:
    """SAM's masks, and its opinion of them, for a box round the subject and for points in it."""
    network, (rows, columns) = _load_sam(device), inside.nonzero()
    pixels = _prepare(photo, _SAM_SIDE, cv2.INTER_CUBIC)
    embeddings = network.get_image_embeddings(pixels.permute(2, 0, 1)[None].to(device))
    depth, points = distance_transform_edt(np.pad(inside, 1))[1:-1, 1:-1].copy(), []
    for _ in range(_POINTS):  # the deepest places, each well away from the earlier ones
        row, column = np.unravel_index(depth.argmax(), depth.shape)
        points.append([[int(column), int(row)]])
        cv2.circle(depth, points[-1][0], int(1.5 * depth.max()) + 1, (0,), -1)
    box = [[columns.min(), rows.min(), columns.max(), rows.max()]]
    ask = partial(network, image_embeddings=embeddings)
    answers = [
        ask(input_boxes=torch.tensor([box]).float().to(device)),
        ask(input_points=torch.tensor([points]).float().to(device)),
    ]
    logits = torch.cat([each.pred_masks[0].flatten(0, 1) for each in answers]).cpu()
    qualities = torch.cat([each.iou_scores.flatten() for each in answers]).cpu()
    return F.interpolate(logits[None], inside.shape, mode="bilinear")[0], qualities


@cache
def _load_sam(device: str) -> Any:
    """For smaller images, as ViTs allow: the table of positions is resampled."""
    from transformers import SamModel

    with blame_model(SEGMENTER), torch.random.fork_rng(devices=[]):
        network: Any = SamModel.from_pretrained(SEGMENTER, dtype=torch.float32)
    encoder, prompts, cells = network.vision_encoder, network.prompt_encoder, _SAM_SIDE // 16
    positions = encoder.pos_embed.data.permute(0, 3, 1, 2)
    positions = F.interpolate(positions, cells, mode="bicubic", antialias=True)
    encoder.pos_embed.data = positions.permute(0, 2, 3, 1)
    encoder.patch_embed.image_size = (_SAM_SIDE, _SAM_SIDE)
    prompts.image_embedding_size, prompts.input_image_size = (cells, cells), _SAM_SIDE
    network.config.prompt_encoder_config.image_embedding_size = cells
    return accelerate(network.eval(), torch.device(device))
