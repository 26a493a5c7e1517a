"""The agent's own network is hardened in a copy, and saved as it came."""

import copy
import threading
from functools import partial

import numpy as np
import pytest
import torch
from hardening_toys import Reader
from sb3_contrib import RecurrentPPO
from stable_baselines3 import DQN, PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize
from tensordict import TensorDict
from torch import nn
from torchrl.modules import QValueActor
from toys import Bands, Hinted, Picture, Trapdoor, hint_policy

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.copying import copy_victim

EPSILON = 2 / 255
harden = partial(
    ag.harden,
    network="own",
    epsilon=EPSILON,
    env_steps=400,
    samples_per_step=6,
    episodes=6,
    progress=False,
)
brief = partial(harden, env_steps=200, samples_per_step=1, episodes=2, max_steps=3)
BRIEF = ["--network=own", "--env-steps=200", "--samples-per-step=1", "--episodes=2"]
BRIEF += ["--max-steps=2", "--workers=0"]
pytestmark = [
    pytest.mark.usefixtures("few_episodes"),
    pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning"),
]


NETWORK = Reader().eval()


def by_a_global(frame):
    return int(NETWORK(torch.tensor(frame)[None].float()).argmax())


def same(first, second):
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def test_close_q_values_batch_norm_and_frozen_parts(tmp_path):
    reader = Reader()
    reader.norm.requires_grad_(False)
    before = copy.deepcopy(reader.state_dict())
    robust = harden(Hinted, ag.victim_from_module(reader, "q-values"))
    clean, attacked = robust.proof.rows
    assert robust.proof.passed
    assert attacked["original"]["mean"] < 3 < 9 < attacked["student"]["mean"]
    assert clean["student"]["mean"] == 10
    assert same(reader.state_dict(), before)
    assert reader.training
    assert all(each.grad is None for each in (*reader.parameters(), *robust.module.parameters()))
    assert type(robust.module) is Reader
    assert same(robust.module.norm.state_dict(), reader.norm.state_dict())
    (deployed := Reader()).load_state_dict(torch.load(robust.save(tmp_path)))
    victim = ag.victim_from_module(deployed, "q-values")
    assert (
        ag.evaluate(Hinted, victim, "apgd", episodes=3, seed=50, queries=10, epsilon=EPSILON).mean
        > 9
    )


def test_a_weakness_behind_units_that_are_off_is_mended():
    wide, agent = partial(Bands, lead=40), ag.victim_from_module(Trapdoor(), "logits")
    robust = harden(wide, agent, epsilon=8 / 255, env_steps=800)
    attack = partial(ag.evaluate, wide, attack="pgd", objective="worst", smooth=True, episodes=3)
    assert (attack(agent).mean, attack(robust).mean) == (0, 10)
    assert robust.proof.passed


class Hidden(Reader):
    def forward(self, pixels):
        with torch.no_grad():
            normalised = self.norm(pixels)
        return self.head(normalised.detach())


def test_a_frozen_encoder_that_hides_its_gradients_is_seen_through():
    hidden = Hidden(gap=3).eval()
    robust = harden(Hinted, ag.victim_from_module(hidden, "logits"))
    assert same(robust.module.norm.state_dict(), hidden.norm.state_dict())
    (plain := Reader()).load_state_dict(robust.module.state_dict())
    assert (
        ag.evaluate(
            Hinted, ag.victim_from_module(plain, "logits"), "pgd", episodes=2, epsilon=EPSILON
        ).mean
        > 9
    )


@pytest.mark.usefixtures("no_proof")
def test_a_wholly_frozen_network_in_half_precision_learns():
    reader = Reader(gap=3).bfloat16().requires_grad_(False)
    robust = harden(Hinted, ag.victim_from_module(reader, "logits"))
    assert ag.evaluate(Hinted, robust, "pgd", episodes=2, epsilon=EPSILON, queries=4).mean > 9
    assert {(x.dtype, x.requires_grad) for x in robust.module.parameters()} == {
        (torch.bfloat16, False)
    }


def test_a_copy_acts_by_its_own_weights_wherever_the_functions_keep_them():
    network, lock = Reader().eval(), threading.Lock()

    def in_a_closure(frame):
        with lock:
            return int(network(torch.tensor(frame)[None].float()).argmax())

    frame = (env := Hinted()).reset(seed=0)[0]
    for policy, module in ((in_a_closure, network), (by_a_global, NETWORK)):
        victim = ag.Victim(policy, network=module)
        twin = copy_victim(victim)
        twin.module.head.bias.data[(env.band + 1) % 4] = 9
        assert (victim(frame), twin(frame)) == (env.band, (env.band + 1) % 4)


@pytest.mark.usefixtures("no_proof")
@pytest.mark.parametrize("tie", ["memory", "tensordict"])
def test_tied_weights_stay_tied_so_that_no_stale_twin_is_loaded_over_them(tie):
    reader = Reader(gap=3).eval()
    if tie == "memory":
        reader.decoder = nn.ParameterList([reader.head.weight.detach().T])
    else:
        reader.decoder = TensorDict.from_module(reader.head, as_module=True)
    robust = brief(Hinted, ag.victim_from_module(reader, "logits"))
    assert not torch.equal(reader.head.weight, robust.module.head.weight)
    reader.load_state_dict(robust.module.state_dict())
    assert torch.equal(reader.head.weight, robust.module.head.weight)


@pytest.mark.usefixtures("no_proof")
def test_the_module_is_found_and_a_resumed_run_has_its_weights(tmp_path):
    victim = ag.Victim(by_a_global, network=lambda pixels: NETWORK(pixels))
    first, again = (brief(Hinted, victim, run_dir=tmp_path).module for _ in range(2))
    assert same(first.state_dict(), again.state_dict())
    assert not same(first.state_dict(), NETWORK.state_dict())


@pytest.mark.parametrize(
    ("agent", "words"),
    [
        (hint_policy, "needs the gradients of a torch module"),
        (ag.Victim(hint_policy, network=NETWORK), "does not act by"),
    ],
)
def test_an_agent_that_new_weights_would_not_change_is_refused(agent, words):
    with pytest.raises(ag.AdversarialGymError, match=words):
        brief(Hinted, agent)


@pytest.mark.usefixtures("no_proof")
def test_the_command_saves_an_sb3_model_with_its_statistics(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    envs = VecNormalize(make_vec_env(Picture, seed=0))
    options = {"n_steps": 8, "batch_size": 8, "n_epochs": 1, "policy_kwargs": {"net_arch": [4]}}
    model = PPO("MlpPolicy", envs, seed=0, **options).learn(8)
    model.save("agent.zip")
    envs.save("vecnormalize.pkl")
    command = ["harden", "toys:Picture", "--victim=agent", *BRIEF]
    assert main([*command, "--out=agent.zip"]) == main([*command, "--out=."]) == 2
    assert main([*command, "--out=robust"]) == 0
    loaded = PPO.load("robust/agent.zip")
    assert loaded.num_timesteps == 8
    assert not torch.equal(loaded.policy.action_net.weight, model.policy.action_net.weight)
    # A model that has just trained holds tensors that torch will not copy.
    robust = brief(Picture, model, max_steps=2, workers=0)
    assert same(
        PPO.load(robust.save("new/robust.zip")).policy.state_dict(), robust.module.state_dict()
    )
    play = partial(ag.evaluate, Picture, episodes=1)
    assert play("robust").returns == play(ag.victim_from_sb3(loaded, vec_normalize=envs)).returns
    assert play("new/robust.zip").returns == pytest.approx(play(robust).returns)


def dqn(_):
    return DQN("MlpPolicy", Hinted(), buffer_size=1, policy_kwargs={"net_arch": [4]}, seed=0)


def recurrent_ppo(_):
    sizes = {"net_arch": [], "lstm_hidden_size": 4}
    return RecurrentPPO("MlpLstmPolicy", Hinted(), n_steps=128, policy_kwargs=sizes, seed=0)


def torchrl_actor(_):
    return QValueActor(Reader(), in_keys=["pixels"], action_space="categorical")


def exported(_):
    return ag.victim_from_module(
        torch.export.export(Reader().eval(), (torch.rand(1, 3, 16, 16),)), "logits"
    )


def scripted(_):
    return ag.victim_from_module(
        torch.jit.trace(Reader().eval(), torch.rand(2, 3, 16, 16)), "logits"
    )


def checkpoint(folder):
    return ag.load_victim(brief(Hinted, hint_policy, network="shallow").save(folder / "student"))


@pytest.mark.usefixtures("no_proof")
@pytest.mark.parametrize(
    "build", [dqn, recurrent_ppo, torchrl_actor, exported, scripted, checkpoint]
)
def test_the_weights_load_into_the_agent_which_then_answers_as_the_copy(build, tmp_path):
    agent, frames = as_victim(build(tmp_path)), torch.rand(1, 3, 16, 16) * 255
    robust = brief(Hinted, agent)
    saved = robust.save(tmp_path / "robust")
    assert not same(agent.module.state_dict(), robust.module.state_dict())
    if build is checkpoint:
        agent = ag.load_victim(saved)
    else:
        agent.module.load_state_dict(torch.load(saved))
    assert torch.equal(agent.network(frames), robust.network(frames))


@pytest.mark.usefixtures("no_proof")
def test_a_drq_agents_weights_keep_their_names(tmp_path):
    with seeded_globals(0):
        encoder = nn.ModuleDict({"convnet": nn.Sequential(nn.Conv2d(3, 2, 3, 2))})
        trunk = nn.Sequential(nn.Linear(2 * 7 * 7, 5), nn.LayerNorm(5), nn.Tanh())
        actor = nn.ModuleDict({"trunk": trunk, "policy": nn.Sequential(nn.Linear(5, 1))})
    victim = ag.victim_from_drq(actor.state_dict(), encoder=encoder.state_dict())
    robust = brief(partial(Hinted, False), victim)
    nn.ModuleDict({"actor": actor, "encoder": encoder}).load_state_dict(robust.module.state_dict())
    frame = Hinted().reset(seed=0)[0]
    maps = encoder["convnet"](torch.tensor(frame)[None] / 255 - 0.5).relu().flatten(1)
    action = actor["policy"](trunk(maps)).tanh().item()
    assert robust(frame) == pytest.approx(action, abs=1e-5) != victim(frame)
    assert np.array_equal(ag.victim_from_drq(robust.save(tmp_path))(frame), robust(frame))
