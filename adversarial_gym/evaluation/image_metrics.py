"""How visible an attack is. Frames are RGB uint8 `(N, H, W, 3)`."""

import math
from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F
from skimage.metrics import structural_similarity
from torch import Tensor, nn

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import mixed_precision

INCEPTION = "inception_v3.tv_in1k"


def psnr(clean: np.ndarray, attacked: np.ndarray) -> float | None:
    """In decibels over all frames, or `None` if they are identical."""
    return decibels(squared_error(clean, attacked))


def squared_error(clean: np.ndarray, attacked: np.ndarray) -> float:
    """The mean over all values, in levels."""
    return float(np.mean(np.square(clean.astype(np.float32) - attacked)))


def decibels(error: float) -> float | None:
    """A squared error as PSNR, which an error of zero does not have."""
    return 10 * math.log10(255**2 / error) if error else None


def ssim(clean: np.ndarray, attacked: np.ndarray) -> float:
    """The mean over frames and colours, in windows of 7 x 7 pixels."""
    window = min(7, (min(clean.shape[1:3]) - 1) | 1)
    compare = partial(structural_similarity, win_size=window, channel_axis=2, data_range=255)
    return float(np.mean(list(map(compare, clean, attacked))))


def fid(clean: np.ndarray, attacked: np.ndarray, features: nn.Module) -> float:
    """It depends on the network and the number of frames, so compare only like with like."""
    return frechet_distance(embed(clean, features), embed(attacked, features))


def frechet_distance(first: Tensor, second: Tensor) -> float:
    """Between Gaussians fitted to the rows, without forming a covariance of 2048 x 2048.

    The trace of the root of the covariances' product is the nuclear norm of the deviations'.
    """
    a, b = ((rows - rows.mean(0)) / math.sqrt(len(rows) - 1) for rows in (first, second))
    spread = a.square().sum() + b.square().sum() - 2 * torch.linalg.matrix_norm(a @ b.T, "nuc")
    return max(0.0, float((first.mean(0) - second.mean(0)).square().sum() + spread))


@torch.no_grad()
def embed(frames: np.ndarray, features: nn.Module) -> Tensor:
    """The features that FID compares."""
    device = next(features.parameters()).device
    batches = torch.from_numpy(frames).permute(0, 3, 1, 2).split(8)
    with mixed_precision(device):
        return torch.cat([features(batch.to(device)) for batch in batches]).cpu().double()


class _InceptionFeatures(nn.Module):
    def __init__(self) -> None:
        import timm

        super().__init__()
        self.network = timm.create_model(INCEPTION, pretrained=True, num_classes=0).eval()

    def forward(self, frames: Tensor) -> Tensor:
        return self.network(F.interpolate(frames / 127.5 - 1, (299, 299), mode="bilinear"))


@cache
def inception_features(device: str) -> nn.Module:
    """Downloads about 100 MB from the Hugging Face hub the first time."""
    require_extra("vision", "FID", "timm")
    return _InceptionFeatures().to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]
