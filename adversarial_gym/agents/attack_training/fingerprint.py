"""Telling, on resume, whether the victim is the one that the run began with."""

import torch

from adversarial_gym.agents.attack_training.task import Task
from adversarial_gym.agents.replay import Batch
from adversarial_gym.core.seeding import seeded_globals

_FRAMES, _REPEATS = 16, 4
_TOLERANCE = 0.01  # another CPU or device rounds differently


def take_fingerprint(task: Task, rows: Batch) -> Batch:
    if task.probe.counter.remaining < _FRAMES or not task.probe.victim.access(task.codec.discrete):
        return {}
    chosen = torch.linspace(0, len(rows["clean"]) - 1, _FRAMES).long()
    clean = rows["clean"][chosen]
    # Two good agents may well agree on clean frames, but hardly on noisy ones too.
    noise = torch.randn(clean.shape) * (torch.arange(_FRAMES) % 2)[:, None, None, None]
    frames = {"attacked": task.deliver(clean, noise), "extras": rows["extras"][chosen]}
    return {**frames, "action": _answers(task, frames)}


def matches_fingerprint(task: Task, fingerprint: Batch) -> bool:
    if task.probe.counter.remaining < _FRAMES * _REPEATS:
        return True  # nothing is left to learn from this victim either
    stored, first = fingerprint["action"], _answers(task, fingerprint)
    if (first - stored).abs().max() <= _TOLERANCE:
        return True
    answers = torch.stack([first, *(_answers(task, fingerprint) for _ in range(_REPEATS - 1))])
    spread = answers.std(0)
    if spread.max() <= _TOLERANCE:
        return False
    # It samples from a generator of its own, so most answers can only be plausible, not equal.
    plausible = ((stored - answers.mean(0)).abs() <= 5 * spread + _TOLERANCE).all(1)
    return bool(plausible.float().mean() >= 0.4)


def _answers(task: Task, frames: Batch) -> torch.Tensor:
    with seeded_globals(0):
        task.probe.victim.reset()
        return task.ask(frames["attacked"], frames["extras"])
