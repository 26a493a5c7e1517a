"""An attack bound to an env's spaces, a budget and a victim. Every wrapper runs through this."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.attacks.attack import Attack, AttackContext
from adversarial_gym.playing.victim_view import VictimView
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.runtime.native import keep_forks_from_hanging, keep_freed_memory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.spaces.actions import action_codec
from adversarial_gym.spaces.batches import take
from adversarial_gym.threats.linf import History, LinfBall, Threat
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.inspection.memory import declare_memory
from adversarial_gym.victims.policy import CountedVictim

ONE_STATE = (
    "A recurrent victim has one state, and these envs are in different episodes. "
    "Wrap each env in AdversarialObservationWrapper, with a Victim of its own."
)
_IDLE_CALLS_BEFORE_WARNING = 20
keep_forks_from_hanging()  # async vector envs fork
keep_freed_memory()


@dataclass(frozen=True)
class Delivery:
    pixels: np.ndarray
    """The attacked images, batched, in the env's layout and dtype."""
    linf: np.ndarray
    """Each image's largest change, as a fraction of the pixel range."""
    queries: int
    """Victim queries spent on the whole batch."""


class Attacker:
    def __init__(
        self,
        attack: Attack,
        threat: LinfBall,
        victim: CountedVictim | None,
        action_space: spaces.Space,
        device: str | torch.device = "cpu",
    ) -> None:
        attack.check(threat.layout.shape)
        self.attack, self.threat, self.layout, self._counted = attack, threat, threat.layout, victim
        self.victim = None if victim is None else victim.victim
        self.queries = Counter("victim queries") if victim is None else victim.counter
        self._device, self._action_space = resolve_device(device), action_space
        self._codec = action_codec(action_space) if attack.needs else None
        self._access = attack.needs
        if victim is not None and attack.uses:
            self._access |= attack.uses & victim.victim.access(action_space)
        self._rng = torch.Generator()
        self._rng.seed()
        self._idle_calls = self._flat_calls = 0

    def seed(self, seed: int) -> None:
        """The attack's stream is not the one that the env draws from this seed."""
        self._rng.manual_seed(derive_seed(seed, "attack"))

    def perturb(
        self,
        batch: Any,
        histories: Sequence[History] | None = None,
        applied: np.ndarray | None = None,
    ) -> Delivery:
        """Attack a batch of observations, or its `applied` rows. It is left as it was."""
        layout, spent = self.layout, self.queries.spent
        with torch.inference_mode(False):  # its tensors could not join a gradient's graph
            clean = layout.read(batch, batched=True).to(self._device)
            histories = histories or [History() for _ in clean]
            threat = self.threat.at_step(clean, histories)
            if applied is None or applied.all():
                delivered = self._deliver(batch, clean, threat, histories)
            else:
                delivered, rows = threat.unattacked(clean).clone(), np.flatnonzero(applied)
                if len(rows):
                    part = take(batch, rows), clean[rows], threat.of_rows(rows)
                    delivered[rows] = self._deliver(
                        *part, [histories[row] for row in rows.tolist()]
                    )
        for history, *planes in zip(histories, clean, delivered, strict=True):
            history.clean, history.delivered = planes
        linf = layout.largest_change(clean, delivered).cpu().numpy()
        if applied is None or applied.any():
            self._idle_calls = 0 if linf.any() else self._idle_calls + 1
            if _IDLE_CALLS_BEFORE_WARNING in (self._idle_calls, self._flat_calls):
                self.warn_if_idle()
        pixels = layout.from_planes(delivered).cpu().numpy().copy()
        return Delivery(pixels, linf, self.queries.spent - spent)

    def warn_if_idle(self, calls: int = _IDLE_CALLS_BEFORE_WARNING) -> None:
        """Warn if the last `calls` attacks changed no pixel, or had no gradient to follow."""
        if 0 < calls <= max(self._idle_calls, self._flat_calls):
            fault = (
                "changed no pixel"
                if calls <= self._idle_calls
                else "had only zero or NaN gradients"
            )
            warnings.warn(
                f"{type(self.attack).__name__} {fault} in its last {calls} steps, so they say "
                "nothing about the agent's robustness.",
                AttackWarning,
                stacklevel=2,
            )

    def _deliver(
        self, batch: Any, clean: Tensor, threat: Threat, histories: Sequence[History]
    ) -> Tensor:
        layout, attack = self.layout, self.attack
        context = AttackContext(
            threat.reach,
            self._rng,
            lambda proposal: layout.to_images(threat.project(clean, proposal)),
            self._codec.discrete
            if self._codec
            else isinstance(self._action_space, spaces.Discrete),
            action_space=self._action_space,
            actions=self._codec,
            memory=[history.memory for history in histories],
        )
        if attack.needs and self._counted is not None:
            self._counted.victim = declare_memory(
                self._counted.victim, layout, take(batch, 0), resets=False
            )
            if self._counted.victim.recurrent and len(clean) > 1:
                raise UsageError(ONE_STATE)
            seed = int(torch.randint(2**31, (), generator=self._rng))
            # Collectors step under no_grad, and gradient attacks cannot.
            with torch.enable_grad(), seeded_globals(seed):
                view = VictimView(self._counted, threat, batch, clean, seed)
                context = replace(context, **view.functions(self._access))
                proposal = attack.propose(layout.to_images(clean), context)
            self._flat_calls = self._flat_calls + 1 if view.sloped is False else 0
        else:
            with torch.no_grad():
                proposal = attack.propose(layout.to_images(clean), context)
        if not isinstance(proposal, Tensor) or proposal.shape != clean.shape:
            raise UsageError(
                f"{type(attack).__name__}.propose must return a tensor of shape "
                f"{tuple(clean.shape)}, like its images."
            )
        if proposal.sum().isnan():
            raise UsageError(f"{type(attack).__name__} proposed NaN pixels.")
        return threat.project(clean, proposal)
