"""A slice of benchmarks/verdict_errors.py, and the ways in which an attack can be wasted."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from known_answers import Recaller, Task, check
from scipy.linalg import hadamard

import adversarial_gym as ag

audit = partial(ag.audit, attacks=["pgd"], workers=0, progress=False)


def bracket(task, victim=None, levels=(8,)):
    report = audit(task.factory(), victim or task.victim(), epsilons=[x / 255 for x in levels])
    ends = (report.findings["white_box"][end] for end in ("survives", "breaks_at"))
    return report, tuple(end and round(255 * end) for end in ends)


@pytest.mark.parametrize("seed", [13, 22])
def test_a_generated_task_gets_no_wrong_claim(seed):
    _, found = check(seed, attacks=["pgd"])
    assert not any(found[f"false {claim}"] for claim in ("break", "survival", "pass"))
    assert found["clear and decided"] == found["clear"]


@pytest.mark.parametrize(
    "task",
    [
        Task(0, "choice", 1, 6, decoy=10),
        Task(0, "choice", 1, 40, decoy=3, cost=10, cost_margin=6),
        Task(0, "joints", 1, 12, decoy=100, bound=100),
        Task(0, "memory", 2, 6, decoy=10),
    ],
    ids=["an equivalent action", "a costly action", "an idle joint", "a remembered cue"],
)
def test_the_attack_that_does_harm_is_found(task):
    report, ends = bracket(task)
    assert ends == (None, 8)
    assert report.findings["threshold"] == pytest.approx(0.75 if task.floor else 0.5, abs=0.1)
    assert report.worst_return == pytest.approx(task.worst(8), abs=0.1)


@pytest.mark.parametrize("bound", [10, np.inf])
def test_joints_that_only_fail_together_are_attacked_together(bound):
    patterns = torch.tensor(hadamard(64)[1:5].T / 64, dtype=torch.float32)

    class Arm(gym.Env):
        """It aims at 3 or 7. The last joint is idle, and the others' errors may add up to 1.2."""

        observation_space = gym.spaces.Box(0, 255, (1, 8, 8), np.uint8)
        action_space = gym.spaces.Box(-bound, bound, (4,))

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.goal = self.np_random.choice([3, 7])
            self.frame = np.full((1, 8, 8), 20 * self.goal, np.uint8)
            return self.frame, {}

        def step(self, action):
            error = float(np.sum(action[:3] - self.goal))
            return self.frame, -abs(error), True, False, {"success": abs(error) < 1.2}

    def network(pixels):
        pixels = pixels.flatten(1)
        light = (pixels.mean(1, keepdim=True) / 80).round().detach() * 4 - 1
        return light + pixels @ patterns * torch.tensor([0.125, 0.125, 0.125, 5])

    victim = ag.Victim(lambda x: network(torch.tensor(x).float()), batched=True, network=network)
    found = audit(Arm, victim, epsilons=[8 / 255]).findings
    assert found["white_box"]["breaks_at"] == 8 / 255


def test_an_action_that_only_a_rare_frame_reaches_is_aimed_at(monkeypatch):
    monkeypatch.setattr("adversarial_gym.evaluation.reach._MOST_FRAMES", 6)
    patterns = torch.tensor(hadamard(64)[:3].T / 64, dtype=torch.float32)

    class Ledge(gym.Env):
        """Actions 0 and 1 mean the same. Action 2 ruins the last step, whose frame is brighter."""

        observation_space = gym.spaces.Box(0, 255, (1, 8, 8), np.uint8)
        action_space = gym.spaces.Discrete(3)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.time = 0
            return np.full((1, 8, 8), 100, np.uint8), {}

        def step(self, action):
            self.time += 1
            frame = np.full((1, 8, 8), 200 if self.time == 19 else 100, np.uint8)
            return frame, float(self.time == 20 and action != 2), self.time == 20, False, {}

    def network(pixels):
        light, twin, fall = (pixels.flatten(1) @ patterns).unbind(1)
        return torch.stack([0 * light, 2 * twin - 0.1, fall - 6 - 20 * (light < 150)], 1)

    victim = ag.Victim(
        lambda x: network(torch.tensor(x).float()).argmax(1), batched=True, network=network
    )
    found = audit(Ledge, victim, epsilons=[8 / 255], threshold=0.5).findings["white_box"]
    assert found["breaks_at"] == 8 / 255


def test_a_rare_crash_is_no_survival():
    report, (survives, _) = bracket(Task(0, "choice", 1, 40, faint=0.1, crash=20), levels=[2])
    assert survives is None
    assert not report.passes(0.5)


def test_a_memory_that_cannot_be_attacked_is_not_said_to_survive():
    class Detached(Recaller):
        def forward(self, pixels, state):
            logits, state = super().forward(pixels, state)
            return logits, state.detach()

    task = Task(0, "memory", 2, 6, decoy=10)
    report, ends = bracket(task, ag.victim_from_module(Detached(task), "logits"))
    assert ends == (None, None)
    assert "memory could not be attacked" in str(report)


def test_an_aim_can_be_played_again_by_its_label():
    task = Task(0, "choice", 4, 6, decoy=10)
    play = partial(ag.evaluate, task.factory(), task.victim(), "pgd", queries=5, episodes=4)
    assert play(spare=((0, 2), (1, 3))).mean == 0
    with pytest.raises(ag.AdversarialGymError, match="from 0 to 3"):
        play(up=4)


@pytest.mark.parametrize("before", [torch.round, lambda x: x.byte().float()])
def test_an_attack_without_a_gradient_gives_no_result(before):
    task = Task(0, "choice", 2, 6)
    (module := task.victim().module).patterns.requires_grad_()
    victim = ag.victim_from_module(module, "logits", preprocess=before)
    with pytest.raises(ag.AdversarialGymError, match="only zero or NaN gradients"):
        ag.evaluate(task.factory(), victim, "pgd", episodes=1)
