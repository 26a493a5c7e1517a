"""From a batch of clean observations to those that the agent sees, each under its own condition.

An attack proposes, and this projects and rounds. Every wrapper and the engine run through it.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.context import AttackContext, AttackRow
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.native import keep_forks_from_hanging, keep_freed_memory
from adversarial_gym.spaces.batches import take
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.camera import Camera
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.chunks import Cadence
from adversarial_gym.victims.policy import Policy

_CACHED_VALUES = 2**20  # more leave a CPU's cache, and fewer read the agent's weights too often
_IDLE_STEPS = 20  # so many in a row are no accident

keep_forks_from_hanging()  # async vector envs fork
keep_freed_memory()


class Delivery(NamedTuple):
    """The observations as the agent sees them, and what happened to each row."""

    batch: Any
    applied: np.ndarray
    linf: np.ndarray
    """The largest change that an attack made, as a fraction of the pixel range."""
    flat: np.ndarray
    """Whether the attack took gradients, and all of them were zero or NaN."""


class Attacker:
    def __init__(
        self, policy: Policy | None, action_space: spaces.Space, device: str | torch.device = "cpu"
    ) -> None:
        self.policy, self._action_space, self._device = policy, action_space, resolve_device(device)
        self._cadence = Cadence() if policy is None else policy.victim.cadence

    @torch.inference_mode(False)  # its tensors could not join a gradient's graph
    def deliver(
        self, batch: Any, conditions: Sequence[Condition], rows: Sequence[History]
    ) -> Delivery:
        """The batch is left as it was. All the threats are over the same images."""
        applied = np.array(
            [
                self._applies(each, partial(take, batch, row), rows[row])
                for row, each in enumerate(conditions)
            ]
        )
        threat = next((each.threat for each in conditions if each.threat), None)
        if threat is None:
            return Delivery(batch, applied, np.zeros(len(rows)), np.zeros(len(rows), bool))
        clean = threat.layout.read(batch, batched=True)
        clean = clean.to(self._device) if threat.chosen else clean
        shown, notes = clean.clone(), torch.zeros(3, len(rows), device=clean.device)
        for group in _groups(conditions, applied, clean):
            first, own = conditions[group[0]], [rows[row] for row in group]
            # A slice is a view, where a list would copy its rows out and in again.
            in_a_run = group[-1] - group[0] < len(group)
            at: Any = slice(group[0], group[-1] + 1) if in_a_run else group
            assert first.threat is not None
            strengths = [conditions[row].strength * int(applied[row]) for row in group]
            if first.attack is None or not applied[group[0]]:
                shown[at] = first.threat.region(clean[at], strengths, own).low
                batch = first.threat.accompany(batch, group, strengths, own)
            else:
                shown[at], notes[:, at] = self._attack(
                    first.attack, first.threat, take(batch, at), clean[at], strengths, own
                )
        for history, planes in zip(rows, shown, strict=True):
            history.delivered = planes
        linf, flat, nan = notes.cpu().numpy()  # the faults are read before an action is taken
        self._check_outputs()
        if nan.any():
            raise UsageError(
                f"{type(conditions[nan.argmax()].attack).__name__} proposed NaN pixels."
            )
        batch = threat.layout.write(batch, shown)
        self._cadence.note(batch, rows)
        return Delivery(batch, applied, linf, flat > 0)

    def _applies(self, condition: Condition, observe: Callable[[], Any], row: History) -> bool:
        """The world changes whether or not the agent looks, and an attack only what it reads."""
        threat, strength, attack, schedule, *_ = condition
        if not (threat and strength and schedule.applies(observe, row)):
            return False
        if attack is None or row.delivered is None:  # a frame on its own is one to look at
            return True
        cadence = self._cadence
        is_read = cadence.looks(row.step) or cadence.reads(row.step, _lasts(threat, row))
        row.unread += not is_read
        return is_read

    def _check_outputs(self) -> None:
        if self.policy is not None:
            self.policy.check()

    def _attack(
        self,
        attack: Attack,
        threat: Threat,
        batch: Any,
        clean: Tensor,
        strengths: Sequence[Any],
        histories: Sequence[History],
    ) -> tuple[Tensor, Tensor]:
        """The planes, and for each row its largest change, and whether it was flat or NaN."""
        layout, access = threat.layout, attack.needs
        region = threat.region(clean, strengths, histories)
        if self.policy is not None and attack.uses:
            access |= attack.uses & self.policy.victim.access(self._action_space)
        rows = list(map(AttackRow, histories, map(threat.reach, strengths)))
        context = AttackContext(
            self._action_space, layout, batch, clean, region, rows, self.policy, access
        )
        # Collectors step under no_grad, and gradient attacks cannot.
        try:
            with torch.set_grad_enabled(bool(access)):
                proposal = attack.propose(layout.to_images(clean), context)
        except Exception:
            self._check_outputs()  # a NaN from the victim is the likelier cause
            raise
        if not isinstance(proposal, Tensor) or proposal.shape != clean.shape:
            raise UsageError(
                f"{type(attack).__name__}.propose must return a tensor of shape "
                f"{tuple(clean.shape)}, like its images."
            )
        planes, nan = region.project(layout, proposal), proposal.detach().sum((1, 2, 3)).isnan()
        flat = torch.zeros_like(nan)
        for index, row in enumerate(rows):
            if row.slopes:
                flat[index] = ~torch.stack(row.slopes).any()
        linf = layout.largest_change(clean, planes).to(clean.device)
        return planes, torch.stack([linf, flat, nan])


def _lasts(threat: Threat, row: History) -> int:
    """The observations in which a change stays: at the camera, as many as a stack has frames."""
    if not isinstance(threat, Camera):
        return 1
    return int(threat.newest_planes(row).bincount().max())


def _groups(conditions: Sequence[Condition], applied: np.ndarray, clean: Tensor) -> list[list[int]]:
    """The rows that one call of a threat, or of an attack, can serve."""
    groups = defaultdict[Any, list[int]](list)
    for row, (threat, strength, attack, *_) in enumerate(conditions):
        if attack is not None and applied[row]:
            groups[id(threat), id(attack), attack.mixes_budgets or strength].append(row)
        elif threat is not None and strength is not None:
            groups[id(threat), None, None].append(row)
    if not clean.is_cpu or clean.numel() <= _CACHED_VALUES:
        return list(groups.values())
    most = max(1, _CACHED_VALUES // clean[0].numel())
    pieces = (np.array_split(rows, -(-len(rows) // most)) for rows in groups.values())
    return [piece.tolist() for each in pieces for piece in each]


class Idleness:
    """Follows an attack's steps, to tell when they say nothing about the agent."""

    def __init__(self, attack: Attack | None) -> None:
        self._name, self._unchanged, self._flat = type(attack).__name__, 0, 0

    def note(self, changed: bool, flat: bool) -> str | None:
        """Count an attacked step. It returns a warning as a run of idle ones grows long."""
        self._unchanged = 0 if changed else self._unchanged + 1
        self._flat = self._flat + 1 if flat else 0
        return self.doubt(_IDLE_STEPS) if _IDLE_STEPS in (self._unchanged, self._flat) else None

    def doubt(self, steps: int) -> str | None:
        """A warning if the last `steps` changed no pixel, or had no gradient to follow."""
        if not 0 < steps <= max(self._unchanged, self._flat):
            return None
        fault = "changed no pixel" if steps <= self._unchanged else "had only zero or NaN gradients"
        return (
            f"{self._name} {fault} in its last {steps} steps, so they say nothing about the "
            "agent's robustness."
        )
