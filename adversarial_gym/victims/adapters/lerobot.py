"""LeRobot's policies as victims, through their own `select_action` and their own processors."""

import copy
import os
import re
import string
from collections import deque
from collections.abc import Callable, Iterable, Mapping
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import evaluating, resolve_device
from adversarial_gym.runtime.errors import UsageError, blame_model
from adversarial_gym.spaces.batches import map_arrays, take, to_numpy
from adversarial_gym.victims.adapters.module import float_tensors
from adversarial_gym.victims.gradients import KeepingGradients
from adversarial_gym.victims.inspection.bytecode import names_in
from adversarial_gym.victims.victim import Victim

_HUB_NAME = re.compile(r"[\w-]+/[\w.-]+(?<!\.pt)(?<!\.zip)(?<!\.onnx)")
# Where `lerobot-train` saves.
_IN_A_RUN = ("", "pretrained_model", "checkpoints/last/pretrained_model")
_QUEUES = {"_queues", "_action_queue"}
_WEIGHTS = "model.safetensors"
_IMAGE = "observation.image"
_TEXT_NAMES = ("task_description", "task")  # of an env's attributes, in LeRobot's order
_TEXT = gym.spaces.Text(256, min_length=0, charset=string.printable)

Processor = Callable[[Any], Any]


def victim_from_lerobot(
    policy: Any,
    preprocessor: Processor | None = None,
    postprocessor: Processor | None = None,
    *,
    task: str | None = None,
    env_preprocessor: Processor | None = None,
    env_postprocessor: Processor | None = None,
    rename_map: Mapping[str, str] | None = None,
    device: str = "cpu",
) -> Victim:
    """A policy with its two processors, a saved folder, or a name on the Hugging Face hub.

    It takes observations as LeRobot's own evaluation does, such as `pixels` and `agent_pos`.

    Args:
        task: The instruction. By default the observation's `task`, or the env's.
        env_preprocessor: With `env_postprocessor`, those of `make_env_pre_post_processors`.
        rename_map: From the env's names to the policy's, in place of the saved one.
        device: For a policy that is read from disk.
    """
    require_extra("lerobot", "A LeRobot policy", "lerobot")
    from lerobot.policies.pretrained import PreTrainedPolicy

    name = source = os.fspath(policy) if isinstance(policy, str | os.PathLike) else None
    if source is not None:
        policy = _load_policy(source := str(_saved_in(source) or source), device)
    elif not isinstance(policy, PreTrainedPolicy):
        raise UsageError(f"{policy!r} is not a LeRobot policy, nor the folder or name of one.")
    if preprocessor is None or postprocessor is None:
        saved = _load_processors(policy, source, rename_map)
        preprocessor = saved[0] if preprocessor is None else preprocessor
        postprocessor = saved[1] if postprocessor is None else postprocessor
    elif rename_map is not None:
        raise UsageError("rename_map= is for saved processors. Put it in your preprocessor.")
    adapter = _Adapter(
        policy, preprocessor, postprocessor, env_preprocessor, env_postprocessor, task
    )
    shared: Any = {"batched": True, "name": name or type(policy).__name__, "module": policy}
    # If its queues are all that it keeps, a look depends on nothing but the last few frames.
    if adapter.queue is not None and names_in(policy.reset.__code__).assigned <= _QUEUES:
        steps: Any = {"chunk": adapter.queue.maxlen, "frames": adapter.frames}
        victim = Victim(adapter.plan, network=adapter.plan_with_gradients, **steps, **shared)
        victim.inspected = True
    else:
        if hasattr(policy, "temporal_ensembler"):  # any other memory is found, which takes longer
            shared |= {"get_state": adapter.get, "set_state": adapter.set}
        network = adapter.step_with_gradients
        victim = Victim(adapter.step, network=network, reset=adapter.reset, **shared)
    victim.training_env = _with_task if task is None else None
    victim.source = Path(source).resolve() if source and Path(source).is_dir() else None
    victim.files = partial(_saved_like, victim.source, (preprocessor, postprocessor))
    return victim


def is_lerobot(source: Any) -> bool:
    """Whether it is a saved policy's folder, or reads as a name on the hub and as no path."""
    if not isinstance(source, str | os.PathLike):
        return False
    if _saved_in(source):
        return True
    # Without lerobot, it is more likely a mistyped path.
    is_name = isinstance(source, str) and _HUB_NAME.fullmatch(source)
    meant = str(source).startswith("lerobot/") or find_spec("lerobot")
    return bool(is_name and meant and not Path(source).exists())


def _saved_in(source: Any) -> Path | None:
    folders = (Path(source, each) for each in _IN_A_RUN)
    return next(
        (x for x in folders if (x / "config.json").is_file() and any(x.glob("*.safetensors"))), None
    )


def _load_policy(source: str, device: str) -> Any:
    from lerobot.configs.policies import PreTrainedConfig
    from lerobot.policies.factory import get_policy_class

    with blame_model(source):
        config = PreTrainedConfig.from_pretrained(source)
        config.device = str(resolve_device(device))
        if hasattr(config, "pretrained_backbone_weights"):  # downloaded only to be overwritten
            config.pretrained_backbone_weights = None
        return get_policy_class(config.type).from_pretrained(source, config=config)


def _load_processors(policy: Any, source: Any, rename_map: Mapping[str, str] | None) -> Any:
    from lerobot.policies.factory import make_pre_post_processors

    if source is None:  # its config's `pretrained_path` may be the model that it was tuned from
        raise UsageError(
            "A LeRobot policy needs the processors that normalise for it. Pass its saved folder, "
            "or victim_from_lerobot(policy, preprocessor, postprocessor)."
        )
    changes: Any = {"device_processor": {"device": str(policy.config.device)}}
    if rename_map is not None:
        changes["rename_observations_processor"] = {"rename_map": dict(rename_map)}
    with blame_model(str(source)):
        return make_pre_post_processors(policy.config, str(source), preprocessor_overrides=changes)


def _saved_like(source: Path | None, processors: Iterable[Any], policy: Any) -> dict[str, bytes]:
    """A folder keeps its own config, in which loading has changed the device."""
    with TemporaryDirectory() as folder:
        for each in (policy, *processors):
            getattr(each, "save_pretrained", str)(folder)  # a processor may be a plain function
        files = {each.name: each.read_bytes() for each in Path(folder).iterdir()}
    if source is not None:
        files["config.json"] = (source / "config.json").read_bytes()
    return {_WEIGHTS: files[_WEIGHTS]} | files


class _Adapter:
    """It shares the policy's weights and none of its queues, so a user's own loop is left be."""

    def __init__(
        self, policy: Any, pre: Any, post: Any, env_pre: Any, env_post: Any, task: str | None
    ) -> None:
        from lerobot.processor.relative_action_processor import bind_relative_anchor

        self._policy = own = copy.copy(policy)
        if hasattr(policy, "temporal_ensembler"):
            own.temporal_ensembler = copy.copy(policy.temporal_ensembler)
        self._pre, self._post = copy.deepcopy((pre, post), {id(policy): own})
        self._env_pre, self._env_post, self._task = env_pre, env_post, task
        bind_relative_anchor(own, self._pre)
        self.reset()
        self.frames = policy.config.n_obs_steps if policy.config.n_obs_steps > 1 else None

    @property
    def queue(self) -> deque[Tensor] | None:
        """The actions that are planned and not yet taken."""
        held = vars(self._policy)
        return held.get("_action_queue", held.get("_queues", {}).get("action"))

    def reset(self) -> None:
        for each in (self._policy, self._pre, self._post):
            getattr(each, "reset", tuple)()

    def get(self) -> dict[str, Any]:
        return vars(self._policy.temporal_ensembler)

    def set(self, state: dict[str, Any]) -> None:
        vars(self._policy.temporal_ensembler).update(state)

    @torch.no_grad()
    def step(self, batch: Any) -> np.ndarray:
        return to_numpy(self._finish(self._select(batch)))

    def step_with_gradients(self, batch: Any) -> Tensor:
        with KeepingGradients():  # LeRobot puts `no_grad` around every method that acts
            return self._finish(self._select(batch))

    @torch.no_grad()
    def plan(self, batch: Any) -> np.ndarray:
        return to_numpy(self._plan(batch))

    def plan_with_gradients(self, batch: Any) -> Tensor:
        with KeepingGradients():
            return self._plan(batch)

    def _plan(self, batch: Any) -> Tensor:
        """`(B, T, A)`: what `select_action` would give from now until it looks again."""
        self.reset()
        queue: Any = self.queue
        if self.frames is not None:
            *older, batch = (take(batch, (slice(None), n)) for n in range(self.frames))
            for frame in older:  # with an action waiting, it only remembers the frame
                queue.append(torch.zeros(0))
                self._select(frame)
        actions = [self._select(batch), *queue]
        return torch.stack(list(map(self._finish, actions)), 1)

    def _select(self, batch: Any) -> Any:
        observation = self._in_lerobots_terms(batch)
        if self._env_pre is not None:
            observation = self._env_pre(observation)
        observation = self._pre(observation)
        try:
            with evaluating(self._policy):
                return self._policy.select_action(observation)
        except KeyError as error:
            given = [key for key in observation if key.startswith("observation")]
            raise UsageError(
                f"It reads {list(self._policy.config.input_features)}, and the env gives {given}. "
                "If only the names differ, pass rename_map= to victim_from_lerobot."
            ) from error

    def _finish(self, action: Any) -> Tensor:
        action = self._post(action["action"] if isinstance(action, Mapping) else action)
        return action if self._env_post is None else self._env_post({"action": action})["action"]

    def _in_lerobots_terms(self, batch: Any) -> dict[str, Any]:
        """LeRobot's own conversion takes only bytes, through which no gradient could pass."""
        from lerobot.envs.utils import preprocess_observation

        rest = dict(batch) if isinstance(batch, Mapping) else {"pixels": batch}
        texts, pixels = rest.pop("task", None), rest.pop("pixels", {})
        if isinstance(pixels, Mapping):
            named = {f"{_IMAGE}s.{key}": each for key, each in pixels.items()}
        else:
            named = {_IMAGE: pixels}
        named |= {key: rest.pop(key) for key in list(rest) if key.startswith("observation.")}
        found = float_tensors(named, self._policy)
        for key, each in found.items():
            if key.startswith(_IMAGE) and each.ndim == 4 and each.shape[3] < each.shape[1]:
                found[key] = each.permute(0, 3, 1, 2).contiguous() / 255
        rows = len(next(iter(found.values())))
        found |= preprocess_observation(map_arrays(_unless_attacked, rest))
        if self._task is not None or texts is None:
            texts = [self._task or ""] * rows
        return found | {"task": list(map(str, texts))}


def _unless_attacked(array: Any) -> Any:
    """As an array. Text has no place in the conversion."""
    if isinstance(array, Tensor) and array.requires_grad:
        return array
    return np.array(found) if (found := to_numpy(array)).dtype.kind in "biuf" else None


def _with_task(env: Any) -> Any:
    """An env's instruction is an attribute. In the observation, it stays with its episode."""
    space = getattr(env, "single_observation_space", env.observation_space)
    if not isinstance(space, gym.spaces.Dict) or "task" in space.spaces:
        return env
    space = gym.spaces.Dict({**space.spaces, "task": _TEXT})
    if isinstance(env, gym.Env) and not hasattr(env.unwrapped, "num_envs"):
        return _Task(env, space)
    return _Tasks(env, space) if hasattr(env.unwrapped, "call") else env


def _text(found: Iterable[Any]) -> str:
    return next((each for each in found if isinstance(each, str)), "")


class _Task(gym.ObservationWrapper):
    def __init__(self, env: Any, space: gym.Space) -> None:
        super().__init__(env)
        self.observation_space = space

    def observation(self, observation: Any) -> Any:
        names = filter(self.env.has_wrapper_attr, _TEXT_NAMES)
        return {**observation, "task": _text(map(self.env.get_wrapper_attr, names))}


class _Tasks(gym.vector.VectorWrapper):
    def __init__(self, env: Any, space: gym.Space) -> None:
        super().__init__(env)
        self.single_observation_space, self._call = space, env.unwrapped.call
        self.observation_space = gym.vector.utils.batch_space(space, env.num_envs)

    def reset(self, **options: Any) -> Any:
        return self._told(*self.env.reset(**options))

    def step(self, actions: Any) -> Any:
        return self._told(*self.env.step(actions))

    def _told(self, observations: Any, *rest: Any) -> Any:
        found = [self._call(x) for x in _TEXT_NAMES if all(self._call("has_wrapper_attr", x))]
        texts = [_text(each[row] for each in found) for row in range(self.num_envs)]
        return {**observations, "task": np.array(texts)}, *rest
