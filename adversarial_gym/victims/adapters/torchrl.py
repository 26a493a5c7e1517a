"""A torchrl actor as a victim."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from tensordict import TensorDict
from tensordict.nn import InteractionType, set_interaction_type
from torch import Tensor

from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import ActionCodec, action_codec
from adversarial_gym.victims.adapters.module import float_tensors
from adversarial_gym.victims.adapters.recurrence import HoldsState
from adversarial_gym.victims.victim import Victim

_SCORE_KEYS = ("action_value", "logits", "probs")


def victim_from_torchrl(
    actor: Any,
    *,
    preprocess: Callable[[Any], Any] | None = None,
    critic: Any = None,
    deterministic: bool = True,
) -> Victim:
    """A `TensorDictModule` that writes `"action"`. Passing one as a victim calls this.

    A discrete actor's scores are read from `"action_value"`, `"logits"` or `"probs"`. A recurrent
    one's state is whatever it writes under `"next"`.

    Args:
        preprocess: Does what the env's transforms did in training, differentiably, to a float
            batch in the env's layout and range: `lambda x: x.permute(0, 3, 1, 2) / 255`.
        critic: A module that writes `"state_action_value"`, for continuous actions.
    """
    adapter = _Adapter(actor, preprocess, critic, deterministic)
    value: Any = adapter.value if critic is not None else None
    victim = Victim(
        adapter.act,
        batched=True,
        scores=adapter.network if adapter.score_key else None,
        network=adapter.network,
        critic=adapter.network if adapter.score_key == "action_value" else value,
        name=type(actor).__name__,
        module=actor,
    )
    if adapter.recurrent:
        adapter.share_state(victim)
    victim.bind = adapter.bind
    return victim


class _Adapter(HoldsState):
    def __init__(self, actor: Any, preprocess: Any, critic: Any, deterministic: bool) -> None:
        if "action" not in getattr(actor, "out_keys", ()):
            raise UsageError(f'{type(actor).__name__} is not a torchrl actor that writes "action".')
        self._actor, self._preprocess, self._critic = actor, preprocess, critic
        self._deterministic = deterministic
        self._carried = [key[1:] for key in actor.out_keys if key[:1] == ("next",)]
        self._inputs = [
            key for key in actor.in_keys if key != "is_init" and (key,) not in self._carried
        ]
        self.initial, self.state = {}, {}
        self.codec: ActionCodec | None = None
        self.recurrent = bool(self._carried)
        self.score_key = next((key for key in _SCORE_KEYS if key in actor.out_keys), None)

    @torch.no_grad()
    def act(self, batch: Any) -> np.ndarray:
        data = self._run(batch, self._deterministic)
        actions = data["action"]
        if self.score_key and data[self.score_key].isnan().any():
            return np.full(len(actions), np.nan)  # argmax would pass NaN off as action 0
        if not self.score_key or not self.codec or not self.codec.discrete:
            one_hot = self.score_key and actions.shape == self._scores(data).shape
            return (actions.int().argmax(1) if one_hot else actions).cpu().numpy()
        if actions[0].numel() == self.codec.size:
            return self.codec.actions(actions.int().flatten(1))
        return actions.cpu().numpy() + getattr(self.codec.space, "start", 0)

    def network(self, batch: Any) -> Tensor:
        data = self._run(batch, deterministic=True)
        return self._scores(data) if self.score_key else data["action"]

    def bind(self, action_space: Any) -> None:
        self.codec = action_codec(action_space)

    def _scores(self, data: TensorDict) -> Tensor:
        """A distributional actor has log-probabilities, `(B, atoms, actions)`."""
        scores = data[self.score_key]
        support = next((m.support for m in self._actor.modules() if hasattr(m, "support")), None)
        return scores if support is None else (scores.exp() * support[:, None].to(scores)).sum(-2)

    def value(self, batch: Any, actions: Tensor) -> Tensor:
        data = self._data(batch).set("action", float_tensors(actions, self._actor))
        with evaluating(self._critic):
            return self._critic(data)["state_action_value"]

    def _run(self, batch: Any, deterministic: bool) -> TensorDict:
        kind = InteractionType.DETERMINISTIC if deterministic else InteractionType.RANDOM
        with evaluating(self._actor), set_interaction_type(kind):
            data = self._actor(self._data(batch))
        self.state = {key: data["next", *key] for key in self._carried}
        return data

    def _data(self, batch: Any) -> TensorDict:
        inputs = float_tensors(batch, self._actor)
        if self._preprocess is not None:
            with evaluating(self._preprocess):
                inputs = self._preprocess(inputs)
        if not isinstance(inputs, Mapping):
            if len(self._inputs) != 1:
                raise UsageError(f"It reads {self._inputs}: have preprocess= return such a dict.")
            inputs = {self._inputs[0]: inputs}
        data = TensorDict({**inputs, **self.state}).auto_batch_size_(1)
        if self.recurrent:
            device = next(iter(inputs.values())).device
            data["is_init"] = torch.full((len(data), 1), not self.state, device=device)
        return data
