"""Agents that remember, read several frames or give chunks, as students and as their own."""

from functools import partial

import numpy as np
import pytest
import torch
from hardening_toys import Corner
from torch import nn
from toys import Hinted, hint_policy

import adversarial_gym as ag

harden = partial(
    ag.harden,
    epsilon=2 / 255,
    env_steps=400,
    episodes=6,
    workers=0,
    progress=False,
)
pytestmark = pytest.mark.usefixtures("few_episodes")


class Cue(Hinted):
    """The band is shown at the first step alone, and each step pays for naming it."""

    def __init__(self, length=3):
        super().__init__()
        self.length = length

    def draw(self):
        return np.full((3, 16, 16), 100, np.uint8) if self.time else super().draw()


class Rolling(Hinted):
    """The band moves down by one at each step."""

    def draw(self):
        wanted = (self.band + 1) % 4 if self.time else None
        image = super().draw()
        while wanted not in (None, self.band):
            image = super().draw()
        return image


class Remembering(Corner):
    def forward(self, pixels, state=None):
        scores = super().forward(pixels - 100)
        state = scores if state is None else state + 0.01 * scores
        return state, state


class Planning(Corner):
    def forward(self, pixels):
        scores = super().forward(pixels - 100)
        return torch.stack([scores.roll(step, 1) for step in range(5)], 1)


class Stacking(Corner):
    def forward(self, frames):
        return super().forward(frames[:, 0] - 100)


AGENTS = {
    "memory": (Cue, Remembering, {}),
    "chunks": (Rolling, Planning, {"chunk": 3}),
    "frames": (Cue, Stacking, {"frames": 3}),
}


@pytest.mark.parametrize("network", ["own", "shallow"])
@pytest.mark.parametrize("kind", AGENTS)
@pytest.mark.usefixtures("no_proof")
def test_it_is_hardened_and_still_knows_the_cue(kind, network, tmp_path):
    make_env, module, options = AGENTS[kind]
    victim = ag.victim_from_module(module(), "logits", **options)
    robust = harden(make_env, victim, network=network, samples_per_step=7)
    length = make_env().length
    play = partial(ag.evaluate, make_env, episodes=8, workers=0)
    attack = {"attack": "pgd", "epsilon": 2 / 255, "queries": 4}
    assert play(victim, **attack).mean < length / 2
    assert play(robust, **attack).mean == length
    assert (robust.recurrent, robust.cadence) == (victim.recurrent, victim.cadence)
    if network != "own":
        robust = ag.load_victim(robust.save(tmp_path))
    assert play(robust).mean == length


@pytest.mark.usefixtures("no_proof")
@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
def test_an_agent_that_hides_its_memory_and_gives_only_actions_gets_a_student(tmp_path):
    seen = []

    def policy(frame):
        seen.append(hint_policy(frame))
        return seen[0]

    make_env = partial(Cue, 4)
    robust = harden(make_env, ag.Victim(policy, reset=seen.clear), samples_per_step=10)
    assert ag.evaluate(make_env, robust, episodes=8).mean == 4
    robust.export(tmp_path / "robust.pt2")
    agent, state = torch.export.load(tmp_path / "robust.pt2").module(), torch.zeros(1, 128)
    frame = (env := make_env()).reset(seed=7)[0]
    for _ in range(4):
        action, state = agent(torch.tensor(frame)[None], state)
        frame, reward, *_ = env.step(int(action))
    assert reward == 1


@pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning")
def test_what_only_writes_to_a_memory_learns_through_time():
    class Late(nn.Module):
        def __init__(self):
            super().__init__()
            self.writer, self.now = Corner(), Corner(0.01).requires_grad_(False)

        def forward(self, pixels, state=None):
            scores = self.now(pixels - 100) + (0 if state is None else state)
            return scores, self.writer(pixels - 100)

    sizes = {"env_steps": 200, "samples_per_step": 2, "episodes": 2, "max_steps": 2}
    robust = harden(Cue, ag.victim_from_module(Late(), "logits"), network="own", **sizes)
    assert robust.module.writer.weight[:, 4:].diag().min() > 0
