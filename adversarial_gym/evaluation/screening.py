"""Trying attacks and gradients on a few stored frames, which answers in seconds."""

import copy
from collections.abc import Mapping, Sequence
from contextlib import closing, suppress
from itertools import count, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from adversarial_gym.attacks.loading import load_attack
from adversarial_gym.attacks.objectives import change, slope
from adversarial_gym.playing.attacker import Attacker
from adversarial_gym.playing.rollout import Testbed, build_env, roll_out
from adversarial_gym.playing.victim_view import VictimView
from adversarial_gym.runtime.errors import VictimError
from adversarial_gym.runtime.seeding import derive_seed, seed_globals, seeded_globals
from adversarial_gym.spaces.batches import stack
from adversarial_gym.threats.linf import LinfBall
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.policy import CountedVictim

GRADIENT_FAMILY, SCORE_FAMILY = ("pgd", "apgd", "cw", "mad"), ("square", "simba")
_FRAMES, _STEPS = 6, 150


def screen(
    testbed: Testbed, attacks: Sequence[str], epsilons: Sequence[float], seed: int
) -> dict[str, Any]:
    """`gains` is how far each attack moved the victim's outputs, at each ε."""
    seed = derive_seed(seed, "screening")
    with seeded_globals(seed), closing(build_env(testbed.make_env)) as env:
        counted, image = CountedVictim(testbed.victim, env.action_space), testbed.image(env)
        frames, steps = _gather(env, counted, testbed, seed)
        balls = [LinfBall(image, epsilon) for epsilon in epsilons]
        found: dict[str, list[Any]] = {}
        for group in [[each] for each in frames] if testbed.victim.recurrent else [frames]:
            with counted.from_state(group[0][1]):
                batch = stack([observation for observation, _ in group])
                for name, value in (
                    _Frames(batch, counted, balls, testbed.device, seed).examine(attacks).items()
                ):
                    found.setdefault(name, []).append(value)
    means = {name: np.mean(values, 0).tolist() for name, values in found.items()}
    gains = {name: means.pop(name) for name in attacks if name in means}
    return {**means, "gains": gains, "env_steps": steps, "victim_queries": counted.counter.spent}


def has_dead_gradients(found: Mapping[str, Any]) -> bool:
    """Zero, not finite or absent on most frames, as after `round`, `detach` or a cast to bytes."""
    return found.get("sloped", 1) <= 0.5


def has_masked_gradients(found: Mapping[str, Any]) -> bool:
    """Whether a search on scores moved the victim further than its gradients did."""
    white, black = (
        max(
            (sum(gains) for name, gains in found.get("gains", {}).items() if name in family),
            default=None,
        )
        for family in (GRADIENT_FAMILY, SCORE_FAMILY)
    )
    return white is not None and black is not None and black > 1.2 * max(white, 0) + 1e-6


def _gather(env: Any, counted: CountedVictim, testbed: Testbed, seed: int) -> tuple[list[Any], int]:
    """Observations of clean play, each with a recurrent victim's state before it."""

    def choose(observations: dict[int, Any]) -> list[tuple[Any, Any]]:
        frame = copy.deepcopy(observations[0]), counted.snapshot()
        return [(counted.act(observations[0]), frame)]

    steps = roll_out([env], [count(seed)], choose, testbed.max_steps, testbed.victim)
    chosen = np.random.default_rng(seed).choice(_STEPS, _FRAMES, replace=False)
    return [step.choice for n, step in enumerate(islice(steps, _STEPS)) if n in chosen], _STEPS


class _Frames:
    def __init__(
        self, batch: Any, counted: CountedVictim, balls: Sequence[LinfBall], device: str, seed: int
    ) -> None:
        self._batch, self._counted, self._balls = batch, counted, balls
        self._device, self._seed, self._codec = device, seed, counted.codec
        self._access, layout = counted.victim.access(counted.action_space), balls[0].layout
        clean = layout.read(batch, batched=True).to(device)
        self._image = layout.to_images(clean)
        self._view = VictimView(counted, balls[-1], batch, clean, seed)
        self._functions = self._view.functions(self._access)

    def examine(self, attacks: Sequence[str]) -> dict[str, Any]:
        actions = [self._action(self._seed + draw) for draw in range(4)]
        found: dict[str, Any] = {
            "varies": any(not torch.allclose(each, actions[0], atol=1e-5) for each in actions)
        }
        if Access.GRADIENTS in self._access:
            found |= self._examine_network(actions[0])
        for name in attacks:
            if found.get("sloped") or Access.GRADIENTS not in load_attack(name).needs:
                found[name] = [self._gain(name, ball) for ball in self._balls]
        return found

    def _action(self, seed: int) -> Tensor:
        seed_globals(seed)
        return self._codec.encode(self._counted.actions(self._batch, len(self._image))).to(
            self._device
        )

    def _examine_network(self, action: Tensor) -> dict[str, float]:
        network = self._functions["network"]
        clean = network(self._image).detach()
        noisy = not torch.allclose(clean, network(self._image), atol=1e-6)
        agrees = (self._codec.executed(clean) - action.clamp(-1, 1)).abs().amax(1) < 0.1
        nearby = self._image + self._balls[0].reach * (2 * torch.rand_like(self._image) - 1)
        gradient = torch.zeros_like(nearby)
        with torch.enable_grad(), suppress(VictimError):  # raised where no gradient passes
            outputs = network(nearby := nearby.clamp(0, 1).requires_grad_())
            gradient = slope(outputs * torch.randn_like(outputs), nearby)
        shares = {"sloped": gradient.flatten(1).any(1), "agrees": agrees}
        return {"noisy_network": noisy, **{k: float(v.float().mean()) for k, v in shares.items()}}

    def _gain(self, name: str, ball: LinfBall) -> float:
        space, layout, query = self._counted.action_space, ball.layout, self._functions["query"]
        attacker = Attacker(load_attack(name), ball, self._counted, space, self._device)
        attacker.seed(self._seed)
        planes = layout.to_planes(torch.from_numpy(attacker.perturb(self._batch).pixels))
        clean, moved = query(self._image), query(layout.to_images(planes.to(self._device)))
        gain = change(clean, self._codec)
        return float((gain(moved) - gain(clean)).mean())
