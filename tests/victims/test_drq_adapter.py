"""State dicts named as in the DrQ and DrQ-v2 repositories, checked against plain torch layers."""

import numpy as np
import pytest
import torch
from torch import nn

import adversarial_gym as ag


def mlp(inputs, outputs):
    return nn.Sequential(
        nn.Linear(inputs, 20), nn.ReLU(), nn.Linear(20, 20), nn.ReLU(), nn.Linear(20, outputs)
    )


def named(**parts):
    return {
        f"{prefix.replace('_', '.')}.{key}": value
        for prefix, part in parts.items()
        for key, value in part.state_dict().items()
    }


@pytest.mark.parametrize("version", [1, 2])
@pytest.mark.parametrize("bfloat16", [False, True])
def test_it_acts_and_values_like_the_layers_it_came_from(version, bfloat16, monkeypatch):
    monkeypatch.setattr(torch.cpu, "_is_avx512_bf16_supported", lambda: bfloat16)
    torch.manual_seed(0)
    convolutions = [nn.Conv2d(32 if n else 9, 32, 3, 1 if n else 2) for n in range(4)]
    convnet = nn.Sequential(*(layer for each in convolutions for layer in (each, nn.ReLU())))
    actor_trunk, critic_trunk = (
        nn.Sequential(nn.Linear(32 * 5 * 5, 50), nn.LayerNorm(50), nn.Tanh()) for _ in range(2)
    )
    actor, heads = mlp(50, 12 // version), {"Q1": mlp(56, 1), "Q2": mlp(56, 1)}
    if version == 1:
        shared = {"encoder_convs": nn.ModuleList(convolutions)}
        victim = ag.victim_from_drq(
            named(**shared, encoder_head=actor_trunk, trunk=actor),
            critic=named(**shared, encoder_head=critic_trunk, **heads),
        )
    else:
        victim = ag.victim_from_drq(
            named(trunk=actor_trunk, policy=actor),
            encoder=named(convnet=convnet),
            critic=named(trunk=critic_trunk, **heads),
        )
    pixels = torch.randint(256, (1, 9, 24, 24), dtype=torch.uint8)
    with torch.no_grad():
        maps = convnet(pixels / 255 - 0.5 * (version - 1)).flatten(1)
        action = actor(actor_trunk(maps))[:, :6].tanh()
        value = min(head(torch.cat([critic_trunk(maps), action], 1)) for head in heads.values())
    assert np.allclose(victim(pixels[0].numpy()), action[0], atol=1e-5)
    assert victim.critic(pixels.float(), action).item() == pytest.approx(value.item(), abs=1e-5)
    floats = pixels.float().requires_grad_()
    plain = actor(actor_trunk(convnet(floats / 255 - 0.5 * (version - 1)).flatten(1)))[:, :6].tanh()
    found, wanted = (
        torch.autograd.grad(y.sum(), floats)[0] for y in (victim.network(floats), plain)
    )
    assert (found * wanted.sign()).sum() > 0.95 * wanted.abs().sum()
    assert ((found - wanted).norm() < 1e-4 * wanted.norm()) != bfloat16


@pytest.mark.parametrize(
    ("weights", "message"),
    [(named(policy=mlp(50, 6)), "also pass encoder="), (named(pi=mlp(50, 6)), "not a DrQ")],
)
def test_other_state_dicts_are_refused(weights, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        ag.victim_from_drq(weights)
