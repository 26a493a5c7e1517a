"""Where a photo's subject is: DINO's attention, cut to its edges by GrabCut."""

from functools import lru_cache

import cv2
import numpy as np
from scipy.ndimage import binary_fill_holes

from adversarial_gym.agents.asa.procedural.guide import PATCHES, attend

_SIDE = 192
_SURELY, _LIKELY, _UNLIKELY = 0.6, 0.3, 0.1
_TEMPERATURE, _SPREADINGS = 0.08, 2


def subject_mask(photo: np.ndarray, device: str) -> np.ndarray:
    """float32 `(H, W)`, from 0 to 1. In doubt it is too large, which spares the subject."""
    return _find_mask(photo.tobytes(), photo.shape, device).copy()


@lru_cache(maxsize=1)  # the editor and the verifier ask about one photo for a whole search
def _find_mask(pixels: bytes, shape: tuple[int, ...], device: str) -> np.ndarray:
    photo = np.frombuffer(pixels, np.uint8).reshape(shape)
    small = cv2.resize(photo, (_SIDE, _SIDE), interpolation=cv2.INTER_AREA)
    attention, keys = attend(photo, device)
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
