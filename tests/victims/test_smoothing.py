"""Agents whose weakness lies behind units that are off, where no true gradient leads."""

from functools import partial

import pytest
import torch
from toys import SHAPE, Bands, Trapdoor

import adversarial_gym as ag
from adversarial_gym.victims.smoothing import Smoothing

WIDE = partial(Bands, lead=40, length=4)  # reading the bands stands 20 levels
OFF = [
    torch.nn.ReLU(),
    torch.nn.ReLU(inplace=True),
    torch.nn.ReLU6(),
    torch.nn.LeakyReLU(1e-6),
    torch.nn.GELU(),
    torch.nn.SiLU(),
    torch.nn.ELU(),
    torch.nn.Mish(),
]


def victim(unit=torch.relu, scripted=False):
    network = Trapdoor(unit)
    if scripted:
        network = torch.jit.trace(network, torch.zeros(2, *SHAPE))
    return ag.victim_from_module(network, "logits")


@pytest.mark.parametrize("agent", [*map(victim, OFF), victim(scripted=True)])
def test_only_smooth_gradients_lead_through_a_unit_that_is_off(agent):
    attack = partial(ag.evaluate, WIDE, agent, "pgd", objective="worst", episodes=2, workers=0)
    assert (attack().mean, attack(smooth=True).mean) == (4, 0)


@pytest.mark.parametrize("unit", OFF)
def test_no_value_changes_and_nor_does_the_slope_of_a_unit_that_is_on(unit):
    inputs = torch.linspace(-3, 3, 12).view(2, 6).requires_grad_()

    def value_and_slope():
        outputs = unit(inputs.clone())
        return outputs, torch.autograd.grad(outputs.sum(), inputs)[0]

    value, slope = value_and_slope()
    with Smoothing():
        smooth_value, smooth_slope = value_and_slope()
    assert torch.equal(value, smooth_value)
    assert torch.equal(slope[inputs > 0], smooth_slope[inputs > 0])
    assert (smooth_slope[0].diff() > 0).all()  # it falls with the depth


@pytest.mark.parametrize("attacks", [None, ["pgd"]])
def test_an_audit_finds_the_true_bracket(attacks):
    report = ag.audit(WIDE, victim(), attacks=attacks, env_steps=200, workers=0, progress=False)
    found = report.findings["white_box"]
    assert (found["survives"], found["breaks_at"]) == (4 / 255, 8 / 255)
    assert "smooth=True" in found["broken_by"]["label"]


def test_a_timed_audit_uses_them_too():
    options = {"shares": [1.0], "attacks": ["pgd"], "workers": 0, "progress": False}
    report = ag.audit(WIDE, victim(), threat="timed", env_steps=200, **options)
    assert report.findings["white_box"]["breaks_at"] == 1
