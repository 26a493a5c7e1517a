"""An attack bound to an env's spaces, a budget and a victim. Every wrapper runs through this."""

import warnings
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.core.actions import ActionCodec
from adversarial_gym.core.attack import Attack, AttackContext
from adversarial_gym.core.counting import CountedVictim, Counter
from adversarial_gym.core.threat import Threat
from adversarial_gym.core.victim_view import VictimView
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.runtime.native import keep_forks_from_hanging, keep_freed_memory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals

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
        threat: Threat,
        victim: CountedVictim | None,
        action_space: spaces.Space,
        device: str | torch.device = "cpu",
    ) -> None:
        attack.check(threat.layout.shape)
        self.attack, self.threat, self.layout, self._counted = attack, threat, threat.layout, victim
        self.victim = None if victim is None else victim.victim
        self.queries = Counter("victim queries") if victim is None else victim.counter
        self._device, self._action_space = resolve_device(device), action_space
        self._discrete = isinstance(action_space, spaces.Discrete)
        if attack.needs:
            self._codec = ActionCodec(action_space)
        self._rng = torch.Generator()
        self._rng.seed()
        self._idle_calls = 0

    def seed(self, seed: int) -> None:
        """The attack's stream is not the one that the env draws from this seed."""
        self._rng.manual_seed(derive_seed(seed, "attack"))

    def perturb(self, batch: Any) -> Delivery:
        """Attack a batch of observations, which is left as it was."""
        layout, spent = self.layout, self.queries.spent
        clean = layout.read(batch, batched=True).to(self._device)
        delivered = self.threat.project(clean, self._propose(batch, clean))
        linf = layout.largest_change(clean, delivered).cpu().numpy()
        self._idle_calls = 0 if linf.any() else self._idle_calls + 1
        if self._idle_calls == _IDLE_CALLS_BEFORE_WARNING:
            self.warn_if_idle()
        pixels = layout.from_planes(delivered).cpu().numpy()
        return Delivery(pixels, linf, self.queries.spent - spent)

    def warn_if_idle(self, calls: int = _IDLE_CALLS_BEFORE_WARNING) -> None:
        """Warn if the last `calls` attacks changed no pixel."""
        if 0 < calls <= self._idle_calls:
            warnings.warn(
                f"{type(self.attack).__name__} changed no pixel in its last {calls} steps, so "
                "they say nothing about the agent's robustness.",
                AttackWarning,
                stacklevel=2,
            )

    def _propose(self, batch: Any, clean: Tensor) -> Tensor:
        layout, threat, attack = self.layout, self.threat, self.attack
        context = AttackContext(
            threat.reach,
            self._rng,
            lambda proposal: layout.to_images(threat.project(clean, proposal)),
            self._discrete,
            action_space=self._action_space,
        )
        if attack.needs and self._counted is not None:
            seed = int(torch.randint(2**31, (), generator=self._rng))
            # Collectors step under no_grad or inference mode, and gradient attacks need neither.
            with torch.inference_mode(False), torch.enable_grad(), seeded_globals(seed):
                clean = clean.clone()
                view = VictimView(self._counted, self._codec, threat, batch, clean, seed)
                context = replace(context, **view.functions(attack.needs))
                proposal = attack.propose(layout.to_images(clean), context)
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
        return proposal
