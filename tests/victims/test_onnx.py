"""ONNX files as torch, Stable-Baselines3 and ML-Agents export them."""

import json
import os
import warnings
from functools import partial

import gymnasium as gym
import numpy as np
import onnx
import pytest
import stable_baselines3 as sb3
import torch
from gymnasium import spaces
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecFrameStack
from torch import nn
from toys import LampReader, Lamps, Picture, Samples, play

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.runtime.remote import pack, unpack
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.policy import Policy

os.environ["ORT_DISABLE_TELEMETRY"] = "1"
runtime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.filterwarnings("error::adversarial_gym.AttackWarning")
FRAMES = 100 + 40 * torch.rand(5, 3, 16, 16, generator=torch.Generator().manual_seed(0))


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)  # to export
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)


class Calling(nn.Module):
    def __init__(self, function, **parts):
        super().__init__()
        self.function, self.parts = function, nn.ModuleDict(parts)

    def forward(self, *inputs):
        return self.function(*inputs)


def export(module, *inputs, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), inputs, "agent.onnx", **{"dynamo": False, **options})
    return "agent.onnx"


def cnn(outputs):
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, outputs))


def slope(network, frames):
    """That of the lead of the first output over the others, which no normalising changes."""
    outputs = network(frames := frames.clone().requires_grad_()).flatten(1)
    lead = outputs[:, 0] - outputs[:, 1]
    return torch.autograd.grad(lead.sum(), frames)[0]


def assert_same_slopes(first, second, frames=FRAMES):
    expected = slope(second, frames)
    assert expected.any()
    torch.testing.assert_close(slope(first, frames), expected, rtol=0, atol=1e-3 * expected.max())


def test_a_path_a_session_and_the_command_are_attacked_alike(capsys):
    file = export(LampReader(), FRAMES[:1])
    with open(file, "rb") as stream:
        agents = [file, *map(runtime.InferenceSession, (file, stream.read())), onnx.load(file)]
    for agent in agents:
        means = [ag.evaluate(Lamps, agent, x, episodes=1, max_steps=3).mean for x in (None, "pgd")]
        assert means == [3, 0]
    command = "toys:Lamps --victim agent.onnx --attack pgd --no-controls --episodes 1 --json"
    assert main(["evaluate", *command.split()]) == 0
    assert [each["mean"] for each in json.loads(capsys.readouterr().out)["results"]] == [20, 0]


@pytest.mark.parametrize("rows", [1, 2, None])
@pytest.mark.parametrize("mixes", [False, True])
def test_any_batch_answers_as_its_rows_do(rows, mixes):
    network = cnn(3)

    def scores(x):  # the mean is over a batch of one, which must not grow
        centre = x.mean() if mixes and rows != 2 else 120
        return network((x - centre).reshape(rows or -1, 3, 16, 16))

    axes = {"input_names": ["x"], "dynamic_axes": None if rows else {"x": {0: "batch"}}}
    victim = ag.victim_from_onnx(export(Calling(scores, n=network), FRAMES[: rows or 1], **axes))

    def alone(frames):
        return torch.cat([scores(each.expand(rows or 1, -1, -1, -1))[:1] for each in frames])

    torch.testing.assert_close(victim.network(FRAMES), alone(FRAMES), rtol=1e-4, atol=1e-4)
    assert_same_slopes(victim.network, alone)


def test_it_travels_with_its_external_weights_and_is_known_by_them():
    def saved(network):
        model = onnx.load(export(network, FRAMES[:1]))
        onnx.save(
            model, "agent.onnx", save_as_external_data=True, location="data", size_threshold=0
        )
        victim = ag.victim_from_onnx(runtime.InferenceSession("agent.onnx"))
        os.remove("data")
        return victim

    victim = saved(network := cnn(2))
    sent = unpack(pack(victim, ""))
    assert_same_slopes(sent.network, network)
    assert identify(sent, None) == identify(victim, None) != identify(saved(cnn(2)), None)


def test_a_session_is_not_taken_for_a_later_file():
    session = runtime.InferenceSession(export(cnn(2), FRAMES[:1]))
    export(cnn(2), FRAMES[:1])
    with pytest.raises(ag.AdversarialGymError, match="has changed"):
        ag.victim_from_onnx(session)


@pytest.mark.parametrize(
    ("algorithm", "actions", "dynamo"),
    [
        (sb3.PPO, spaces.Discrete(3), True),
        (sb3.PPO, spaces.Discrete(3), False),
        (sb3.PPO, spaces.MultiDiscrete([2, 3]), False),
        (sb3.PPO, spaces.MultiBinary(3), False),
        (sb3.PPO, spaces.Box(-1e-3, 1e-3, (2,)), False),
        (sb3.DQN, spaces.Discrete(3), False),
        (sb3.SAC, spaces.Box(2, 6, (2,)), False),
    ],
)
def test_an_export_of_sb3_plays_and_slopes_as_its_model(algorithm, actions, dynamo):
    venv = VecFrameStack(make_vec_env(make_env := partial(Picture, actions)), 2)
    small = {"n_steps": 64} if algorithm is sb3.PPO else {"buffer_size": 1}
    model = algorithm("CnnPolicy", venv, seed=0, **small)
    policy = model.policy.actor if algorithm is sb3.SAC else model.policy
    module = Calling(partial(policy, deterministic=True), policy=policy)
    file = export(module, torch.zeros(1, 6, 36, 36), dynamo=dynamo)
    frames = 255 * torch.rand(3, 36, 36, 6)
    # The stack is added to a bare env, as for the model.
    with open_engine(make_env if algorithm is not sb3.DQN else lambda: venv, file) as engine:
        victim, pixels = engine.testbed.victim, frames.byte().numpy()
        expected = model.predict(pixels, deterministic=True)[0]
        np.testing.assert_allclose(victim.batched_policy(pixels), expected, atol=1e-5)
        assert_same_slopes(victim.network, ag.victim_from_sb3(model).network, frames)


class Unity(nn.Module):
    """The inputs and outputs of an ML-Agents actor with a camera, a vector and a memory."""

    def __init__(self):
        super().__init__()
        self.eye, self.lstm, self.head = cnn(6), nn.LSTM(8, 4, batch_first=True), nn.Linear(4, 7)

    def step(self, image, vector, masks, memory):
        features = torch.cat([9 * self.eye(image), vector], 1)[:, None]
        seen, state = self.lstm(features, tuple(x.transpose(0, 1) for x in memory.split(4, -1)))
        mean, logits = (9 * self.head(seen[:, 0])).split([2, 5], 1)
        return mean / 3, logits * masks - 1e8 * (1 - masks), torch.cat(state, -1).transpose(0, 1)

    def forward(self, *inputs):
        mean, logits, memory = self.step(*inputs)
        branches = [each.softmax(-1) for each in logits.split([2, 3], 1)]
        drawn = torch.cat([each.multinomial(1) for each in branches], 1)
        best = torch.cat([each.argmax(1, keepdim=True) for each in branches], 1)
        return torch.tensor([3.0]), mean + torch.randn_like(mean), mean, drawn, best, memory


def test_an_export_of_ml_agents_gets_fractions_masks_and_its_memory():
    inputs = ["obs_0", "obs_1", "action_masks", "recurrent_in"]
    kinds = [f"{x}{y}_actions" for y in ("continuous", "discrete") for x in ("", "deterministic_")]
    file = export(
        actor := Unity(),
        *(FRAMES[:1], torch.zeros(1, 2), torch.ones(1, 5), torch.zeros(1, 1, 8)),
        input_names=inputs,
        output_names=["version_number", *kinds, "recurrent_out"],
        dynamic_axes={name: {0: "batch"} for name in inputs},
        opset_version=9,
    )
    image, vector = spaces.Box(0, 255, (16, 16, 3), np.uint8), spaces.Box(-1, 1, (2,))
    env = Samples(spaces.Dict(speed=vector, view=image, action_masks=spaces.MultiBinary(5)))
    env.action_space = spaces.Tuple([spaces.MultiDiscrete([2, 3]), spaces.Box(-9, 9, (2,))])
    with open_engine(lambda: env, file) as engine:
        victim, memory = engine.testbed.victim, torch.zeros(1, 1, 8)
    for seen in play(env)[0]:
        view, speed, masks = (
            torch.tensor(seen[key])[None].float() for key in ("view", "speed", "action_masks")
        )

        def step(view, given=(speed, masks, memory)):
            return actor.step(view.movedim(-1, 1) / 255, *given)

        mean, logits, memory = step(view)
        state, memory = victim.get_state(), memory.detach()
        choices, steering = victim(seen)
        assert choices.tolist() == [each.argmax() for each in logits[0].split([2, 3])]
        assert steering == pytest.approx(mean[0].detach().numpy(), abs=1e-4)
    batch, rows = {"speed": speed, "action_masks": masks}, [History(0, 1, state)]
    remembered = partial(Policy(victim, env.action_space).memory, rows=rows)
    assert_same_slopes(lambda x: remembered({**batch, "view": x}), lambda x: step(x)[2], view)


@pytest.mark.parametrize("dynamic", [False, True])
def test_an_unnamed_state_is_kept_for_each_episode(dynamic):
    eye, gru = cnn(4), nn.GRU(4, 2, num_layers=2)

    def forward(pixels, hidden):
        seen, hidden = gru(eye(pixels - 125)[None], hidden)
        return seen[0, :, :1], hidden

    module, start = Calling(forward, eye=eye, gru=gru), torch.zeros(2, 1, 2)
    axes = {"dynamic_axes": {"x": {0: "n"}, "h": {1: "n"}, "y": {1: "n"}}} if dynamic else {}
    file = export(module, FRAMES[:1], start, input_names=[*"xh"], output_names=[*"ay"], **axes)
    victims = (
        ag.victim_from_onnx(file),
        ag.victim_from_module(module, "actions", initial_state=start),
    )
    ours, theirs = (ag.evaluate(partial(Lamps, False, 4), x, episodes=3).returns for x in victims)
    assert ours == pytest.approx(theirs, abs=1e-4)

    def memory(victim, frames):
        policy = Policy(victim, spaces.Box(-1, 1))
        rows = [History(0, 0, policy.initial_state()) for _ in frames]
        policy.act(FRAMES.flip(0), rows)
        return policy.memory(frames, rows)

    assert_same_slopes(*(partial(memory, each) for each in victims))


def test_entries_go_to_inputs_by_name_before_shape():
    left, right = cnn(2), cnn(2)
    module = Calling(lambda a, b, c: (left(a) - right(b) + c, 2 * c), a=left, b=right)
    names = ["seen_wrist", "front", "proprioception"]
    file = export(module, FRAMES[:1], FRAMES[1:2], torch.zeros(1, 2), input_names=names)
    batch = {"front": FRAMES, "joints": torch.rand(5, 2), "wrist": FRAMES.flip(0)}
    expected = module(batch["wrist"], batch["front"], batch["joints"])[0]
    torch.testing.assert_close(
        ag.victim_from_onnx(file).network(batch), expected, atol=1e-4, rtol=0
    )


def test_a_numbered_input_takes_its_entry_of_a_tuple():
    network, names = cnn(2), ["obs_0", "obs_1"]
    module = Calling(lambda unread, x: network(x), n=network)
    victim = ag.victim_from_onnx(export(module, FRAMES[:1], FRAMES[1:2], input_names=names))
    assert_same_slopes(lambda x: victim.network((FRAMES.flip(0), x)), network)


def test_an_export_that_samples_follows_the_seed():
    reader = LampReader()
    file = export(
        Calling(lambda x: (reader(x) / 9).softmax(1).multinomial(1), r=reader), FRAMES[:1]
    )
    first, again = (ag.evaluate(Lamps, file, episodes=2).returns for _ in range(2))
    assert list(first) == list(again)
    assert 5 < np.mean(first) < 19


def test_noise_and_bytes_do_not_stop_gradients():
    network = cnn(2)
    noisy = Calling(lambda x: (y := network(x.float() / 255)) + torch.randn_like(y), n=network)
    victim = ag.victim_from_onnx(export(noisy, FRAMES[:1].byte()), "actions")
    assert_same_slopes(victim.network, lambda x: network(x / 255), FRAMES.round())


@pytest.mark.parametrize("reason", ["answers otherwise", "cannot be differentiated", "no argmax"])
def test_what_cannot_be_trusted_gives_no_gradients_and_still_plays(reason, monkeypatch):
    reader = LampReader()
    module = Calling(lambda x: (reader(x)[:, 1] > 0).long(), r=reader)
    broken = {"answers otherwise": lambda *_, **__: torch.ones(3, 2)}.get(reason)
    monkeypatch.setattr("onnx2pytorch.ConvertModel.forward", broken)
    with pytest.warns(ag.AttackWarning, match=reason):
        victim = ag.victim_from_onnx(
            export(module if reason == "no argmax" else reader, FRAMES[:1])
        )
    assert ag.Access.GRADIENTS not in victim.access(spaces.Discrete(2))
    assert ag.evaluate(Lamps, victim, episodes=1).mean == 20


def test_mistakes_are_named():
    file = export(cnn(2), FRAMES[:1], input_names=["eye"])
    small = partial(gym.wrappers.ResizeObservation, Picture(spaces.Discrete(2)), (8, 8))
    for call, cause in (
        (partial(ag.evaluate, small, file), r"'eye' takes \(3, 16, 16\).* holds \(8, 8, 3\)"),
        (partial(ag.evaluate, Lamps, "absent.onnx"), "Cannot read.*absent.onnx"),
        (partial(ag.victim_from_onnx, file, output_names=["q"]), "must be one of"),
    ):
        with pytest.raises(ag.AdversarialGymError, match=cause):
            call()
