"""Agents that remember, and did not say so."""

from collections import deque
from functools import partial

import numpy as np
import pytest
import torch
from toys import LampReader, Lamps, Recall, lamp_policy, play, with_a_global

import adversarial_gym as ag

make_env = partial(Recall, length=6)


def with_a_queue():
    planned = deque([0])

    def policy(observation):
        planned.append(lamp_policy(observation))
        return planned.popleft()

    return policy


def with_a_late_attribute():
    class Agent:
        def act(self, observation):
            before, self.frame = getattr(self, "frame", None), observation
            return 0 if before is None else lamp_policy(before)

    return Agent().act


def with_a_hidden_tensor():
    class Module(LampReader):
        hidden = torch.tensor([[1.0, 0]])

        def forward(self, pixels):
            logits, self.hidden = self.hidden, super().forward(pixels)
            return logits + 0.1 * self.hidden

    return ag.victim_from_module(Module(), "logits")


class Scripted(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden = torch.tensor([[1.0, 0]])

    def forward(self, pixels):
        before = self.hidden
        self.hidden = torch.stack([half.mean((1, 2, 3)) for half in pixels.chunk(2, -1)], 1)
        return before + 0.01 * self.hidden


def with_a_scripted_attribute():
    return ag.victim_from_module(torch.jit.script(Scripted()), "logits")


AGENTS = [
    with_a_global,
    with_a_scripted_attribute,
    with_a_queue,
    with_a_late_attribute,
    with_a_hidden_tensor,
]


@pytest.mark.parametrize("agent", AGENTS)
def test_probes_leave_no_trace_and_each_episode_starts_fresh(agent):
    found = ag.evaluate(make_env, agent(), "steer", epsilon=1 / 255, queries=40, episodes=4)
    assert found.returns == [6] * 4


@pytest.mark.parametrize("agent", AGENTS)
def test_a_wrapper_undoes_its_probes_too(agent):
    policy = agent()
    env = ag.AdversarialObservationWrapper(
        make_env(), "steer", victim=policy, epsilon=1 / 255, queries=40
    )
    assert sum(play(env, policy)[1]) == 6


@pytest.mark.parametrize("agent", [with_a_global, with_a_queue])
def test_the_memory_goes_with_the_agent_to_a_worker(agent):
    options = {"attacks": [("steer", {"queries": 32})], "epsilons": [1 / 255], "episodes": 2}
    found = ag.audit(make_env, agent(), workers=1, progress=False, **options).findings
    assert (found["clean"]["mean"], found["black_box"]["survives"]) == (6, 1 / 255)


def test_an_agent_that_only_counts_its_steps_has_memory_too():
    steps = 0

    def policy(observation):
        nonlocal steps
        steps += 1
        return lamp_policy(observation) if steps <= 100 else 0

    assert ag.evaluate(Lamps, policy, "steer", epsilon=1 / 255, queries=40, episodes=6).mean == 20


def test_a_fragile_agent_with_memory_breaks():
    class Smoothing(LampReader):
        hidden = 0

        def forward(self, pixels):
            self.hidden = 0.3 * self.hidden + super().forward(pixels)
            return self.hidden

    victim = ag.victim_from_module(Smoothing(), "logits")
    options = {"attacks": ["pgd"], "epsilons": [1 / 255, 8 / 255], "workers": 0, "progress": False}
    found = ag.audit(lambda: Lamps(length=5), victim, episodes=2, **options).findings["white_box"]
    assert (found["survives"], found["breaks_at"]) == (1 / 255, 8 / 255)


def test_with_only_a_reset_it_is_probed_all_the_same():
    state = {"last": 0}

    def policy(observation):
        action, state["last"] = state["last"], lamp_policy(observation)
        return action

    victim = ag.Victim(policy, reset=lambda: state.update(last=0))
    assert ag.evaluate(make_env, victim, "steer", epsilon=1 / 255, queries=40, episodes=2).mean == 6


def test_a_module_that_takes_its_state_gives_gradients():
    class Recurrent(LampReader):
        def forward(self, pixels, state):
            logits = super().forward(pixels) + (0 if state is None else 0.1 * state)
            return logits, logits

    victim = ag.victim_from_module(Recurrent(), "logits")
    assert [ag.evaluate(Lamps, victim, each, episodes=1).mean for each in (None, "pgd")] == [20, 0]


def test_memory_that_cannot_be_copied_is_refused_by_name():
    def lagging():
        action, observation = 0, (yield)
        while True:
            following = lamp_policy(observation)
            observation, action = (yield action), following

    running = lagging()
    next(running)
    with pytest.raises(ag.AdversarialGymError, match=r"get_state=.*set_state="):
        ag.evaluate(make_env, lambda observation: running.send(observation), "steer")


def test_memory_in_a_file_is_refused_or_with_a_reset_never_probed(tmp_path):
    (file := tmp_path / "state").write_text("0")

    def policy(observation):
        action = int(file.read_text())
        file.write_text(str(lamp_policy(observation)))
        return action

    with pytest.raises(ag.AdversarialGymError, match="cannot be copied"):
        ag.evaluate(make_env, policy, "steer")
    victim = ag.Victim(policy, reset=lambda: file.write_text("0"))
    with pytest.raises(ag.AdversarialGymError, match=r"attacks apply: .*darkness, optimal"):
        ag.evaluate(make_env, victim, "steer")
    assert ag.evaluate(make_env, victim, "darkness").mean == 6


def test_a_counter_and_a_generator_are_no_memory():
    calls, rng = [], np.random.default_rng(0)

    def policy(observation):
        calls.append(1)
        return int(rng.integers(2))

    found = ag.evaluate(Lamps, policy, episodes=3, batch=3)
    assert len(calls) == 60
    assert rng.random() == np.random.default_rng(0).random(31)[-1]  # 60 draws of 32 bits
    assert len(set(found.returns)) > 1
