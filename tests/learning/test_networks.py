"""Layers that several networks share."""

import pytest
import torch
import torch.nn.functional as F

from adversarial_gym.learning.networks import PaddedConv
from adversarial_gym.runtime.devices import mixed_precision


@pytest.mark.parametrize(("stride", "width"), [(3, 1), (3, 2), (2, 1), (2, 2)])
def test_a_narrow_map_gives_the_gradients_of_full_precision(stride, width):
    torch.manual_seed(0)
    layer = PaddedConv(32, 16, stride)
    for rows in range(1, 65, 7):
        maps = torch.randn(rows, 32, 2, width).to(memory_format=torch.channels_last)
        exact = F.conv2d(maps, layer.weight, layer.bias, stride, padding=1)
        for size in (500, 5_000, 50_000):  # so that memory which is read unset has NaN
            torch.full((size,), torch.nan)
        with mixed_precision(maps.device):
            rounded = layer(maps)
        slopes = (torch.autograd.grad(x.sum(), layer.weight) for x in (rounded, exact))
        torch.testing.assert_close(*slopes, atol=0.3, rtol=0.05)
