"""What a report says of its agent, its env and its call, to repeat it and to compare it."""

import json
import math
import platform
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any

import gymnasium as gym

from adversarial_gym.auditing import run_folder
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.settings import Settings
from adversarial_gym.playing.engine import Engine
from adversarial_gym.spaces.image_search import image_paths, path_name
from adversarial_gym.spaces.whole_games import View, layers
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.inspection.object_graph import digest

_LONGEST_ARGUMENT = 100  # characters
_OF_A_VECTOR = ("num_envs", "vectorization_mode")  # they change no return
_ONLY_WATCH = (
    "OrderEnforcing",
    "PassiveEnvChecker",
    "RecordEpisodeStatistics",
    "RecordVideo",
    "Monitor",
    "VecMonitor",
    "RenderCollection",
    "HumanRendering",
    "TimeLimit",
)
_ONLY_SHOW = ("FrameStackObservation", "VecFrameStack", "VecTransposeImage")


def describe_call(
    settings: Settings, stated: Mapping[str, Any], stored: Mapping[str, Any]
) -> dict[str, Any]:
    """`stated` are the call's settings, and `stored` those of its run folder."""
    usual = vars(Settings.of(**stated))
    inherited = {k: x for k, x in stored.items() if k not in stated and x != usual[k]}
    written = "".join(
        f", {name}={_written(name, value)}" for name, value in {**inherited, **stated}.items()
    )
    return {
        "threat": settings.threat,
        "settings": vars(settings),
        "inherited": [f"{name}={value}" for name, value in inherited.items()],
        "command": f"adversarial_gym.audit(make_env, policy{written})",
    }


def describe(engine: Engine, context: Context) -> dict[str, Any]:
    """What the audit of one threat is of."""
    function = context.metric and context.metric.function
    machine = {"python": platform.python_version(), "platform": platform.platform()}
    return _names(engine, context) | {
        "threat": context.settings.threat,
        "settings": vars(context.settings),
        "metric_code": function and digest(sorted(identify(function, None).values())),
        "versions": run_folder.versions() | machine | {"device": engine.testbed.device},
    }


def _written(name: str, value: Any) -> str:
    """As Python, with a whole number of levels as a fraction."""
    if name != "epsilons" or not all(isinstance(x, Real) and math.isfinite(x) for x in value):
        return repr(value)
    each = (
        f"{round(255 * x)}/255" if x == round(255 * x) / 255 and x < 1 else repr(x) for x in value
    )
    return f"[{', '.join(each)}]"


def _names(engine: Engine, context: Context) -> dict[str, Any]:
    """The agent, the env and its images, and what tells two envs of one name apart."""
    envs, (*wrappers, base) = engine.envs, layers(engine.envs.single() or engine.envs.env)
    spec, attacked = envs.env.spec, [each.path for each in context.threat.layout.images]
    spared = [path for path in image_paths(envs.observation_space) if path not in attacked]
    arguments = {k: x for k, x in (spec.kwargs if spec else {}).items() if k not in _OF_A_VECTOR}
    details = {name: str(getattr(envs, name)) for name in ("observation_space", "action_space")}
    return {
        "env": spec.id if spec else type(base).__name__,
        "victim": engine.testbed.victim.name,
        "attacked": list(map(path_name, attacked)),
        "not_attacked": list(map(path_name, spared)),
        "env_details": {**details, "arguments": _plain(arguments), **_wrapping(wrappers)},
    }


def _wrapping(wrappers: list[Any]) -> dict[str, Any]:
    limits = [x._max_episode_steps for x in wrappers if isinstance(x, gym.wrappers.TimeLimit)]
    found: dict[str, Any] = {"wrappers": [], "observation_wrappers": []}
    for wrapper in wrappers:
        if (name := type(wrapper).__name__) in _ONLY_WATCH or isinstance(wrapper, View):
            continue
        arguments = _plain(vars(wrapper).get("_saved_kwargs", {})).items()
        shows = name in _ONLY_SHOW or type(wrapper).step is gym.ObservationWrapper.step
        found["observation_wrappers" if shows else "wrappers"].append(
            f"{name}({', '.join(f'{key}={value}' for key, value in arguments)})"
        )
    return found | {"time_limit": min(limits, default=None)}


def _plain(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Those that are data. A list, a dict or an array is its JSON, or a digest if that is long."""
    found: dict[str, Any] = {}
    for name, value in arguments.items():
        if isinstance(value, int | float | str | None):
            found[name] = value
            continue
        with suppress(AttributeError, TypeError, ValueError):
            text = json.dumps(value, default=lambda array: array.tolist(), sort_keys=True)
            found[name] = text if len(text) <= _LONGEST_ARGUMENT else digest(text)
    return found
