"""JAX functions as victims, beside the same networks in torch and in ONNX."""

import warnings
from functools import partial
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from gymnasium import spaces
from torch import nn
from toys import SHAPE, BandReader, Bands, LampReader, Lamps, Trapdoor, lamp_victim

import adversarial_gym as ag
from adversarial_gym.runtime.remote import pack, unpack
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.policy import Policy
from adversarial_gym.victims.smoothing import smoothing
from adversarial_gym.victims.state_copies import differentiable_states

FRAMES = 100 + 40 * torch.rand(5, *SHAPE, generator=torch.Generator().manual_seed(0))


def read_bands(params, pixels):
    return params["gain"] * (pixels - 120).mean((1, 3)).reshape(-1, 4, 4).mean(2)


def bands(gain=0.2):
    return jax.jit(partial(read_bands, {"gain": jnp.float32(gain)}))


def lead(pixels):
    left, right = jnp.split(pixels, 2, -1)
    return 0.25 * (right - left).mean((1, 2, 3))[:, None]


def slope(function):
    outputs = function(frames := FRAMES.clone().requires_grad_())
    return torch.autograd.grad(outputs[:, 0].square().sum(), frames)[0]


def test_a_module_an_onnx_file_and_a_jax_function_give_the_same_actions_and_bracket(tmp_path):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(BandReader(), (FRAMES[:1],), tmp_path / "agent.onnx", dynamo=False)
    victims = [
        ag.victim_from_module(BandReader(), "logits"),
        ag.victim_from_onnx(tmp_path / "agent.onnx", "logits"),
        ag.victim_from_jax(bands(), "logits"),
    ]
    frames = np.random.default_rng(0).integers(256, size=(50, *SHAPE), dtype=np.uint8)
    actions = [each.batched_policy(frames).tolist() for each in victims]
    assert actions[0] == actions[1] == actions[2]
    assert set(actions[0]) == {0, 1, 2, 3}
    for victim in victims:
        torch.testing.assert_close(slope(victim.network), slope(BandReader()))
        report = ag.audit(
            partial(Bands, 5, 1),
            victim,
            attacks=["pgd"],
            epsilons=[2 / 255, 4 / 255],
            episodes=4,
            workers=0,
            progress=False,
        )
        bracket = report.findings["white_box"]
        assert (bracket["survives"], bracket["breaks_at"]) == (2 / 255, 4 / 255)


def test_continuous_actions_and_a_critic_are_attacked_as_in_torch():
    @jax.jit
    def act(pixels):
        return jnp.tanh(lead(pixels))

    victim = ag.victim_from_jax(
        lambda x: (act(255 * x), jnp.zeros(len(x), int)),
        "actions",
        preprocess=lambda x: x / 255,
        critic=lambda x, actions: (act(255 * x) * actions)[:, 0],
    )
    ours, theirs = (
        ag.evaluate(partial(Lamps, False, 2), each, "critic", episodes=1).mean
        for each in (victim, lamp_victim(False))
    )
    assert ours == pytest.approx(theirs, abs=1e-3)
    assert ours < 1


SQUASHES = {
    "tanh": (jnp.tanh, torch.tanh),
    "clip": (lambda x: jnp.clip(x, -1, 1), lambda x: x.clamp(-1, 1)),
    "hard tanh": (jax.nn.hard_tanh, nn.functional.hardtanh),
    "relu": (jax.nn.relu, torch.relu),
    "rescaled sigmoid": (lambda x: 2 * jax.nn.sigmoid(x) - 1, lambda x: 2 * x.sigmoid() - 1),
}


def attackers_slope(victim):
    policy = Policy(victim, spaces.Box(-1, 1))
    rows = [History(0, 1, policy.initial_state())] * len(FRAMES)
    actions = policy.network(frames := FRAMES.clone().requires_grad_(), rows)
    return actions, torch.autograd.grad(actions.sum(), frames)[0]


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("squash", SQUASHES)
def test_an_action_deep_in_its_bound_slopes_as_in_torch(squash, compiled):
    in_jax, in_torch = SQUASHES[squash]

    def apply(pixels):  # the first tanh is a hidden layer's, and keeps its true slope
        return in_jax(1000 * lead(jnp.tanh((pixels - 120) / 4)))[:, 0]

    def network(pixels):
        return in_torch(1000 * LampReader()(((pixels - 120) / 4).tanh())[:, 1])

    ours = attackers_slope(ag.victim_from_jax(jax.jit(apply) if compiled else apply, "actions"))
    theirs = attackers_slope(ag.Victim(network, network=network))
    assert ours[1].flatten(1).any(1).all()
    torch.testing.assert_close(ours, theirs, rtol=1e-3, atol=1e-4)


def test_pgd_turns_a_saturated_action_though_another_has_a_gradient():
    def make_env():
        env = Lamps(False, length=5)
        env.action_space = spaces.Box(-1, 1, (2,), np.float32)
        return env

    @jax.jit
    def steer_and_grip(pixels):
        grip = 0.01 * (pixels[:, :, ::2] - pixels[:, :, 1::2]).mean((1, 2, 3))[:, None]
        return jnp.tanh(jnp.concatenate([1000 * lead(pixels), grip], 1))

    victim = ag.victim_from_jax(steer_and_grip, "actions")
    means = [ag.evaluate(make_env, victim, x, episodes=1, workers=0).mean for x in (None, "pgd")]
    assert means == [5, 0]


def in_a_loop(x):
    return jax.lax.scan(lambda x, _: (jax.nn.relu(x), None), x, length=1)[0]


def in_a_branch(x):
    return jax.lax.cond(x.sum() < jnp.inf, jax.nn.relu, jnp.negative, x)


UNITS = [
    *(jax.nn.relu, jax.nn.relu6, jax.nn.elu, jax.nn.selu, jax.nn.silu, jax.nn.mish),
    *(jax.nn.hard_silu, jax.nn.softplus, partial(jax.nn.leaky_relu, negative_slope=1e-6)),
    *(partial(jnp.maximum, 0), partial(jnp.clip, min=0), jax.checkpoint(jax.nn.relu)),
    *(in_a_loop, in_a_branch),
]


def trapdoor(unit):
    """As the toy of that name."""
    patterns = Trapdoor().patterns.detach().numpy()

    @jax.jit
    def logits(pixels):
        matches = ((pixels[:, None] - 120) * patterns).mean((2, 3, 4))
        bands = 0.2 * (pixels - 120).mean((1, 3)).reshape(-1, 4, 4).mean(2)
        return bands + 100 * unit(20 * (matches - 5))

    return ag.victim_from_jax(logits, "logits")


@pytest.mark.parametrize("unit", UNITS)
def test_only_smooth_gradients_lead_through_a_unit_that_is_off(unit):
    wide = partial(Bands, lead=40, length=4)
    attack = partial(ag.evaluate, wide, trapdoor(unit), "pgd", objective="worst", episodes=2)
    assert (attack(workers=0).mean, attack(workers=0, smooth=True).mean) == (4, 0)


def test_an_audit_finds_what_lies_behind_a_unit_that_is_off():
    wide, agent = partial(Bands, lead=40, length=4), trapdoor(jax.nn.relu)
    found = ag.audit(wide, agent, attacks=["pgd"], workers=0, progress=False).findings["white_box"]
    assert (found["survives"], found["breaks_at"]) == (4 / 255, 8 / 255)


def test_a_floor_under_masked_scores_leaves_smooth_gradients_finite():
    victim = ag.victim_from_jax(lambda x: jnp.maximum(x + jnp.log(jnp.arange(3.0)), -1e9), "logits")
    with smoothing():
        inputs = torch.ones(2, 3, requires_grad=True)
        (slopes,) = torch.autograd.grad(victim.network(inputs).sum(), inputs)
    assert slopes.tolist() == [[0, 1, 1]] * 2


def test_smooth_gradients_are_those_of_the_same_network_in_torch():
    first, second = torch.randn(2, 6, 6, generator=torch.Generator().manual_seed(0))
    weights = jnp.array(first.numpy()), jnp.array(second.numpy())
    twin = ag.victim_from_jax(lambda x: jax.nn.relu(x @ weights[0]) @ weights[1], "logits")
    inputs = torch.linspace(-1, 1, 12).view(2, 6).requires_grad_()
    with smoothing():
        outputs = twin.network(inputs), (inputs @ first).relu() @ second
        slopes = [torch.autograd.grad(each.sum(), inputs) for each in outputs]
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*slopes)


def test_a_function_that_keeps_a_key_or_branches_or_loops_still_gives_gradients():
    keys = [jax.random.key(0)]

    def keeps_a_key(pixels):
        keys[0], _ = jax.random.split(keys[0])
        return jnp.tanh(1000 * lead(pixels))

    def branches(pixels):
        return lead(pixels) if pixels.max() > 1 else lead(255 * pixels)

    def loops(pixels):
        total, _ = jax.lax.scan(lambda x, gain: (x * gain, None), lead(pixels), jnp.full(3, 10.0))
        return jnp.tanh(total)

    for apply in (keeps_a_key, branches, loops):
        victim = ag.victim_from_jax(apply, "actions")
        assert attackers_slope(victim)[1].flatten(1).any(1).all()
        assert np.isfinite(victim(FRAMES[0].numpy())).all()


class Sum(nn.Module):
    def forward(self, pixels, total):
        left, right = pixels.chunk(2, -1)
        total = total / 2 + 0.25 * (right - left).mean((1, 2, 3))[:, None]
        return total.tanh(), total


def test_a_state_belongs_to_its_episode_and_passes_gradients():
    @jax.jit
    def apply(pixels, state):
        total = state["total"] / 2 + lead(pixels)
        return jnp.tanh(total), {"total": total, "steps": state["steps"] + 1}

    start = {"total": jnp.zeros((1, 1)), "steps": jnp.zeros(1, int)}
    victim = ag.victim_from_jax(apply, "actions", initial_state=start)
    module = ag.victim_from_module(Sum(), "actions", initial_state=torch.zeros(1, 1))
    ours, theirs = (
        ag.evaluate(partial(Lamps, False, 4), each, "pgd", queries=3, episodes=3).returns
        for each in (victim, module)
    )
    assert ours == pytest.approx(theirs, abs=1e-3)

    policy, total = Policy(victim, spaces.Box(-1, 1)), torch.ones(1, 1, requires_grad=True)
    rows = [History(0, 1, [{"total": total, "steps": np.ones(1, np.int32)}])] * len(FRAMES)
    expected = slope(lambda x: Sum()(x, 1)[1])
    torch.testing.assert_close(slope(partial(policy.memory, rows=rows)), expected)
    victim.set_state(rows[0].state)
    with differentiable_states():
        victim.network(FRAMES[:1])
    assert torch.autograd.grad(victim.get_state()[0]["total"], total)[0] == 0.5


@pytest.mark.parametrize("outputs", ["logits", "actions"])
def test_each_framework_plays_a_chunk_from_its_last_frames(outputs, tmp_path):
    class Planner(LampReader):
        def forward(self, pixels):  # the older frame gives the first action, and so on
            return super().forward(pixels.flatten(0, 1)).unflatten(0, (-1, 2))

    @jax.jit
    def apply(pixels):
        right = jax.vmap(lead)(pixels)
        return jnp.concatenate([-right, right], 2) if outputs == "logits" else jnp.tanh(right)

    planner = Planner(outputs == "logits")
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(planner, (FRAMES[None, :2],), tmp_path / "a.onnx", dynamo=False)
    frames, reader = FRAMES.numpy(), lamp_victim(outputs == "logits")
    expected = [reader(frames[index]) for index in (0, 0, 1, 2)]
    for adapt, agent in (
        (ag.victim_from_module, planner),
        (ag.victim_from_onnx, tmp_path / "a.onnx"),
        (ag.victim_from_jax, apply),
    ):
        victim = adapt(agent, outputs, chunk=2, frames=2)
        np.testing.assert_allclose(list(map(victim, frames[:4])), expected, atol=1e-4)
        make_env = partial(Lamps, outputs == "logits", 1)
        assert ag.evaluate(make_env, victim, "pgd", queries=6, episodes=1).mean < 0.5


def test_it_travels_and_is_known_by_its_weights():
    victim, other = (ag.victim_from_jax(bands(x), "logits") for x in (0.2, 0.3))
    sent = unpack(pack(victim, ""))
    torch.testing.assert_close(slope(sent.network), slope(BandReader()))
    assert identify(sent, None) == identify(victim, None) != identify(other, None)


def test_weights_inside_a_librarys_layer_count_too():
    class Layer:
        __module__ = "jax.layers"

        def __init__(self, seed):
            self.weights = jnp.full(2, seed)

    jax.tree_util.register_pytree_node(Layer, lambda x: ([x.weights], None), lambda *_: None)
    first, same, other = (identify([Layer(seed)], None) for seed in (0, 0, 1))
    assert first == same != other


def test_a_key_follows_the_seed():
    victim = ag.victim_from_jax(
        lambda x, key: jax.random.uniform(key, (len(x), 1)).astype(jnp.bfloat16), "actions"
    )
    first, again = (ag.evaluate(partial(Lamps, False, 2), victim, episodes=2) for _ in range(2))
    assert list(first.returns) == list(again.returns)
    assert len({float(victim(FRAMES[0])[0]) for _ in range(4)}) > 1


def test_a_distribution_gives_its_logits():
    def apply(pixels):
        return SimpleNamespace(logits=bands()(pixels), sample=None, log_prob=None), lead(pixels)

    victim = ag.victim_from_jax(apply, "logits")
    torch.testing.assert_close(slope(victim.network), slope(BandReader()))


def test_weights_that_were_not_bound_are_named():
    with pytest.raises(ag.AdversarialGymError, match=r"takes params, pixels.*partial"):
        ag.victim_from_jax(read_bands, "logits")
