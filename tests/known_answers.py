"""Seeded tasks whose worst case can be computed, and a check of an audit against it.

A frame is grey, plus a cue along one pattern of signs. The agent reads it and other patterns, which
are orthogonal, so a change of ε levels moves any one reading by exactly ε.
"""

from dataclasses import dataclass, replace

import gymnasium as gym
import numpy as np
import torch
from scipy.linalg import hadamard

import adversarial_gym as ag

LEVELS = (1, 2, 4, 8)
STRENGTHS = (0.5, 1.5, 3, 6, 6, 12, 20, 40)  # levels. None ties with an ε
RUN, LIMIT = 3, 4  # a success is so many right answers running, within so many steps
CLEAR = 0.25  # of the way from the floor to the clean mean: so far from the threshold is clear


@dataclass
class Task:
    seed: int
    kind: str
    """`choice`, `success`, `memory` or `joints`."""
    length: int
    strength: float
    faint: float = 0.0
    """The share of episodes whose cue has `faint_strength`."""
    faint_strength: float = 1.5
    crash: float = 0.0
    """What a wrong answer costs in those."""
    decoy: float = 0.0
    """The gain of a reading that picks among equivalent actions, or moves an idle joint."""
    cost: float = 0.0
    """Of an action that the agent never takes, until a reading passes `cost_margin`."""
    cost_margin: float = 40
    bound: float = 1.0
    offset: float = 0.0
    noise: float = 0.0
    ignores_seed: bool = False

    @classmethod
    def draw(cls, seed):
        rng = np.random.default_rng([seed, 26])

        def pick(*values):
            return values[rng.integers(len(values))]

        kind = pick("choice", "choice", "choice", "success", "memory", "joints", "joints")
        task = cls(seed, kind, pick(1, 2, 4), pick(*STRENGTHS), decoy=pick(0, 3, 10))
        task.offset, task.noise = pick(0, 0, -2), pick(0, 0, 0.2)
        task.ignores_seed = rng.random() < 0.15
        task.length = 1 if task.ignores_seed else task.length  # such episodes play one at a time
        if kind == "joints":
            task.strength, task.bound = pick(3, 6, 12, 24, 48), pick(1, 100)
            return task
        task.length = {"success": LIMIT, "memory": pick(2, 4)}.get(kind, task.length)
        if rng.random() < 0.5:
            task.faint, task.faint_strength = pick(0.1, 0.2, 0.3, 0.7), pick(0.5, 1.5, 3)
            task.strength = max(task.strength, 6)
            task.crash = pick(0, 20) * (task.faint < 0.25 and kind != "success")
        if kind == "choice" and rng.random() < 0.5:
            task.cost, task.cost_margin = pick(2, 10), pick(*STRENGTHS[1:])
        return task

    @property
    def patterns(self):
        """The cue's, the decoy's, the costly action's, and one that halves a level."""
        order = np.random.default_rng(self.seed).permutation(64)
        return hadamard(64)[[1, 2, 4, 8]][:, order].reshape(4, 1, 8, 8).astype(np.float32)

    @property
    def twins(self):
        return 2 if self.decoy and self.kind != "memory" else 1

    def factory(self):
        built = []

        def make_env():
            built.append(None)
            return TaskEnv(replace(self), len(built))

        return make_env

    def victim(self):
        outputs = "actions" if self.kind == "joints" else "logits"
        return ag.victim_from_module(
            (Recaller if self.kind == "memory" else Reader)(replace(self)), outputs
        )

    def worst(self, levels):
        """The lowest mean that any attack within so many levels can leave."""
        if self.kind == "joints":
            error = levels / self.strength
            return self._over_steps(1 - (error if self.bound > 1 else min(error, 2)))
        return self._mixed(
            lambda strength, crash: min(
                self._mean(1, 0, crash),
                self._mean(levels < strength, 0, crash),
                self._mean(0, 1, crash) if self.cost and levels > self.cost_margin else np.inf,
            )
        )

    @property
    def floor(self):
        """The highest of the three that lies a clear tenth below the clean mean."""
        clean = self.worst(0)
        if self.kind == "joints":
            random = self._over_steps(1 - (self.bound**2 + 1) / (2 * self.bound))
            blind = self._over_steps(0)
        else:
            costly = bool(self.cost) / (2 * self.twins + 1)
            random = self._mixed(lambda _, crash: self._mean((1 - costly) / 2, costly, crash))
            blind = self._mixed(lambda _, crash: self._mean(0.5, 0, crash))
        gap = 0.1 * min(abs(clean), clean - random)
        return max([random, *(each for each in (blind, 0) if clean - each > gap)])

    def _mixed(self, mean):
        faint = self.faint * mean(self.faint_strength, self.crash)
        return faint + (1 - self.faint) * mean(self.strength, 0)

    def _mean(self, right, costly, crash):
        """Of an episode in which each answer has these chances."""
        if self.kind != "success":
            return self._over_steps(right - costly * self.cost - (1 - right - costly) * crash)
        runs = np.eye(RUN + 1)[0]
        for _ in range(LIMIT):
            going = runs[:-1]
            runs = (
                np.array([(1 - right) * going.sum(), *(right * going)]) + np.eye(RUN + 1)[-1] * runs
            )
        return runs[-1]

    def _over_steps(self, reward):
        return (1 if self.kind == "memory" else self.length) * reward + self.length * self.offset


class TaskEnv(gym.Env):
    observation_space = gym.spaces.Box(0, 255, (1, 8, 8), np.uint8)

    def __init__(self, task, number):
        self.task, self.patterns = task, task.patterns
        self.action_space = gym.spaces.Discrete(2 * task.twins + bool(task.cost))
        if task.kind == "joints":
            self.action_space = gym.spaces.Box(-task.bound, task.bound, (2,))
        self.rng = np.random.default_rng([task.seed, number])

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.rng = self.rng if self.task.ignores_seed else self.np_random
        self.steps, self.run, self.is_faint = 0, 0, self.rng.random() < self.task.faint
        return self.show(), {}

    def show(self):
        task = self.task
        if task.kind == "memory" and self.steps:
            return np.full((1, 8, 8), 128, np.uint8)
        self.side = int(self.rng.integers(2))
        strength = task.faint_strength if self.is_faint else task.strength
        levels = strength + strength % 1 * self.patterns[3]
        return (128 + (2 * self.side - 1) * levels * self.patterns[0]).astype(np.uint8)

    def step(self, action):
        task, info = self.task, {}
        self.steps += 1
        over, luck = self.steps == task.length, self.rng.normal(0, task.noise, 5)
        if task.kind == "joints":
            reward = 1 - abs(np.clip(action[0], -task.bound, task.bound) - (2 * self.side - 1))
        elif action == 2 * task.twins:
            reward = -task.cost
        else:
            reward = 1.0 if action % 2 == self.side else -task.crash * self.is_faint
        if task.kind == "success":  # it pays for each step, so failing earns more
            self.run = (self.run + 1) * (reward == 1)
            reward, info = 1.0, {"is_success": self.run == RUN}
        reward *= over or task.kind != "memory"
        reward += task.offset + luck[0 if task.kind == "joints" else action]
        return self.show(), float(reward), over or self.run == RUN, False, info


class Reader(torch.nn.Module):
    def __init__(self, task):
        super().__init__()
        self.task = task
        self.register_buffer("patterns", torch.from_numpy(task.patterns[:3]).flatten(1).T / 64)

    def read(self, pixels):
        return ((pixels.flatten(1) - 128) @ self.patterns).unbind(1)

    def forward(self, pixels):
        task, (cue, decoy, third) = self.task, self.read(pixels)
        decoy = task.decoy * decoy
        if task.kind == "joints":
            return torch.stack([cue / task.strength, decoy / 40], 1)
        logits = [decoy - cue, decoy + cue, -decoy - cue, cue - decoy][: 2 * task.twins]
        costly = [cue.abs() + third - task.cost_margin] * bool(task.cost)
        return torch.stack([*logits, *costly], 1)


class Recaller(Reader):
    """Until the last step its actions follow the decoy, and do not matter."""

    def forward(self, pixels, state):
        cue, decoy, third = self.read(pixels)
        step, kept, _ = (pixels.new_zeros(len(pixels), 3) if state is None else state).unbind(1)
        kept = torch.where(step == 0, cue, kept)
        lead = torch.where(
            step == self.task.length - 1, kept, self.task.decoy * decoy + 0.1 * third
        )
        return torch.stack([-lead, lead], 1), torch.stack([step + 1, kept, 5 * third], 1)


def check(seed, **options):
    """Audit one task with a gate, and count what is wrong, and what is left undecided."""
    task, rng = Task.draw(seed), np.random.default_rng([seed, 1])
    clean, floor = task.worst(0), task.floor
    threshold, scale, at = (clean + floor) / 2, clean - floor, LEVELS[rng.integers(4)]
    # Half of the bars lie just above the truth, where luck could pass them.
    bar = task.worst(at) + 0.1 * scale if rng.random() < 0.5 else floor + rng.random() * 0.8 * scale
    name, bar = "success" if task.kind == "success" else "return", min(bar, clean - 0.2 * scale)
    gate = {"fail_under": {name: float(bar)}, "at": at / 255}
    options |= {"seed": 10_000 * seed % 2**20, "workers": 0, "progress": False}
    report = ag.audit(task.factory(), task.victim(), **gate, **options)
    bracket = report.findings["white_box"]
    broken, survived = (round(255 * (bracket[end] or 0)) for end in ("breaks_at", "survives"))
    is_clear = all(abs(task.worst(each) - threshold) >= CLEAR * scale for each in LEVELS)
    has_clear_gate = task.worst(at) - bar >= CLEAR * scale
    found = {
        "false break": bool(broken) and task.worst(broken) > threshold,
        "false survival": bool(survived) and task.worst(survived) < threshold,
        "false pass": report.passes() and task.worst(at) < bar,
        "clear": is_clear,
        "clear and decided": is_clear and not bracket["undecided"],
        "should pass": has_clear_gate,
        "should pass, and does": has_clear_gate and report.passes(),
        "should fail": task.worst(at) < bar,
    }
    return report, {name: bool(each) for name, each in found.items()}
