"""What an attacker could make the agent do, or remember, as tried on stored frames."""

from collections import Counter
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map

from adversarial_gym.attacks.aims import Direction
from adversarial_gym.evaluation.screening import Frames, is_clearly_further
from adversarial_gym.playing.engine import Engine
from adversarial_gym.runtime.errors import VictimError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.threats.threat import Threat
from adversarial_gym.victims.state_copies import differentiable_states
from adversarial_gym.victims.states import flat_state, holds_floats

_VALUES = 2**20  # of all the stored frames: 16 of DMC's
_FEWEST_FRAMES, _MOST_FRAMES = 8, 150
_LONGEST_PLAY = 1_000  # steps, from which they are drawn
_MOST_AIMS = 96
_PATIENT_QUERIES = 12  # for a choice, which a few steps may fall just short of
_ENOUGH = 0.8  # of the frames that those reach, for fewer queries to do
_NEARING = 1e-3  # what closing a gap counts for, beside reaching a choice on a frame
_SPARING_ROUNDS = 3  # so many equivalents of one action are seen through
_DIRECTIONS = 2  # of the state that is read, and of the state that is written
_SAME_DIRECTION = 0.95  # a cosine
_OBJECTIVES = ("change", "hold", "hold-opposite")
_MEMORY_OBJECTIVES = ("hold", "hold-opposite", "worst")

Options = dict[str, Any]
_SMOOTH: Options = {"smooth": True}


def find_aims(
    engine: Engine, threat: Threat, strength: float, queries: int, length: int, seed: int
) -> dict[str, Any]:
    """PGD's options for each of the `aims` in reach. `length` is that of a clean episode."""
    count = min(_MOST_FRAMES, max(_FEWEST_FRAMES, _VALUES // threat.layout.space.low.size))
    steps = min(_LONGEST_PLAY, max(_MOST_FRAMES, length))
    with seeded_globals(seed := derive_seed(seed, "aiming")):
        frames = Frames(engine, seed, threat, count, steps)
        reach = _Reach(frames, strength, queries, frames.varies())
        aims, remembers = reach.of_actions(), frames.policy.victim.recurrent
        directions = _memory_directions(frames, threat.reach(strength)) if remembers else []
        aims += reach.of_memory(directions or [])
        aims = [*reach.unaimed(), *aims]
    is_hidden = directions is None or frames.policy.victim.cadence.rereads
    return {"aims": aims, "memory_is_hidden": is_hidden} | frames.spent


def as_options(stored: Options) -> Options:
    """An aim as JSON holds it, with values that can be hashed."""
    found = {name: _frozen(value) for name, value in stored.items()}
    return found | ({"memory": Direction(*found["memory"])} if "memory" in found else {})


class _Reach:
    def __init__(self, frames: Frames, strength: float, queries: int, samples: bool) -> None:
        self._frames, self._strength, self._queries = frames, strength, queries
        self._codec = frames.policy.codec.single
        self._samples = samples
        self._usual = self._outputs(frames.images)
        gain = partial(frames.gain, "pgd", strength, queries=_PATIENT_QUERIES)
        is_masked = any(
            is_clearly_further(gain(objective=each, smooth=True), gain(objective=each))
            for each in ("change", "worst")  # the first divides its effort between all the rivals
        )
        self._gradients: Options = _SMOOTH if is_masked else {}
        """The better kind for an aim at no single output."""

    def unaimed(self) -> list[Options]:
        """The usual objectives, if ReLUs that are off hid from them what they could reach."""
        aims = [{"objective": each, "queries": _PATIENT_QUERIES} for each in _OBJECTIVES]
        return [each | _SMOOTH for each in aims] if self._gradients else []

    def of_actions(self) -> list[Options]:
        """Each action and each direction that some frame can be moved towards, the easiest first.

        One that no stored frame reaches may yet be reached on a rare frame, which can decide all.
        """
        gains: list[tuple[float, Options]] = []
        for columns, discrete in self._codec.parts:
            for column in range(columns.start, columns.stop):
                for name, sign in (("up", 1), ("down", -1))[: 1 if discrete else 2]:
                    gains.append(self._gain({name: column}, column, sign, discrete))
        ranked = sorted((each for each in gains if each[0] > 0), key=lambda each: -each[0])
        sparing = self._sparing() if ranked and not self._codec.continuous else []
        return [*(aim for _, aim in ranked[:_MOST_AIMS]), *sparing]

    def of_memory(self, directions: list[Tensor]) -> list[Options]:
        """Each way of misleading it along those directions that a frame can move."""
        aims: list[Options] = []
        for number, values in enumerate(directions):
            aim = {"memory": [number, values.double().round(decimals=2).tolist()]} | self._gradients
            images = self._attack(aim | {"objective": "hold"})
            with torch.no_grad():
                before, after = map(self._frames.context.remembered, (self._frames.images, images))
            if ((after - before) @ values).abs().max() > 0:
                aims += [aim | {"objective": each} for each in _MEMORY_OBJECTIVES]
        return aims

    def _gain(self, aim: Options, column: int, sign: int, discrete: bool) -> tuple[float, Options]:
        """How far it moves that output, and the aim with the gradients and queries it needs."""

        def gain(options: Options) -> float:
            outputs = self._outputs(self._attack(options))
            reached = (sign * self._moves(outputs)[:, column]).clamp(min=0)
            return (reached + _NEARING * self._nearing(outputs)[:, column]).mean().item()

        patience = {"queries": _PATIENT_QUERIES} if discrete else {}
        most, smooth = gain(aim | patience), gain(aim | patience | _SMOOTH)
        if is_clearly_further(smooth, most):
            most, aim = smooth, aim | _SMOOTH
        needs_patience = discrete and most and gain(aim) < _ENOUGH * most
        return most, aim | patience if needs_patience else aim

    def _sparing(self) -> list[Options]:
        """Each leaves out the swaps that the last one made most, in case those are harmless."""
        aims, spared, aim = list[Options](), list[list[int]](), dict[str, Any]()
        for _ in range(_SPARING_ROUNDS + 1):
            swaps = Counter[tuple[int, int]]()
            moves = self._moves(self._outputs(self._attack(aim | self._gradients)))
            for columns, discrete in self._codec.parts:
                changed = moves[moves[:, columns].any(1)][:, columns] if discrete else ()
                swaps.update(
                    (columns.start + int(x.argmin()), columns.start + int(x.argmax()))
                    for x in changed
                )
            new = [pair for pair, _ in swaps.most_common() if list(pair) not in spared]
            if not new:
                break
            aims += [aim | self._gradients] if aim else []
            spared = sorted([*spared, *map(list, dict(reversed(new)).items())])
            aim = {"spare": spared}
        return aims

    def _moves(self, outputs: Tensor) -> Tensor:
        return self._executed(outputs) - self._executed(self._usual)

    def _nearing(self, outputs: Tensor) -> Tensor:
        """For each choice, the share of its gap to the best score that has closed."""
        before, after = (
            self._codec.join(lambda x: x.amax(1, keepdim=True) - x, torch.zeros_like, each)
            for each in (self._usual, outputs)
        )
        return (1 - after / before).nan_to_num(0).clamp(min=0)

    def _attack(self, aim: Options) -> Tensor:
        options = {"queries": self._queries} | as_options(aim)
        return self._frames.attacked("pgd", self._strength, **options)

    @torch.no_grad()
    def _outputs(self, images: Tensor) -> Tensor:
        """A row for each action of each frame's chunk."""
        return self._frames.context.network(images).reshape(-1, self._codec.size)

    def _executed(self, outputs: Tensor) -> Tensor:
        """An agent that samples has odds."""
        chosen = self._codec.soften(outputs) if self._samples else self._codec.executed(outputs)
        # An env may not clip an action that is past its bounds, or may have none.
        return self._codec.join(lambda x, _: x, lambda _, x: x, chosen, outputs)


def _memory_directions(frames: Frames, epsilon: float) -> list[Tensor] | None:
    """Those that the agent's actions depend on most, and those that a frame moves most.

    `None` if no gradient passes from a frame to the state.
    """
    context, images = frames.context, frames.images
    try:
        with torch.enable_grad():
            written = context.remembered(leaf := images.clone().requires_grad_())
            (slopes,) = torch.autograd.grad((written * torch.randn_like(written)).sum(), leaf)
        noisy = context.remembered((images + epsilon * context.signs(images)).clamp(0, 1))
    except (VictimError, RuntimeError):  # also where the state's size varies
        return None
    if not slopes.any():
        return None
    read = [slope for row in range(len(images)) if len(slope := _read_slope(frames, row))]
    samples = [torch.stack(read).to(written)] if read and len(read[0]) == written.shape[1] else []
    found: list[Tensor] = []
    for sample in (*samples, (noisy - written).detach()):
        _, sizes, axes = torch.linalg.svd(sample.nan_to_num(0), full_matrices=False)
        for axis in axes[sizes > 1e-4 * sizes[0]][:_DIRECTIONS]:
            if all(abs(torch.cosine_similarity(axis, x, 0)) < _SAME_DIRECTION for x in found):
                found.append(axis / axis[axis.abs().argmax()])
    return found


def _read_slope(frames: Frames, row: int) -> Tensor:
    """The gradient, for the state before one frame, of a random mixture of its outputs."""
    context, history = frames.context.of_rows([row]), frames.histories[row]
    kept = history.state
    history.state = state = tree_map(
        lambda x: torch.as_tensor(x).clone().requires_grad_() if holds_floats(x) else x, kept
    )
    found = torch.zeros(0)
    # An episode's first state may be empty, and a network may want its own as arrays.
    with suppress(VictimError, RuntimeError, ValueError), differentiable_states():
        with torch.enable_grad():
            outputs = context.network(frames.images[row : row + 1])
            mixture = (outputs * torch.randn_like(outputs)).sum()
        leaves = list(filter(holds_floats, tree_leaves(state)))
        found = flat_state(list(torch.autograd.grad(mixture, leaves, materialize_grads=True)))
    history.state = kept
    return found


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
