"""How natural edits are. Photos are RGB uint8 `(N, H, W, 3)`."""

import importlib.util
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F

from adversarial_gym.evaluation import image_metrics
from adversarial_gym.evaluation.statistics import spread
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import MissingDependencyError, UsageError, blame_model

DINO = "facebook/dinov2-small"
NO_REFERENCE = ("nima", "hyperiqa", "musiq-ava", "musiq", "tres")
MEASURES = ("dinov2", "fid", *NO_REFERENCE)


def check_measures(names: Sequence[str]) -> None:
    """Refuse, before any search, a measure that is unknown or not installed."""
    if unknown := [name for name in names if name not in MEASURES]:
        raise UsageError(
            f"There is no measure {unknown[0]!r}. The measures: {', '.join(MEASURES)}."
        )
    if set(names) & set(NO_REFERENCE) and importlib.util.find_spec("pyiqa") is None:
        raise MissingDependencyError(
            "No-reference scores need pyiqa, whose licence is non-commercial: pip install pyiqa"
        )


def measure_quality(
    photos: np.ndarray, edits: np.ndarray, names: Sequence[str], device: str
) -> dict[str, Any]:
    """The named measures, for `results.json`."""
    found: dict[str, Any] = {"photos": len(photos)}
    if "dinov2" in names:
        found["dinov2"] = {**_moments(dino_similarity(photos, edits, device)), "model": DINO}
    if "fid" in names and len(photos) > 1:
        distance = image_metrics.fid(photos, edits, image_metrics.inception_features(device))
        found["fid"] = {"value": distance, "model": image_metrics.INCEPTION}
    for name in (name for name in NO_REFERENCE if name in names):
        import pyiqa

        with blame_model(name):
            metric = pyiqa.create_metric(name, device=device)
        found[name] = {
            "original": _score_each(metric, photos),
            "edited": _score_each(metric, edits),
        }
    return found


@torch.no_grad()
def dino_similarity(photos: np.ndarray, edits: np.ndarray, device: str = "cpu") -> list[float]:
    """The cosine between each pair's class tokens."""
    require_extra("vision", "DINOv2 similarity", "transformers")
    from transformers import AutoImageProcessor, AutoModel

    with blame_model(DINO):
        prepare, model = AutoImageProcessor.from_pretrained(DINO), AutoModel.from_pretrained(DINO)
    model.to(device)
    pairs = (prepare(list(pair), return_tensors="pt") for pair in zip(photos, edits, strict=True))
    return [
        float(F.normalize(model(**pair.to(device)).pooler_output).prod(0).sum()) for pair in pairs
    ]


def _score_each(metric: Any, images: np.ndarray) -> dict[str, float | None]:
    planes = torch.tensor(images).movedim(3, 1)
    return _moments([float(metric(each[None] / 255)) for each in planes])


def _moments(values: Sequence[float]) -> dict[str, float | None]:
    return {"mean": float(np.mean(values)), "std": spread(values)}
