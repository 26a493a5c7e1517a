"""An attack on batches of observations, which every attack's wrapper holds."""

import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import gymnasium as gym
import numpy as np
import torch

from adversarial_gym.attacks.loading import AttackLike
from adversarial_gym.playing.attacker import Attacker, Idleness
from adversarial_gym.playing.conditions import Predicate, attacked_by
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.spaces.batches import take, to_tensors
from adversarial_gym.spaces.history import History
from adversarial_gym.spaces.image_search import ImageKey, PixelRange
from adversarial_gym.spaces.layout import ImageLayout, find_layout
from adversarial_gym.threats.linf import check_fraction
from adversarial_gym.threats.registry import threat_class
from adversarial_gym.victims.adapters import as_victim
from adversarial_gym.victims.adapters.sb3.policies import taking_raw_pixels
from adversarial_gym.victims.inspection.memory import declare_memory
from adversarial_gym.victims.policy import Policy
from adversarial_gym.wrappers.change import Change, Report


class Perturber(Change):
    """Attacks batches of observations, for a loop or a training loss of your own.

    The spaces are those of one env, and the other arguments are those of
    `AdversarialObservationWrapper`. Assign to `epsilon` or `probability` at any time.

    Examples:
        >>> space = gym.spaces.Box(0, 255, (3, 16, 16), np.uint8)
        >>> perturb = Perturber(space, gym.spaces.Discrete(2), "brightness", epsilon=4 / 255)
        >>> perturb(torch.full((5, 3, 16, 16), 100, dtype=torch.uint8)).unique()
        tensor([104], dtype=torch.uint8)
    """

    def __init__(
        self,
        observation_space: gym.Space,
        action_space: gym.Space,
        attack: AttackLike,
        *,
        epsilon: float | None = None,
        victim: Any = None,
        probability: float = 1.0,
        when: Predicate | None = None,
        layout: str | None = None,
        key: ImageKey = None,
        pixel_range: PixelRange = None,
        threat: str = "observation",
        device: str | None = None,
        **options: Any,
    ) -> None:
        image = find_layout(observation_space, layout, key, pixel_range)
        self.victim = victim
        if victim is not None:
            self.victim = taking_raw_pixels(as_victim(victim), observation_space)
        options.update(epsilon=epsilon, probability=probability, when=when)
        bound = threat_class(threat, chosen=True)(image)
        condition = attacked_by(attack, bound, self.victim, action_space, **options)
        self._threat = condition.threat or bound
        self._needs = condition.attack is not None and bool(condition.attack.needs)
        self._policy = None if victim is None else Policy(self.victim, action_space)
        device = device or ("cpu" if victim is None else self.victim.device)
        super().__init__(image, condition, Attacker(self._policy, action_space, device))
        self._idleness, self._inspected = Idleness(condition.attack), False

    def __call__(self, observations: Any) -> Any:
        """A new batch, of the same arrays or tensors and on the same device.

        Each observation is attacked on its own, as the first of an episode. No gradient passes.
        """
        given = [image.entry(observations) for image in self.layout.images]
        for image, entry in zip(self.layout.images, given, strict=True):
            if tuple(entry.shape[1:]) != image.space.shape:
                raise UsageError(
                    f"A Perturber takes a batch of {image.space.shape} images, with one axis "
                    f"before those, not {tuple(entry.shape)}. Its space is that of a single env."
                )
            observations = image.replace(observations, _as_in_space(image, entry))
        rows = [History(int(seed)) for seed in self._rng.integers(2**31, size=len(given[0]))]
        attacked = self._deliver(observations, rows)[0] if rows else observations
        for image, entry in zip(self.layout.images, given, strict=True):
            attacked = image.replace(attacked, _as_given(image, image.entry(attacked), entry))
        return attacked

    @property
    def epsilon(self) -> float:
        """Assign to it to change the budget. Less than a level changes no integer pixel."""
        return self.condition.strength

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self.condition = self.condition._replace(strength=check_fraction(value))

    @property
    def probability(self) -> float:
        """The chance that an observation is attacked. Assign to it to change that."""
        return self.condition.schedule.probability

    @probability.setter
    def probability(self, value: float) -> None:
        schedule = replace(self.condition.schedule, probability=value)
        self.condition = self.condition._replace(schedule=schedule)

    @property
    def victim_queries(self) -> int:
        """Spent by the attack so far."""
        return 0 if self._policy is None else self._policy.counter.spent

    def refuse_shared_state(self) -> None:
        """Probes start from the victim's own state, of which it has only one."""
        if self._needs and self.victim.recurrent:
            raise UsageError(
                "A recurrent victim has one state, and a batch is of different episodes. "
                "Wrap each env in AdversarialObservationWrapper, with a Victim of its own."
            )

    def warn_if_idle(self, steps: int) -> None:
        """Warn if the last `steps` attacks changed no pixel, or had no gradient to follow."""
        _warn(self._idleness.doubt(steps))

    def _deliver(self, batch: Any, rows: Sequence[History]) -> tuple[Any, Report]:
        condition, before = self.condition, [row.queries for row in rows]
        if not self._threat.reach(condition.strength):
            condition = condition._replace(strength=0.0)
        if self._policy is None or not self._needs:
            delivery = self._attacker.deliver(batch, [condition] * len(rows), rows)
        else:
            self._inspect(self._policy, batch, len(rows))
            with seeded_globals(rows[0].key("probes")):
                delivery = self._attacker.deliver(batch, [condition] * len(rows), rows)
        if (applied := delivery.applied).any():
            _warn(self._idleness.note(any(delivery.linf), all(delivery.flat[applied])))
        # NumPy values, present on every step: torchrl's info reader crashes on Python numbers.
        return delivery.batch, {
            "attack_applied": applied,
            "attack_linf": delivery.linf.astype(np.float32),
            "attack_queries": np.array([row.queries for row in rows], np.int64) - before,
        }

    def _inspect(self, policy: Policy, batch: Any, size: int) -> None:
        """Memory that was not declared is looked for once, with the first real observation."""
        if not self._inspected:
            with torch.inference_mode(False):
                found = declare_memory(policy.victim, self.layout, take(batch, 0), resets=False)
            policy.victim, self._inspected = found, True
        if size > 1 and policy.victim.recurrent:
            self.victim = policy.victim
            self.refuse_shared_state()


class Controls:
    """What a user may read and change on a wrapper while it runs."""

    _change: Any

    @property
    def epsilon(self) -> float:
        """Assign to it to change the budget from the next observation on."""
        return self._change.epsilon

    @epsilon.setter
    def epsilon(self, value: float) -> None:
        self._change.epsilon = value

    @property
    def probability(self) -> float:
        """The chance that a step is attacked. Assign to it to change that."""
        return self._change.probability

    @probability.setter
    def probability(self, value: float) -> None:
        self._change.probability = value

    @property
    def victim_queries(self) -> int:
        """Spent by the attack since this wrapper was built."""
        return self._change.victim_queries


def _as_in_space(image: ImageLayout, entry: Any) -> Any:
    """A replay buffer's whole pixels often come as floats, and with fractions once augmented."""
    pixels = to_tensors(entry)
    if image.dtype.is_floating_point or not pixels.is_floating_point():
        return entry
    if pixels.numel() > 0 and pixels.max() <= 1 < image.high.min() and pixels.any():
        raise UsageError(
            f"These pixels lie in [0, 1], and the space's go to {image.high.max():g}. Pass them in "
            "the space's own range, or pass a space like them."
        )
    whole = pixels.round().long()
    return whole if torch.is_tensor(entry) else whole.numpy()


def _as_given(image: ImageLayout, attacked: Any, given: Any) -> Any:
    """The change, added to the batch in its own dtype and rounded so that the budget holds."""
    if attacked.dtype == given.dtype:
        return attacked
    clean, exact = to_tensors(given), to_tensors(attacked).float()
    if not clean.is_floating_point():
        cast = (clean + (exact - clean).trunc()).to(clean.dtype)
    else:
        if not image.dtype.is_floating_point:
            low, high = float(image.space.low.min()), float(image.space.high.max())
            exact = (exact + (clean - clean.round())).clamp(low, high)
        cast = exact.to(clean.dtype)
        past = (cast.float() - clean.float()).abs() > (exact - clean.float()).abs() + 1e-7
        cast = cast.nextafter(clean).where(past, cast)
    return cast.detach() if torch.is_tensor(given) else cast.numpy()


def _warn(doubt: str | None) -> None:
    if doubt:
        warnings.warn(doubt, AttackWarning, stacklevel=3)
