"""An env and a victim as an attacker sees them: planes, a vector of extras, flat actions."""

from collections.abc import Mapping, Sequence
from functools import reduce
from operator import getitem
from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.learning.networks import CONTRAST
from adversarial_gym.playing.envs import Envs, Transition
from adversarial_gym.playing.outcomes import RETURN, Episode
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.batches import stack, take, to_numpy
from adversarial_gym.spaces.history import CURRENT, History
from adversarial_gym.spaces.image_search import leaves
from adversarial_gym.spaces.layout import replace_entry
from adversarial_gym.spaces.target import EncodedTarget, Target
from adversarial_gym.threats.camera import Camera
from adversarial_gym.threats.linf import Linf
from adversarial_gym.threats.registry import THREATS
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.counting import Counter
from adversarial_gym.victims.policy import Policy

_LETTERS = 128


class AttackProblem:
    def __init__(
        self, threat: Threat, epsilon: float, policy: Policy, target: Target | None = None
    ) -> None:
        self.threat, self.layout, self.policy = threat, threat.layout, policy
        self.epsilon, self.reach = epsilon, threat.reach(epsilon)
        self.cadence = policy.victim.cadence
        self.codec, self._ball = policy.codec, Linf(threat.layout)
        self.target = EncodedTarget(target, policy.action_space) if target else None
        self.metric = RETURN
        """What the rewards of a rollout add up to."""
        self.histories: list[History] = []
        """Of the episodes in play."""
        attacked = [image.path for image in self.layout.images]
        self._others = {
            path: space
            for path, space in leaves(self.layout.observation_space).items()
            if path not in attacked
        }
        try:
            self.extras_size = len(attacked) + sum(map(spaces.flatdim, self._others.values()))
        except (NotImplementedError, ValueError) as error:
            raise UsageError(
                f"Training stores observations as arrays, and {self.layout.observation_space} "
                "cannot be flattened. Drop such entries with gymnasium.wrappers.FilterObservation."
            ) from error
        self._example: Any = None
        self.sources: Tensor | None = None
        """Under a camera, the plane of the newest frame that each plane once was."""

    def describe(self) -> dict[str, Any]:
        """What a checkpoint records, and a resumed run must match."""
        return {
            "epsilon": self.epsilon,
            "observation_space": str(self.layout.observation_space),
            "action_space": str(self.codec.space),
            "layout": self.layout.axes,
            "key": self.layout.path or [image.path for image in self.layout.images if image.path],
            "pixel_range": [float(self.layout.low.min()), float(self.layout.high.max())],
            "threat": next(name for name, kind in THREATS.items() if type(self.threat) is kind),
        }

    def extras(self, observation: Any) -> Tensor:
        """Everything in the observation but the attacked images, which each leave a zero."""
        self._example = observation
        entries = [
            _flatten(space, reduce(getitem, path, observation)) if path in self._others else [0]
            for path, space in leaves(self.layout.observation_space).items()
        ]
        return torch.from_numpy(np.concatenate(entries, dtype=np.float64))

    def observations(self, planes: Tensor, extras: Tensor) -> Any:
        """The batch in the env's own form, as the victim takes it. `extras` has seen that form."""
        batch, start = take(stack([self._example]), np.zeros(len(planes), int)), 0
        for path, space in leaves(self.layout.observation_space).items():
            size = spaces.flatdim(space) if path in self._others else 1
            if path in self._others:
                columns = extras[:, start : start + size].cpu().numpy()
                batch = replace_entry(batch, path, stack([_unflatten(space, x) for x in columns]))
            start += size
        return self.layout.write(batch, planes)

    def show(self, clean: Tensor, attacked: Tensor) -> Tensor:
        """One step's attacked planes, as far as each episode so far leaves them free to change."""
        rows, layout = self.histories, self.layout
        if type(self.threat) is not Linf:
            region = self.threat.region(clean, [self.epsilon] * len(rows), rows)
            attacked = region.project(layout, layout.to_images(attacked))
        if isinstance(self.threat, Camera) and rows[0].delivered is not None:
            self.sources = self.threat.newest_planes(rows[0])
        for history, planes in zip(rows, attacked, strict=True):
            history.delivered = planes
        return attacked

    def sample_images(self, rows: Mapping[str, Tensor]) -> Tensor:
        """About 256 of a rollout's clean images, evenly spaced."""
        return self.layout.to_images(rows["clean"][:: max(1, len(rows["clean"]) // 256)])

    def contrast(self, images: Tensor) -> float:
        """A faint scene is enlarged further than usual, up to the scale of the changes."""
        return max(CONTRAST, 1 / max((images - images.mean(0)).abs().max().item(), self.reach))

    def deliver(self, clean: Tensor, changes: Tensor) -> Tensor:
        """Planes with `changes`, in units of ε, applied."""
        images = self.layout.to_images(clean).add_(changes.to(clean.device), alpha=self.reach)
        return self._ball.region(clean, [self.epsilon], ()).project(self.layout, images)

    def probes(self, images: Tensor, changes: Tensor, noise: Tensor, size: float) -> Tensor:
        """Planes with noise added, and then with it subtracted. They pass the budget."""
        centre, step = images.add(changes, alpha=self.reach), size * self.reach
        return torch.cat([self.layout.quantise(centre.add(noise, alpha=s)) for s in (step, -step)])

    def ask(self, planes: Tensor, extras: Tensor, states: Sequence[Any] | None = None) -> Tensor:
        """The victim's encoded actions, as queries that leave its state as it was."""
        rows = [History(state=each) for each in states or [CURRENT] * len(planes)]
        actions = self.policy.actions(self.observations(planes, extras), rows)
        return self.codec.encode(actions).to(planes.device)

    def decide(self, batch: Any, planes: Tensor) -> Tensor:
        """The victim's real decisions in the episodes in play, whose batch shows these planes."""
        self.cadence.note(shown := self.layout.write(batch, planes), self.histories)
        actions = self.policy.decide(shown, self.histories)
        for history in self.histories:
            history.step += 1
        return self.codec.encode(actions).cpu()

    def execute(
        self,
        envs: Envs,
        rows: Sequence[int],
        actions: Tensor,
        counter: Counter,
        episodes: Sequence[Episode],
    ) -> list[Transition]:
        """Each row's chunk as one step, with its rewards summed. `counter` counts env steps."""
        steps, going, single = dict[int, Transition](), list(range(len(rows))), self.codec.single
        for place, chosen in enumerate(actions.split(single.size, 1)):
            if place:
                if not 0 < len(going) <= counter.remaining:
                    break
                self._let_pass([steps[n].observation for n in going], going)
            counter.spend(len(going))
            decoded = list(map(single.decode, chosen[going]))
            taken = envs.step([rows[n] for n in going], decoded)
            for n, action, step in zip(going, decoded, taken, strict=True):
                episodes[n].add(action, step.reward, step.info)
                steps[n] = step._replace(reward=step.reward + (steps[n].reward if place else 0))
            going = [n for n in going if not (steps[n].terminated or steps[n].truncated)]
        return list(steps.values())

    def _let_pass(self, observations: Sequence[Any], going: Sequence[int]) -> None:
        """A frame between two looks is not attacked, but a later look may read it."""
        batch, rows = stack(observations), [self.histories[n] for n in going]
        if type(self.threat) is not Linf:
            clean = self.layout.read(batch, batched=True).cpu()
            shown = self.threat.region(clean, [0] * len(rows), rows).low
            batch = self.layout.write(batch, shown)
            for history, planes in zip(rows, shown, strict=True):
                history.delivered = planes
        self.cadence.note(batch, rows)
        for history in rows:
            history.step += 1


def _flatten(space: Any, entry: Any) -> np.ndarray:
    if isinstance(space, spaces.Text):  # Gymnasium's own refuses a space, unless it is declared
        codes = np.array([ord(letter) for letter in entry[: space.max_length]]) / _LETTERS
        return np.pad(codes, (0, space.max_length - len(codes)))
    return np.asarray(spaces.flatten(space, to_numpy(entry)))


def _unflatten(space: Any, row: np.ndarray) -> Any:
    if isinstance(space, spaces.Text):
        return "".join(chr(round(code * _LETTERS)) for code in row if code)
    return spaces.unflatten(space, row)
