"""Stable-Baselines3's PPO, A2C, DQN, SAC and TD3 as victims."""

from typing import Any

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.adapters.module import float_tensors
from adversarial_gym.core.actions import ActionCodec
from adversarial_gym.core.victim import Victim
from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import UsageError


def victim_from_sb3(model: Any, *, deterministic: bool = True) -> Victim:
    """A model, or its `.policy`. Passing one as a victim calls this with its defaults.

    Observations must be as in training, but may have their channels first or last.
    """
    policy = getattr(model, "policy", model)
    if not hasattr(policy, "obs_to_tensor"):
        raise UsageError(f"{model!r} is not a Stable-Baselines3 model.")
    if hasattr(policy, "lstm_actor"):
        raise UsageError(
            "A recurrent SB3 model keeps its state outside itself. Wrap its predict() in "
            "Victim(policy, reset=..., get_state=..., set_state=...)."
        )
    if getattr(getattr(model, "_vec_normalize_env", None), "norm_obs", False):
        raise UsageError(
            "This model was trained on observations from VecNormalize. Pass a callable that "
            "normalises them and then calls predict()."
        )
    adapter = _Adapter(policy)

    def act(batch: Any) -> np.ndarray:
        with evaluating(policy):
            # Only a DQN model, and not its policy, knows how to explore.
            return model.predict(batch, deterministic=deterministic)[0]

    discrete = isinstance(policy.action_space, spaces.Discrete)
    differentiable = discrete or isinstance(policy.action_space, spaces.Box)
    critic: Any = adapter.value if hasattr(policy, "critic") else None
    return Victim(
        act,
        batched=True,
        scores=adapter.scores if discrete else None,
        network=adapter.network if differentiable else None,
        critic=adapter.network if hasattr(policy, "q_net") else critic,
        name=type(model).__name__,
    )


class _Adapter:
    def __init__(self, policy: Any) -> None:
        self._policy = policy

    def network(self, batch: Any) -> Tensor:
        policy, observations = self._policy, self._observations(batch)
        with evaluating(policy):
            if hasattr(policy, "q_net"):
                return policy.q_net(observations)
            if isinstance(policy.action_space, spaces.Discrete):
                return policy.get_distribution(observations).distribution.logits
            actions = policy._predict(observations, deterministic=True)
        return ActionCodec(policy.action_space).scale(actions) if policy.squash_output else actions

    @torch.no_grad()
    def scores(self, batch: Any) -> Tensor:
        return self.network(batch)

    def value(self, batch: Any, actions: Tensor) -> Tensor:
        policy = self._policy
        squashed = ActionCodec(policy.action_space).encode(actions).to(policy.device)
        with evaluating(policy):
            return torch.cat(policy.critic(self._observations(batch), squashed), 1).amin(1)

    def _observations(self, batch: Any) -> Any:
        return _channels_as_trained(
            float_tensors(batch, self._policy), self._policy.observation_space
        )


def _channels_as_trained(batch: Any, space: Any) -> Any:
    if isinstance(space, spaces.Dict):
        return {key: _channels_as_trained(batch[key], space[key]) for key in space}
    return (
        batch.permute(0, 3, 1, 2) if batch.ndim == 4 and batch.shape[1:] != space.shape else batch
    )
