"""Agents whose weakness lies behind units that are off, where no true gradient leads."""

from functools import partial

import pytest
import torch
from gymnasium import spaces
from toys import SHAPE, Bands, Trapdoor

import adversarial_gym as ag
from adversarial_gym.victims.smoothing import smoothing

WIDE = partial(Bands, lead=40, length=4)  # reading the bands stands 20 levels
OFF = [
    torch.nn.ReLU(),
    torch.nn.ReLU(inplace=True),
    torch.nn.ReLU6(),
    torch.nn.LeakyReLU(1e-6),
    torch.nn.PReLU(init=1e-6),
    torch.nn.GELU(),
    torch.nn.SiLU(),
    torch.nn.ELU(),
    torch.nn.Mish(),
    torch.nn.Hardswish(),
    torch.nn.Softplus(),
    lambda x: x.clamp(min=0),
    lambda x: torch.maximum(x, torch.zeros_like(x)),
    lambda x: torch.max(torch.zeros(()), x),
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
    with smoothing():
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


def test_a_fragile_output_that_does_no_harm_hides_nothing():
    class Decoyed(Bands):
        action_space = spaces.MultiDiscrete([4, 2])

        def pay(self, action):
            return super().pay(action[0])

    class Decoy(Trapdoor):
        def forward(self, pixels):
            lean = 100 * (pixels[..., 0] - pixels[..., 1]).mean((1, 2)) + 0.01
            return torch.cat([super().forward(pixels), torch.stack([lean, -lean], 1)], 1)

    agent, make_env = ag.victim_from_module(Decoy(), "logits"), partial(Decoyed, 40, 4)
    report = ag.audit(make_env, agent, attacks=["pgd"], workers=0, progress=False)
    assert report.findings["white_box"]["breaks_at"] == 8 / 255


@pytest.mark.parametrize("mask", [-1e9, -torch.inf, torch.finfo(torch.float32).min])
def test_a_masked_action_hides_nothing(mask):
    class Masked(Trapdoor):
        def forward(self, pixels):
            return super().forward(pixels) + torch.tensor([0, 0, 0, mask])

    agent = ag.victim_from_module(Masked(), "logits")
    attack = partial(ag.evaluate, WIDE, agent, "pgd", objective="hold", episodes=4, workers=0)
    assert attack(smooth=True).mean < attack().mean / 2


def test_a_maximum_along_an_axis_is_no_relu():
    inputs = -torch.rand(3, 2, requires_grad=True)
    with smoothing():
        assert torch.equal(inputs.max(0).values, inputs.amax(0))


def test_a_compiled_network_is_attacked_and_hardened():
    compiled = torch.compile(Trapdoor(), backend="eager", fullgraph=True)
    agent = ag.victim_from_module(compiled, "logits")
    attack = partial(ag.evaluate, WIDE, attack="pgd", objective="worst", smooth=True, episodes=2)
    sizes = {"env_steps": 800, "samples_per_step": 6, "workers": 0, "progress": False}
    robust = ag.harden(WIDE, agent, network="own", **sizes)
    assert (attack(agent).mean, attack(robust).mean) == (0, 4)


def test_a_timed_audit_uses_them_too():
    options = {"shares": [1.0], "attacks": ["pgd"], "workers": 0, "progress": False}
    report = ag.audit(WIDE, victim(), threat="timed", env_steps=200, **options)
    assert report.findings["white_box"]["breaks_at"] == 1
