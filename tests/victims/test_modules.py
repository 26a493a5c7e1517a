"""Modules as people export them."""

import sys
from types import ModuleType

import pytest
import torch
from tensordict.nn import TensorDictModule
from torch import nn
from torch.distributions import Categorical
from torchrl.modules import DistributionalQValueActor
from toys import SHAPE, CleanRLPPO, LampReader, Lamps

import adversarial_gym as ag
from adversarial_gym.runtime.remote import pack, unpack

EXAMPLE = (torch.zeros(1, *SHAPE),)


class WithValue(LampReader):
    def forward(self, pixels):
        return super().forward(pixels), pixels.mean((1, 2, 3))


class AsDistribution(LampReader):
    def forward(self, pixels):
        return Categorical(logits=super().forward(pixels))


class CleanRLWithLSTM(CleanRLPPO):
    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(2, 2)

    def get_action_and_value(self, x, lstm_state, done, action=None):
        remembered, lstm_state = self.lstm((features := self.network(x))[None], lstm_state)
        return self.actor(features + 0.1 * remembered[0]).argmax(1), None, None, None, lstm_state


class Atoms(LampReader):
    def forward(self, pixels):
        values = super().forward(pixels)
        return torch.stack([-values, values], 1)


def logits(module):
    return ag.victim_from_module(module, "logits")


AGENTS = {
    "traced": lambda: logits(torch.jit.trace(LampReader(), EXAMPLE)),
    "frozen": lambda: logits(torch.jit.freeze(torch.jit.trace(LampReader().eval(), EXAMPLE))),
    "exported": lambda: logits(torch.export.export(LampReader(), EXAMPLE)),
    "with a value": lambda: logits(WithValue()),
    "a distribution": lambda: logits(AsDistribution()),
    "CleanRL's PPO": lambda: logits(CleanRLPPO()),
    "CleanRL's LSTM": lambda: logits(CleanRLWithLSTM()),
    "distributional": lambda: ag.victim_from_torchrl(
        DistributionalQValueActor(
            TensorDictModule(Atoms(), ["pixels"], ["action_value"]),
            torch.tensor([-1.0, 1.0]),
            action_space="one-hot",
        )
    ),
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("name", AGENTS)
def test_it_plays_and_gives_gradients_also_after_a_trip_to_a_worker(name):
    victim = unpack(pack(AGENTS[name](), ""))
    options = {"episodes": 2, "batch": 1 if victim.recurrent else 2}
    clean, attacked = (
        ag.evaluate(lambda: Lamps(length=3), victim, a, **options) for a in (None, "pgd")
    )
    assert (clean.mean, attacked.mean) == (3, 0)


def test_everything_works_under_inference_mode():
    victim = ag.victim_from_module(LampReader(False), "actions")
    with torch.inference_mode():
        assert ag.evaluate(lambda: Lamps(False, 3), victim, "pgd", episodes=1).mean < 1


def test_a_preprocessing_module_learns_nothing_from_probes():
    norm = nn.BatchNorm2d(3)
    ag.evaluate(
        Lamps, ag.victim_from_module(LampReader(), "logits", preprocess=norm), "pgd", max_steps=1
    )
    assert (norm.training, norm.running_mean.any()) == (True, False)


def test_a_drq_v2_snapshot_is_read_without_its_code_and_runs_none(tmp_path, monkeypatch):
    code = ModuleType("drqv2")
    for name, base in (("Agent", object), ("Part", nn.Module)):
        setattr(code, name, type(name, (base,), {"__module__": "drqv2"}))

    class Trap:
        def __reduce__(self):
            return (tmp_path / "sprung").touch, ()

    agent = code.Agent()
    agent.encoder, agent.actor = code.Part(), code.Part()
    agent.encoder.convnet = nn.Sequential(nn.Conv2d(3, 2, 3, 2))
    agent.actor.trunk = nn.Sequential(nn.Linear(98, 4), nn.LayerNorm(4))
    agent.actor.policy = nn.Sequential(nn.Linear(4, 1))
    agent.optimiser = torch.optim.Adam(agent.actor.parameters())
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "drqv2", code)
        torch.save({"agent": agent, "timer": Trap()}, tmp_path / "snapshot.pt")
    frame = Lamps().reset(seed=0)[0]
    assert ag.victim_from_drq(tmp_path / "snapshot.pt")(frame) == ag.victim_from_drq(agent)(frame)
    assert not (tmp_path / "sprung").exists()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", [nn.Dropout, lambda: nn.BatchNorm2d(3)])
@pytest.mark.parametrize("export", [torch.export.export, torch.jit.trace])
def test_a_module_that_was_exported_in_train_mode_is_refused(export, layer):
    module = nn.Sequential(layer(), LampReader())
    with pytest.raises(ag.AdversarialGymError, match="train mode"):
        logits(export(module, EXAMPLE))
    assert logits(export(module.eval(), EXAMPLE)).network(EXAMPLE[0]).shape == (1, 2)
