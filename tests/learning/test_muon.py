import pytest
import torch

from adversarial_gym.learning.muon import newton_schulz


@pytest.mark.parametrize("shape", [(1, 9), (8, 8), (32, 288)])
def test_the_iteration_for_gpus_evens_out_the_singular_values_and_keeps_the_directions(shape):
    torch.manual_seed(0)
    left, _, right = torch.linalg.svd(torch.randn(shape), full_matrices=False)
    values = torch.logspace(0, -2, shape[0])
    evened = left.T @ newton_schulz((left * values / values.norm()) @ right) @ right.T
    assert torch.allclose(evened, evened.diagonal().diag(), atol=1e-3)
    assert 0.65 < evened.diagonal().min() <= evened.diagonal().max() < 1.25
