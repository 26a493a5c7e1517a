"""Agents that remember, and did not say so."""

import array
import sqlite3
from collections import deque
from decimal import Decimal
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


def with_an_opaque_value():
    held = {"last": (Decimal(0),)}

    def policy(observation):
        (action,), held["last"] = held["last"], (Decimal(lamp_policy(observation)),)
        return int(action)

    return policy


def with_a_c_buffer():
    last = array.array("b", [0])

    def policy(observation):
        action, last[0] = last[0], lamp_policy(observation)
        return action

    return policy


def with_a_method_as_its_state():
    class Agent:
        def __init__(self):
            self.answer = self.left

        def left(self):
            return 0

        def right(self):
            return 1

        def __call__(self, observation):
            action, self.answer = self.answer(), (self.left, self.right)[lamp_policy(observation)]
            return action

    return Agent()


class Optional(torch.nn.Module):
    def forward(self, pixels, mask: torch.Tensor | None = None, hidden: torch.Tensor | None = None):
        now = torch.stack([half.mean((1, 2, 3)) for half in pixels.chunk(2, -1)], 1)
        return (torch.tensor([[1.0, 0.0]]) if hidden is None else hidden) + 0.01 * now, now


def with_an_optional_state():
    return ag.victim_from_module(Optional(), "logits")


def with_a_scripted_optional_state():
    return ag.victim_from_module(torch.jit.script(Optional()), "logits")


AGENTS = [
    with_an_opaque_value,
    with_a_c_buffer,
    with_a_method_as_its_state,
    with_an_optional_state,
    with_a_scripted_optional_state,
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


def test_a_c_object_that_cannot_be_copied_is_refused_also_inside_a_module():
    class Stored(LampReader):
        def __init__(self):
            super().__init__()
            self.store = sqlite3.connect(":memory:")

        def forward(self, pixels):
            (last,) = self.store.execute("pragma user_version").fetchone()
            self.store.execute(f"pragma user_version = {int(super().forward(pixels).argmax())}")
            return torch.eye(2)[None, last]

    with pytest.raises(ag.AdversarialGymError, match="cannot be copied"):
        ag.evaluate(make_env, ag.victim_from_module(Stored(), "logits"))


def test_an_optional_argument_that_may_be_memory_is_named():
    class Unclear(LampReader):
        def forward(self, pixels, z=None):
            return super().forward(pixels), z

    with pytest.warns(ag.AttackWarning, match="without z="):
        ag.evaluate(Lamps, ag.victim_from_module(Unclear(), "logits"), episodes=1)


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
