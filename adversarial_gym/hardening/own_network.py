"""Fine-tuning a copy of the agent's own network, through the agent's own code."""

import copy
import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from adversarial_gym.adversaries.problem import AttackProblem
from adversarial_gym.hardening.changes import Changes
from adversarial_gym.hardening.learner import Learner, Sequences, draw_seed, random_place
from adversarial_gym.learning.loop import Metrics
from adversarial_gym.learning.muon import Muon
from adversarial_gym.runtime.devices import evaluating, to_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.spaces.batches import map_arrays, stack, take, to_tensors
from adversarial_gym.spaces.history import History
from adversarial_gym.victims.access import Access
from adversarial_gym.victims.chunks import Cadence
from adversarial_gym.victims.copying import copy_victim, module_of
from adversarial_gym.victims.gradients import KeepingGradients
from adversarial_gym.victims.policy import Policy
from adversarial_gym.victims.smoothing import smoothing
from adversarial_gym.victims.state_copies import copy_state, differentiable_states
from adversarial_gym.victims.victim import Victim

OWN = "own"
_LEARNING_RATE = 0.006  # as a share of the size of each layer's weights
_WARM_UP = 20  # updates, in which the optimisers learn the size of the gradients
_WIDEST_FOR_MUON = 256  # rows or columns, whichever are fewer
_CLOSE = 0.1  # a temperature below this is that of Q-values, whose gaps may widen
_SOFTENING_RATE = 0.02
_KEPT_ATTACKS = 16
_FRESH_STARTS = 0.15  # the share of attacks that begin anew
_WIDTHS = (0.03, 0.1, 0.3)  # of the smoothing: a network learns to hide from any single one
_INSTEAD = "Or leave network= out, for a new one."


class OwnNetwork(Learner):
    batch_size, ramp = 32, (0.0, 0.4)
    updates: Tensor

    def __init__(self, problem: AttackProblem, changes: Changes, example: Any) -> None:
        """`example` is an observation."""
        super().__init__(problem.codec, changes)
        self._problem, self._agent = problem, problem.policy.victim
        self._copy = _copy(self._agent, problem.codec.space)
        self._policy, self._original = map(self._reading_windows, (self._copy, self._agent))
        self.register_buffer("reach", torch.ones(self.codec.size))
        self.register_buffer("updates", torch.zeros((), dtype=torch.long))
        self.softening = nn.Parameter(torch.zeros(self.codec.size))
        """The logarithm of what the copy's scores are divided by, beyond the agent's temperature.

        A step that is small for the weights is far wider than the gaps between close Q-values.
        """
        self.to(self._copy.device)
        self._places: dict[int, Tensor] = {}
        """Where earlier attacks ended."""
        self._flags = {each: each.requires_grad for each in self._copy.module.parameters()}
        self._trained = self._examine(example)
        # A step is too small for half precision, so the optimiser moves weights of its own.
        self.weights = nn.ParameterList(
            each if each.element_size() >= 4 else each.detach().float() for each in self._trained
        )
        self.optimisers = self._optimisers()
        self.register_load_state_dict_post_hook(lambda *_: self._publish())

    def extras(self, observations: Any) -> Tensor:
        rows = range(len(self.changes.layout.images[0].entry(observations)))
        return torch.stack([self._problem.extras(take(observations, row)) for row in rows])

    def outputs(self, inputs: Tensor, batch: Sequences) -> tuple[Tensor, list[Any]]:
        outputs, states = self._unroll(self._policy, inputs, batch)
        widening = self.codec.join(_shared, _shared, self.softening[None]).exp()
        return outputs / (self.temperature * widening.where(self.temperature < _CLOSE, 1)), states

    def update(self, batch: Sequences, strength: float, progress: float, share: Any) -> Metrics:
        losses = self._halves(batch, strength)
        learnt = [self.softening, *self._trained]
        gradients = torch.autograd.grad(losses.mean(), learnt, allow_unused=True)
        self._policy.check()
        for weights, gradient in zip([self.softening, *self.weights], gradients, strict=True):
            weights.grad = gradient if gradient is None else gradient.to(weights).nan_to_num_(0)
        self.updates += 1
        rate = min(1.0, int(self.updates) / _WARM_UP, 1.5 * (1 - progress))
        for optimiser in self.optimisers.values():
            for group in optimiser.param_groups:
                group["lr"] = rate * group["full_rate"]
            optimiser.step()
            optimiser.zero_grad()
        self._publish()
        changed_loss, clean_loss = losses.tolist()
        return {"clean_loss": clean_loss, "changed_loss": changed_loss}

    def victim(self) -> Victim:
        return self._copy

    def finish(self) -> Victim:
        """The copy, frozen where the agent is. Without memory, it keeps the agent's critic."""
        for weights, flag in self._flags.items():
            weights.requires_grad_(flag)
        if not self._agent.recurrent:
            self._copy.critic = self._agent.critic
        return self._copy

    def _attack_faintly(
        self, low: Tensor, high: Tensor, batch: Sequences, rng: np.random.Generator
    ) -> Tensor:
        """It goes on from where earlier attacks ended, and sees through ReLUs that are off.

        Two steps from a random place would only teach the network to switch its units off.
        """
        slots = (rng.permutation(max(len(low), _KEPT_ATTACKS))[: len(low)] % _KEPT_ATTACKS).tolist()
        noise = random_place(low, rng)
        starts = [
            noise if rng.random() < _FRESH_STARTS else self._places.get(slot, noise)
            for slot in slots
        ]
        with smoothing(float(rng.choice(_WIDTHS))):
            places = self._climb(torch.stack(starts)[:, None, None], low, high, batch)
        self._places.update(zip(slots, places[:, -1, -1].clone(), strict=True))
        return low.lerp_(high, places)

    def _optimisers(self) -> dict[str, torch.optim.Optimizer]:
        """Muon needs far fewer frames than Adam, and takes every matrix that it can afford."""
        sizes, narrow = _sizes(self._copy.module), list[Any]()
        others: list[Any] = [{"params": [self.softening], "full_rate": _SOFTENING_RATE}]
        for weights, trained in zip(self.weights, self._trained, strict=True):
            rate, inputs = _LEARNING_RATE * sizes[trained], math.prod(weights.shape[1:])
            if weights.ndim > 1 and min(len(weights), inputs) <= _WIDEST_FOR_MUON:
                narrow.append({"params": [weights], "full_rate": rate * math.sqrt(inputs)})
            else:
                others.append({"params": [weights], "full_rate": rate})
        adam = {"adam": torch.optim.Adam(others, betas=(0.9, 0.99), eps=1e-12)}
        return {**adam, "muon": Muon(narrow, 0)} if narrow else {**adam}

    def _halves(self, batch: Sequences, strength: float) -> Tensor:
        """A network that draws noise is to answer as the agent does with the same noise."""
        if not self._draws:
            return self.halves(batch, strength, draw_seed())
        seed, changed = draw_seed(), slice(len(batch["image"]) // 2)
        clean, inputs = (self.inputs(batch, changed, each, seed) for each in (0, strength))
        with seeded_globals(seed), torch.no_grad():
            labels = self._unroll(self._original, clean, batch)[0].clamp(-self.reach, self.reach)
        with seeded_globals(seed):
            outputs = self.advance(inputs, batch)
        return self.loss(outputs, batch | {"label": labels}).view(2, -1).mean(1)

    def _unroll(self, policy: Policy, images: Tensor, batch: Sequences) -> tuple[Tensor, list[Any]]:
        remembers, outputs = "history" in batch, []
        rows = [
            replace(each, frames={}, state=each.state if each.step else policy.initial_state())
            for each in batch.get("history", ())
        ] or [History() for _ in images]
        with differentiable_states(), evaluating(policy.victim.module):
            for now, extras in zip(_steps(images), _steps(batch["extras"]), strict=True):
                seen = self._observations(now.flatten(0, 1), extras.flatten(0, 1))
                if frames := self._agent.cadence.frames:
                    seen = map_arrays(lambda x: x.reshape(-1, frames, *x.shape[1:]), seen)
                outputs.append(policy.network(seen, rows, advances=remembers).to(images.device))
                for row in rows:
                    row.step += 1
        return torch.stack(outputs, 1), [copy_state(row.state) for row in rows if remembers]

    def _observations(self, images: Tensor, extras: Tensor) -> Any:
        """As a victim's network takes them, with gradients to the images."""
        layout = self.changes.layout
        pixels = layout.from_planes(layout.to_units(images))
        if layout.images == [layout] and not layout.path:
            return pixels
        blank = torch.zeros(images.shape, dtype=layout.dtype)
        others = self._problem.observations(blank, extras)
        return layout.replace(to_tensors(others, lambda x: to_device(x, images.device)), pixels)

    def _reading_windows(self, victim: Victim) -> Policy:
        """It is handed whole windows of frames, so that gradients reach each."""
        (victim := copy.copy(victim)).cadence = Cadence()
        return Policy(victim, self.codec.space)

    def _examine(self, example: Any) -> list[Tensor]:
        """The weights to train: those that are not frozen, or all if the whole network is."""
        layout, policy, observations = self.changes.layout, self._policy, stack([example] * 2)
        shape = 2, 1, self._agent.cadence.frames or 1
        batch: Sequences = {"extras": self.extras(observations)[:, None, None].expand(*shape, -1)}
        batch |= {"history": [History(), History()]} if self._agent.recurrent else {}
        images = layout.to_images(layout.read(example)).to(self.reach.device)
        images = images.repeat(*shape, 1, 1, 1).requires_grad_()
        weights = [each.requires_grad_() for each in self._flags if each.is_floating_point()]

        def answer() -> Tensor:
            return self._unroll(policy, images, batch)[0]

        row, first = History(state=policy.initial_state()), self._agent.cadence.at_start(example)
        acting = _storages_read_by(partial(policy.actions, stack([first]), [row]))
        self._refuse_other_weights(acting, _storages_read_by(answer))
        plain = not self._agent.recurrent and self.codec.continuous
        self._draws = plain and not torch.allclose(answer(), answer(), atol=1e-5)
        sloped = _reached(answer(), [images, *weights])
        used = [each for each in weights if any(each is x for x in sloped)]
        if not any(each is images for each in sloped):
            # A frozen encoder often runs under `no_grad`, which would hide it from the attack.
            self._copy.network = policy.victim.network = partial(_through, self._copy.network)
        trained = [each for each in used if self._flags[each]] or used
        if self._agent.recurrent:  # a first step need not read what is remembered
            trained = [each for each in weights if self._flags[each]] or weights
        if not trained:
            raise UsageError(f"No gradient reaches the weights of {self._agent.name}. {_INSTEAD}")
        for each in weights:
            each.requires_grad_(any(each is x for x in trained))
        return list(trained)

    def _refuse_other_weights(self, acting: set[int], answering: set[int]) -> None:
        """Training would then change nothing, or the proof would be of other weights."""
        modules: Any = self._copy.module, module_of(self._agent)
        own, original = (_storages(each.parameters()) for each in modules)
        if original & (acting | answering) or not own & acting & answering:
            raise UsageError(
                f"A copy of {self._agent.name} does not act by a copy of its module. Pass "
                f"victim_from_module(module, ...), with the torch module that it runs. {_INSTEAD}"
            )

    @torch.no_grad()
    def _publish(self) -> None:
        for weights, trained in zip(self.weights, self._trained, strict=True):
            if weights is not trained:
                trained.copy_(weights)


def _copy(agent: Victim, actions: Any) -> Victim:
    module = module_of(agent)
    has_weights = module is not None and bool([*module.parameters()])
    if Access.GRADIENTS not in agent.access(actions) or not has_weights:
        raise UsageError(
            f'network="own" needs the gradients of a torch module, and {agent.name} gives none. '
            'Say what your module returns, as in victim_from_module(module, "logits"). Or pass '
            "Victim(policy, network=..., module=...), with get_state= and set_state= if it has "
            f"memory. {_INSTEAD}"
        )
    (agent := copy.copy(agent)).module = module
    return copy_victim(agent)


def _sizes(module: nn.Module) -> dict[Tensor, float]:
    """For each parameter, the root mean square of the largest one in its layer.

    A layer of zeros has that of torch's own initialisation.
    """
    sizes: dict[Tensor, float] = {}
    for layer in module.modules():
        if own := list(layer.parameters(recurse=False)):
            largest = max(own, key=torch.numel).detach().float()
            size = largest.norm().item() / math.sqrt(largest.numel() or 1)
            sizes |= dict.fromkeys(own, size or (3 * math.prod(largest.shape[1:])) ** -0.5)
    return sizes


def _shared(columns: Tensor) -> Tensor:
    """The scores of one choice keep their order only if they are scaled alike."""
    return columns.mean(1, keepdim=True).expand_as(columns)


def _steps(sequences: Tensor) -> Sequence[Tensor]:
    """The backward pass of `unbind` copies, and that of `squeeze` does not."""
    return sequences.unbind(1) if sequences.shape[1] > 1 else [sequences.squeeze(1)]


def _reached(outputs: Tensor, leaves: Sequence[Tensor]) -> list[Tensor]:
    if not outputs.requires_grad:
        return []
    gradients = torch.autograd.grad(outputs.sum(), leaves, allow_unused=True)
    return [each for each, x in zip(leaves, gradients, strict=True) if x is not None]


def _through(network: Any, batch: Any) -> Any:
    with evaluating(network), KeepingGradients(thorough=True):
        return network(batch)


def _storages(values: Iterable[Any]) -> set[int]:
    dense = (x for x in values if isinstance(x, Tensor) and x.layout == torch.strided and x.numel())
    return {each.untyped_storage()._cdata for each in dense}


def _storages_read_by(call: Callable[[], Any]) -> set[int]:
    read = set[int]()

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            read.update(_storages(tree_leaves((args, kwargs))))
            return func(*args, **(kwargs or {}))

    with torch.compiler.set_stance("force_eager"), Noting():
        call()
    return read
