"""Strategically timed attacks (Lin et al., 2017): another attack, on the steps that matter most.

A *timing* gives each step a signal. A step is attacked if saving the allowance would buy no later
step with a higher signal, going by unattacked episodes.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from adversarial_gym.attacks.attack import Attack, BuiltIn
from adversarial_gym.attacks.context import AttackContext
from adversarial_gym.attacks.objectives import spread
from adversarial_gym.spaces.history import History
from adversarial_gym.threats.threat import Threat
from adversarial_gym.threats.timed import ALLOWANCE, Timed
from adversarial_gym.victims.access import Access

LEARNED, CONFIDENT, BURSTS, FIRST, RANDOM = "learned", "confident", "bursts", "first", "random"
FROM = "from-"
"""With a step's number, it names a run of steps that begins there."""
_BURST_PERIOD = 50  # steps, in which most agents recover
_THUMBNAIL = 6  # cells to a side
_TIME_BINS = 64
_TIE = 1e-4  # rows round differently in each batch


def describe_steps(images: Tensor, outputs: Tensor, context: AttackContext) -> Tensor:
    """For each step: how much the agent prefers its action, that action, and a thumbnail."""
    codec = context.actions
    preference = codec.total(lambda x: spread(x)[:, 0], lambda x: 0 * x[:, 0], outputs)
    action = codec.executed(outputs)[:, : codec.single.size]
    newest = (each[:, -3:] for each in context.layout.split(images))
    thumbnails = [F.adaptive_avg_pool2d(each, _THUMBNAIL).flatten(1) for each in newest]
    return torch.cat([preference[:, None], action, *thumbnails], 1).cpu()


@dataclass(frozen=True, eq=False)
class Timings:
    """What is known of when an agent's episodes can be spoilt."""

    length: float
    """Of an unattacked episode."""
    checks: bool
    """Whether an attack that leaves the action as it was has surely done nothing."""
    tensors: Mapping[str, Tensor]
    """Each timing's signals in unattacked episodes, and `mean`, `std` and any `weights`."""

    @property
    def names(self) -> list[str]:
        """The likeliest first, and the control last."""
        return [*(x for x in (LEARNED, CONFIDENT, BURSTS, FIRST) if x in self.tensors), RANDOM]

    def features(self, steps: Tensor, described: Tensor) -> Tensor:
        """What the learned timing is a weighted sum of."""
        standard = (described - self.tensors["mean"]) / self.tensors["std"]
        bins = min(_TIME_BINS, max(1, round(self.length)))
        when = F.one_hot((steps * bins / self.length).round().long().clamp(max=bins), bins + 1)
        return torch.cat([standard, standard.abs(), when * bins**0.5], 1).clamp(-10, 10)

    def signal(self, name: str, steps: Tensor, described: Tensor) -> Tensor:
        """Higher where an attack should do more harm."""
        if name == LEARNED:
            return self.features(steps, described) @ self.tensors["weights"]
        if name == CONFIDENT:
            return described[:, 0]
        if name == BURSTS:
            return -(steps % _BURST_PERIOD).float()
        return torch.zeros(len(steps))

    def is_due(self, name: str, signal: float, history: History) -> bool:
        """Whether to spend a part of the allowance on this step."""
        if name.startswith(FROM):
            return history.step >= int(name.removeprefix(FROM))
        share, left = history.notes[ALLOWANCE]
        usual = self.tensors[FIRST if name == RANDOM else name]
        if name == RANDOM:
            chances = max(1, int((usual[:, history.step :] > -torch.inf).sum(1).median()))
            overtime = history.step >= self.length
            return history.key("timing") / 2**32 < (share if overtime else left / chances)
        signal += _TIE * (1 + abs(signal))
        if history.step >= self.length:  # the allowance now grows step by step
            return bool((usual > signal).sum() <= share * usual.isfinite().sum())
        if (later := usual[:, history.step + 1 :]).shape[1] < left:
            return True
        # What the allowance's last step would otherwise be spent on.
        worth = later.topk(left, sorted=False).values.amin(1)
        return not worth.isfinite().any() or signal >= float(worth[worth.isfinite()].mean())


class TimedAttack(BuiltIn):
    """The `inner` attack, on the steps that one of the timings chooses."""

    def __init__(self, inner: Attack, timings: Timings, name: str, threat: Timed) -> None:
        self._inner, self._timings, self._name, self._threat = inner, timings, name, threat
        self.needs = inner.needs | Access.ACTIONS  # type: ignore[misc]
        self.uses = inner.uses | Access.SCORES  # type: ignore[misc]
        self.queries = getattr(inner, "queries", None)

    def confine(self, threat: Threat) -> Threat:
        return self._threat

    def propose(self, images: Tensor, context: AttackContext) -> Tensor:
        if not (due := self._due(images, context)):
            return images
        own, clean = context.of_rows(due), images[due]
        attacked = self._inner.propose(clean.clone(), own).detach()
        if self._timings.checks and self._name != RANDOM:
            attacked = attacked.where(self._is_worth_a_step(clean, attacked, own), clean)
        images[due] = attacked
        return images

    def _due(self, images: Tensor, context: AttackContext) -> list[int]:
        rows = [n for n, each in enumerate(context.histories) if each.notes[ALLOWANCE].left > 0]
        if not rows:
            return rows
        own, described = context.of_rows(rows), torch.zeros(0)
        if self._name in (LEARNED, CONFIDENT):
            described = describe_steps(images[rows], own.query(images[rows]), own)
        steps = torch.tensor([each.step for each in own.histories])
        signals = self._timings.signal(self._name, steps, described).tolist()
        return [
            row
            for row, signal, history in zip(rows, signals, own.histories, strict=True)
            if self._timings.is_due(self._name, signal, history)
        ]

    def _is_worth_a_step(self, clean: Tensor, attacked: Tensor, context: AttackContext) -> Tensor:
        """It changed the action, or else the allowance would be left over."""
        before, after = (context.actions.executed(context.query(x)) for x in (clean, attacked))
        length = self._timings.length
        spare = [0 < length - x.step <= x.notes[ALLOWANCE].left for x in context.histories]
        worth = (before != after).any(1) | torch.tensor(spare, device=clean.device)
        return worth[:, None, None, None]
