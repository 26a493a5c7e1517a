"""A torch module as a victim: plain, scripted, exported or recurrent, or one of CleanRL's."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn
from torch.distributions import Distribution, Independent

from adversarial_gym.runtime.arguments import require_choice
from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import AttackWarning, UsageError
from adversarial_gym.spaces.actions import ActionCodec, action_codec
from adversarial_gym.spaces.batches import map_arrays, take, to_tensors
from adversarial_gym.victims.adapters.cleanrl import CleanRLAgent, is_cleanrl_agent
from adversarial_gym.victims.adapters.recurrence import HoldsState
from adversarial_gym.victims.state_copies import copy_state
from adversarial_gym.victims.victim import Victim

OUTPUTS = ("logits", "q-values", "actions")
_TRAINING_CALL = re.compile(
    r"dropout[\w.]*\(\w+, 0\.0*[1-9]\d*, True\)|batch_norm[\w.]*\((\w+, ){5}True"
)
# An optional argument is known by its name, since it may as well be a mask or an action.
_STATE_NAME = re.compile(r"state|hidden|carry|mem|rnn|lstm|gru|cache|^h[a-z\d]?(_|$)|_h[a-z]?$")
_CELL_NAME = re.compile(r"cell|^c[a-z\d]?(_|$)|_c[a-z]?$")  # the other half of an LSTM's
_ONE_STATE = "Wrap it in a module that is called as `scores, state = module(x, state)`."
_OTHER_NAME = re.compile(r"act|mask|goal|done|determin|info|target|label")
NO_STATE: Any = type("NoState", (), {"__repr__": lambda _: "<not recurrent>"})()


def victim_from_module(
    module: Any,
    outputs: str,
    *,
    preprocess: Callable[[Any], Any] | None = None,
    critic: Callable[..., Tensor] | None = None,
    sample: bool = False,
    initial_state: Any = NO_STATE,
    chunk: int | None = None,
    frames: int | None = None,
) -> Victim:
    """A module that maps a batch of float observations to `"logits"`, `"q-values"` or `"actions"`.

    Of several results, such as `(logits, value)`, the first is taken.

    Args:
        preprocess: Differentiable, from the env's own layout and range: `lambda x: x / 255`.
        critic: From preprocessed observations and actions to values or, if actions are
            discrete, from the observations to Q-values. A Q-network is its own critic.
        sample: Draw from the logits instead of taking the largest.
        initial_state: For a recurrent module, called as `module(x, state)`, whose last result is
            its next state. It may be `None`. By default it is that argument's own default.
        chunk: The actions that run before it looks again, if it gives `(B, T, ...)`.
        frames: The observations that it reads at once, as `Victim` stacks them.

    Examples:
        >>> q_network = nn.Sequential(nn.Flatten(), nn.Linear(4 * 84 * 84, 6))
        >>> victim = victim_from_module(q_network, "q-values", preprocess=lambda x: x / 255)
        >>> victim(np.zeros((4, 84, 84), np.uint8)) in range(6)
        True
    """
    if isinstance(module, torch.export.ExportedProgram):
        module = module.module()
    if not isinstance(module, nn.Module):
        raise UsageError(f"module must be a torch.nn.Module, not {module!r}.")
    require_choice(OUTPUTS, outputs=outputs)
    if sample and outputs != "logits":
        raise UsageError(f"sample=True needs logits, not {outputs}.")
    if not sample and _was_exported_training(module):
        raise UsageError(
            "This module was exported in train mode, so its dropout or batch norm stays on. Call "
            "module.eval() before exporting or tracing it."
        )
    name = getattr(module, "original_name", type(module).__name__)
    if is_cleanrl_agent(own := module):
        module = CleanRLAgent(own)
        initial_state = None if module.recurrent else NO_STATE
    adapter = ModuleAdapter(module, outputs, preprocess, critic, sample)
    arguments = _further_arguments(module)
    if (name_of_state := _state_argument(arguments)) is not None:
        adapter.keyword = name_of_state if arguments[name_of_state].by_keyword else None
        if initial_state is NO_STATE:
            initial_state = arguments[name_of_state].default
    adapter.doubtful = [
        name
        for name, each in arguments.items()
        if each.default is None and not _OTHER_NAME.search(name)
    ]
    victim = adapter.as_victim(name, initial_state, chunk, frames)
    victim.module = own
    return victim


def float_tensors(batch: Any, module: nn.Module) -> Any:
    """Arrays or tensors, nested or not, on the module's device and in its precision."""
    like = next(module.parameters(), torch.empty(0))
    return to_tensors(batch, lambda tensor: tensor.to(like, copy=True))


class _Argument(NamedTuple):
    required: bool
    default: Any
    by_keyword: bool


class ModuleAdapter(HoldsState):
    """From a network's results to actions, scores and a state. Other frameworks build on it."""

    def __init__(
        self, module: nn.Module, outputs: str, preprocess: Any, critic: Any, sample: bool
    ) -> None:
        self._module, self._outputs, self._sample = module, outputs, sample
        self._preprocess, self._critic = preprocess, critic
        self._codec: ActionCodec | None = None
        self._chunked = False
        self.state: list[Any] = []
        """A recurrent module's state, alone in the list."""
        self.keyword: str | None = None
        """The state's name, where it cannot be passed as the second argument."""
        self.doubtful: list[str] = []
        """Optional arguments whose names do not say whether they are a state."""

    def as_victim(
        self, name: str, initial_state: Any, chunk: int | None, frames: int | None
    ) -> Victim:
        self._chunked = chunk is not None
        own_critic = self.network if self._outputs == "q-values" else None
        victim = Victim(
            self.act,
            batched=True,
            scores=None if self._outputs == "actions" else self.scores,
            network=self.network,
            critic=own_critic if self._critic is None else self.value,
            name=name,
            module=self._module,
            chunk=chunk,
            frames=frames,
        )
        victim.bind = self.bind
        if initial_state is not NO_STATE:
            self.initial = [initial_state]
            self.reset()
            self.share_state(victim)
        return victim

    def bind(self, action_space: spaces.Space) -> None:
        self._codec = action_codec(action_space)

    def network(self, batch: Any) -> Tensor:
        inputs, sizes = self._inputs(batch), list[int]()
        map_arrays(lambda array: sizes.append(len(array)), batch)
        if not isinstance(self._module, torch.jit.ScriptModule | torch.fx.GraphModule):
            return self._run(inputs)
        with suppress(RuntimeError, AssertionError):
            if len(result := self._run(inputs)) == sizes[0]:
                return result
        try:  # it may have been traced or exported for one observation
            return torch.cat([self._run(take(inputs, slice(n, n + 1))) for n in range(sizes[0])])
        except (RuntimeError, AssertionError) as error:
            raise UsageError(
                f"{error} Export it with a float example, in a batch of one."
            ) from error

    @torch.no_grad()
    def scores(self, batch: Any) -> np.ndarray:
        return self.network(batch).float().cpu().numpy()

    def act(self, batch: Any) -> Any:
        raw = torch.from_numpy(self.scores(batch))
        if not self._chunked:
            return self._actions(raw)
        steps = self._actions(raw.flatten(0, 1))
        return map_arrays(lambda x: x.reshape(*raw.shape[:2], *x.shape[1:]), steps)

    def _actions(self, raw: Tensor) -> Any:
        codec = self._codec
        if self._outputs == "actions" and (codec is None or codec.space.shape is not None):
            return raw.numpy()
        if raw.isnan().any():  # argmax would pass NaN off as action 0
            return np.full(len(raw), np.nan)
        codec = codec or action_codec(spaces.Discrete(raw.shape[1]))
        if (width := raw[0].numel()) != codec.network_size:
            raise UsageError(
                f"It gives {width} numbers, and {codec.space} needs {codec.network_size}."
            )
        outputs = codec.outputs(raw.reshape(len(raw), width))
        return codec.actions(codec.join(_draw, lambda x: x, outputs) if self._sample else outputs)

    def value(self, batch: Any, *actions: Tensor) -> Tensor:
        with evaluating(self._critic):
            return self._critic(self._inputs(batch), *float_tensors(actions, self._module))

    def _inputs(self, batch: Any) -> Any:
        tensors = float_tensors(batch, self._module)
        with evaluating(self._preprocess):
            return tensors if self._preprocess is None else self._preprocess(tensors)

    def _run(self, inputs: Any) -> Tensor:
        with evaluating(self._module):
            if self.keyword is None:
                result = self._module(inputs, *self.state)
            else:
                result = self._module(inputs, **{self.keyword: self.state[0]})
        if self.state and isinstance(result, Mapping) and any(map(_STATE_NAME.search, result)):
            raise UsageError(f"The module returns its state in a dict. {_ONE_STATE}")
        if not isinstance(result, list | tuple) or len(result) < 2:
            return self._head(result)
        if self.state:
            *result, state = result
            self.state = [copy_state(state)]
        elif self.doubtful:
            warnings.warn(
                f"The module is played without {self.doubtful[0]}=. If that is its memory, pass "
                "initial_state=None to victim_from_module.",
                AttackWarning,
                stacklevel=1,
            )
        return self._head(result)

    def _side_by_side(self, heads: list[Tensor]) -> Tensor:
        """A chunk keeps its steps' axis."""
        return torch.cat([x.reshape(*x.shape[: 1 + self._chunked], -1) for x in heads], -1)

    def _head(self, result: Any) -> Tensor:
        codec = self._codec
        if isinstance(result, Distribution):
            result = getattr(result, "base_dist", result) if type(result) is Independent else result
            return result.logits if hasattr(result, "logits") else result.mean
        if isinstance(result, Mapping):
            if codec is not None and isinstance(codec.space, spaces.Dict):
                return codec.flatten({key: self._head(result[key]) for key in codec.space})
            names = [name for name in result if name.startswith(("logit", "q", "action", "mean"))]
            return self._head(result[(names or list(result))[0]])
        if isinstance(result, list | tuple):
            heads = [self._head(result[0])]
            if codec is not None and len(codec.parts) > 1:
                for each in result[1:]:  # one for each choice, and perhaps a value after
                    if self._side_by_side(heads).shape[-1] < codec.network_size:
                        heads.append(self._head(each))
            return self._side_by_side(heads)
        return result


def _was_exported_training(module: nn.Module) -> bool:
    """There the mode is a constant in the graph."""
    exported = torch.jit.ScriptModule | torch.fx.GraphModule
    codes = (getattr(each, "code", "") for each in module.modules() if isinstance(each, exported))
    return any(_TRAINING_CALL.search(code) for code in codes)


def _draw(logits: Tensor) -> Tensor:
    return torch.zeros_like(logits).scatter(1, logits.softmax(1).multinomial(1), 1)


def _further_arguments(module: nn.Module) -> dict[str, _Argument]:
    """Those of `forward` that follow the observations, by name."""
    if isinstance(module, torch.jit.ScriptModule):
        return {
            each.name: _Argument(not each.has_default_value(), each.default_value, index > 0)
            for index, each in enumerate(module.forward.schema.arguments[2:])  # type: ignore[attr-defined]
        }
    if not inspect.ismethod(module.forward) or isinstance(module, torch.fx.GraphModule):
        return {}
    _, *others = inspect.signature(module.forward).parameters.values()
    return {
        each.name: _Argument(
            each.default is each.empty,
            None if each.default is each.empty else each.default,
            index > 0 or each.kind is each.KEYWORD_ONLY,
        )
        for index, each in enumerate(others)
        if each.kind not in (each.VAR_POSITIONAL, each.VAR_KEYWORD)
    }


def _state_argument(arguments: Mapping[str, _Argument]) -> str | None:
    """The one that is required, or that is named like a state and is no flag."""
    named = [name for name, each in arguments.items() if not isinstance(each.default, bool)]
    states = [name for name in named if arguments[name].required or _STATE_NAME.search(name)]
    if not states:
        return None
    parts = [x for x in named if x in states or _CELL_NAME.search(x)]
    if others := [x for x in parts if x != states[0] and arguments[x].default is None]:
        raise UsageError(
            f"The module takes {others[0]} beside {states[0]}, and only one state can be kept for "
            f"it. {_ONE_STATE}"
        )
    return states[0]
