import pytest
import torch

from adversarial_gym.learning.muon import Muon


def refuse(matrix):
    raise torch.linalg.LinAlgError("The algorithm failed to converge.")


def give_nan(matrix):
    return matrix.diagonal(), matrix * torch.nan


@pytest.mark.parametrize("eigh", [torch.linalg.eigh, refuse, give_nan])
@pytest.mark.parametrize("sizes", [(5.0, 0.5, 0.2), (1e-8, 0.0, 0.0), (0.0, 0.0, 0.0)])
def test_a_step_has_equal_singular_values_even_where_eigh_fails(monkeypatch, eigh, sizes):
    """Which gradients of low rank it fails on depends on the CPU."""
    generator, sizes = torch.Generator().manual_seed(0), torch.tensor(sizes)
    left, right = (torch.linalg.qr(torch.randn(n, 3, generator=generator))[0] for n in (16, 48))
    weight = torch.zeros(16, 48, requires_grad=True)
    weight.grad = (left * sizes) @ right.T
    monkeypatch.setattr(torch.linalg, "eigh", eigh)
    Muon([weight], lr=1.0).step()
    torch.testing.assert_close(weight.detach(), -(left * sizes.sign()) @ right.T, atol=1e-3, rtol=0)
