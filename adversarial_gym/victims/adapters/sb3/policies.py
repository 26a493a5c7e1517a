"""The policies of Stable-Baselines3 and sb3-contrib as victims."""

import copy
import os
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor

from adversarial_gym.runtime.devices import evaluating
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.spaces.actions import MASKS, action_codec
from adversarial_gym.spaces.batches import map_arrays, to_numpy
from adversarial_gym.spaces.image_search import leaves
from adversarial_gym.spaces.whole_games import layers
from adversarial_gym.victims.adapters.module import float_tensors
from adversarial_gym.victims.adapters.recurrence import HoldsState
from adversarial_gym.victims.adapters.sb3.files import load_saved, saved_like
from adversarial_gym.victims.adapters.sb3.normalisation import Normalisation
from adversarial_gym.victims.victim import Victim

UNKNOWN_STATISTICS = (
    "seems to be trained on normalised observations, and their statistics are unknown. Save its "
    "VecNormalize beside it as vecnormalize.pkl, or pass victim_from_sb3(model, "
    "vec_normalize=FILE), or a factory that calls VecNormalize.load."
)


class TrainingEnv(NamedTuple):
    """What a model tells of the env that it was trained in."""

    observation_space: spaces.Space
    recipe: dict[str, Any]
    """An RL Zoo folder's, or what the env of a model in memory shows of it."""
    masked: bool
    trusted: bool = True
    """Whether the recipe came with a pickle, which runs code anyway, or from a checkpoint."""


class SB3Victim(Victim):
    """It holds the policy alone, so no replay buffer or env travels to a worker."""

    normalised: bool
    """Whether it may have been trained on normalised observations."""
    beside: Normalisation | None
    """From a file that lay beside it, for want of any better."""
    statistics: Normalisation | None
    """Of that training, where they are known."""

    def __call__(self, observation: Any) -> Any:
        if self.takes_raw or not self.normalised:
            return self.policy(observation)
        # Called in a user's own loop, with no env to ask.
        if (statistics := self.statistics or self.beside) is None:
            raise UsageError(f"{self.name} {UNKNOWN_STATISTICS}")
        return self.policy(statistics.fitted_to(observation)(observation))


def victim_from_sb3(
    model: Any, *, deterministic: bool = True, vec_normalize: Any = None, device: str = "cpu"
) -> SB3Victim:
    """A model, its `.policy`, its `.zip` or its RL Zoo folder. Passing one as a victim calls this.

    Args:
        vec_normalize: The `VecNormalize` that it was trained behind, or its `.pkl`. By default,
            the model's own, or the file that was saved beside it.
        device: For a model that is read from disk.
    """
    beside, recipe = None, _recipe_of(getattr(model, "env", None))
    if on_disk := isinstance(model, str | os.PathLike):
        model, beside, recipe = load_saved(model, device)
    policy = getattr(model, "policy", model)
    if not hasattr(policy, "obs_to_tensor"):
        raise UsageError(f"{model!r} is not a Stable-Baselines3 model.")
    adapter = _Adapter(policy, deterministic, getattr(model, "exploration_rate", None) or 0.0)
    critic: Any = adapter.value if hasattr(policy, "critic") else None
    victim = SB3Victim(
        adapter.act,
        batched=True,
        scores=adapter.scores if adapter.codec.discrete else None,
        network=adapter.network,
        critic=adapter.network if adapter.has_q_values else critic,
        name=getattr(model, "name", type(model).__name__),
        module=policy,
    )
    if hasattr(policy, "lstm_actor"):
        adapter.share_state(victim)
    known = vec_normalize or getattr(model, "_vec_normalize_env", None)
    victim.statistics, victim.beside = Normalisation.of(known), None
    masked = type(policy).__module__.startswith("sb3_contrib.common.maskable")
    victim.training_env = TrainingEnv(policy.observation_space, recipe, masked)
    victim.normalised = victim.statistics is not None if known else _may_be_normalised(model)
    if beside and not known and (victim.normalised or getattr(model, "_last_obs", None) is None):
        victim.beside = Normalisation.of(beside)
        victim.normalised = victim.beside is not None
    if on_disk:
        statistics = Path(known) if isinstance(known, str | os.PathLike) else beside
        victim.source = model.file.resolve()
        victim.files = partial(saved_like, victim.source, statistics and statistics.resolve())
    return victim


def taking_raw_pixels(victim: Victim, space: spaces.Space, env: Any = None) -> Victim:
    """A model that was trained on normalised input gets it, or is refused."""
    if tell := getattr(victim, "bind_observations", None):  # an ONNX graph scales its own
        tell(space)
    if victim.takes_raw:
        return victim
    from_env = getattr(env, "normalisation", None)
    own, beside = getattr(victim, "statistics", None), getattr(victim, "beside", None)
    statistics = own or (from_env if from_env and from_env.learnt else beside)
    if statistics is not None:
        raw = statistics.fitted_to(space).before(victim)
        raw.takes_raw = True
        return raw
    expects = isinstance(victim, SB3Victim) and _expects_normalised(victim, space, env)
    if expects or from_env is not None:
        raise UsageError(f"{victim.name} {UNKNOWN_STATISTICS}")
    if getattr(victim, "normalised", False):  # the env has shown that only rewards were
        victim = copy.copy(victim)
        victim.takes_raw = True
    return victim


def _recipe_of(venv: Any) -> dict[str, Any]:
    """Whether Atari's emulator skipped frames too, beneath the wrapper that does."""
    for env in getattr(getattr(venv, "unwrapped", None), "envs", [])[:1]:
        if any(type(layer).__name__ == "MaxAndSkipEnv" for layer in layers(env)):
            return {"env_kwargs": {"frameskip": getattr(env.unwrapped, "_frameskip", 1)}}
    return {}


def _expects_normalised(victim: SB3Victim, space: spaces.Space, env: Any) -> bool:
    trained, given = leaves(victim.module.observation_space), leaves(space)
    rescaled = any(
        given[path].dtype == np.uint8 and np.any(getattr(box, "high", 255) < 255)
        for path, box in trained.items()
        if path in given and len(box.shape) > 1 and box.dtype.kind == "f"
    )
    return rescaled or (victim.normalised and not getattr(env, "leaves_raw", False))


def _may_be_normalised(model: Any) -> bool:
    """A saved model forgets its `VecNormalize`, but keeps an observation from each side of it."""
    seen, raw = (getattr(model, name, None) for name in ("_last_obs", "_last_original_obs"))
    if seen is None or raw is None:
        return False
    pairs = [(seen[key], raw[key]) for key in seen] if isinstance(seen, dict) else [(seen, raw)]
    return any(a.dtype.kind == "f" and not np.array_equal(a, b) for a, b in pairs)


class _Adapter(HoldsState):
    def __init__(self, policy: Any, deterministic: bool, exploration: float) -> None:
        self._policy, self._deterministic, self._exploration = policy, deterministic, exploration
        self.codec = action_codec(policy.action_space)
        self.has_q_values = hasattr(policy, "q_net") or hasattr(policy, "quantile_net")

    def act(self, batch: Any) -> np.ndarray:
        policy, (batch, masks) = self._policy, self._split(batch)
        batch = _as_trained(map_arrays(to_numpy, batch), policy.observation_space)
        masks = {MASKS: to_numpy(masks[MASKS])} if masks else {}
        with evaluating(policy):
            actions, self.state = policy.predict(
                batch, self.state, deterministic=self._deterministic, **masks
            )
        if self._deterministic or not self._exploration:
            return actions
        explores = np.random.rand(len(actions)) < self._exploration
        return np.where(explores, np.random.randint(self.codec.size, size=len(actions)), actions)

    def network(self, batch: Any) -> Tensor:
        policy, (batch, masks) = self._policy, self._split(batch)
        observations = _as_trained(float_tensors(batch, policy), policy.observation_space)
        with evaluating(policy):
            if hasattr(policy, "q_net"):
                return policy.q_net(observations)
            if hasattr(policy, "quantile_net"):
                return policy.quantile_net(observations).mean(1)
            if hasattr(policy, "get_distribution"):
                outputs = self._from_distribution(observations)
            else:
                outputs = policy._predict(observations, deterministic=True)
        if masks:
            allowed = torch.as_tensor(masks[MASKS], device=outputs.device).bool()
            return outputs.masked_fill(~allowed, -torch.inf)
        return self.codec.scale(outputs) if policy.squash_output else outputs

    @torch.no_grad()
    def scores(self, batch: Any) -> Tensor:
        return self.network(batch)

    def value(self, batch: Any, actions: Tensor) -> Tensor:
        policy, squashed = self._policy, self.codec.encode(actions).to(self._policy.device)
        observations = _as_trained(float_tensors(batch, policy), policy.observation_space)
        with evaluating(policy):
            values = policy.critic(observations, squashed)
        # TQC's critics give quantiles.
        return values.mean((1, 2)) if isinstance(values, Tensor) else torch.cat(values, 1).amin(1)

    def _from_distribution(self, observations: Any) -> Tensor:
        policy = self._policy
        if hasattr(policy, "lstm_actor"):
            state = self.state or (np.zeros(policy.lstm_hidden_state_shape),) * 2
            starts = torch.zeros(state[0].shape[1], device=policy.device)
            state = float_tensors(state, policy)
            found, self.state = policy.get_distribution(observations, state, starts)
        else:
            found = policy.get_distribution(observations)
        if not self.codec.discrete:
            return found.mode()
        heads = getattr(found, "distributions", None) or found.distribution
        return torch.cat(
            [head.logits for head in (heads if isinstance(heads, list) else [heads])], 1
        )

    def _split(self, batch: Any) -> tuple[Any, dict[str, Any]]:
        """A maskable policy's masks travel in the observation."""
        space = self._policy.observation_space
        if (
            not isinstance(batch, dict)
            or MASKS not in batch
            or MASKS in getattr(space, "spaces", ())
        ):
            return batch, {}
        own = batch if isinstance(space, spaces.Dict) else batch["observation"]
        return own, {MASKS: batch[MASKS]}


def _as_trained(batch: Any, space: Any) -> Any:
    """SB3 moves an image's channels to the front by itself."""
    if isinstance(space, spaces.Dict):
        return {key: _as_trained(batch[key], space[key]) for key in space}
    if batch.ndim != 4 or batch.shape[1:] == space.shape:
        return batch
    return batch.swapaxes(1, 3).swapaxes(2, 3)
