"""How visible an attack is. Frames are RGB uint8 `(N, H, W, 3)`."""

import math
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from adversarial_gym.core.errors import require_extra

INCEPTION = "inception_v3.tv_in1k"


def psnr(clean: np.ndarray, attacked: np.ndarray) -> float | None:
    """In decibels over all frames, or `None` if they are identical."""
    error = float(np.mean(np.square(clean.astype(np.float32) - attacked)))
    return 10 * math.log10(255**2 / error) if error else None


def fid(clean: np.ndarray, attacked: np.ndarray, features: nn.Module) -> float:
    """It depends on the network and the number of frames, so compare only like with like."""
    from torchmetrics.image.fid import FrechetInceptionDistance

    device = next(features.parameters()).device
    metric = FrechetInceptionDistance(features).to(device)
    with torch.no_grad():
        for frames, real in ((clean, True), (attacked, False)):
            for batch in torch.from_numpy(frames).permute(0, 3, 1, 2).split(8):
                metric.update(batch.to(device), real)
    return max(0.0, float(metric.compute()))


class _InceptionFeatures(nn.Module):
    num_features = 2048

    def __init__(self) -> None:
        import timm

        super().__init__()
        self.network = timm.create_model(INCEPTION, pretrained=True, num_classes=0).eval()

    def forward(self, frames: Tensor) -> Tensor:
        return self.network(F.interpolate(frames / 127.5 - 1, (299, 299), mode="bilinear"))


@cache
def inception_features(device: str) -> nn.Module:
    """Downloads about 100 MB from the Hugging Face hub the first time."""
    require_extra("vision", "FID", "timm", "torchmetrics")
    return _InceptionFeatures().to(device)
