"""Catching wrappers above the attack that take their pixels from somewhere else.

A wrapper has no link to the ones around it, so the only place to see them is the call stack.
"""

import inspect
from collections.abc import Iterator
from typing import Any

import gymnasium as gym
from gymnasium.wrappers import AddRenderObservation, AtariPreprocessing

from adversarial_gym.runtime.errors import UsageError


def refuse_bypass(attack: gym.Wrapper, rendering: bool = False) -> None:
    """Raise if a wrapper that is calling this one would hide the attack from the agent."""
    wrap_last = f"Put {type(attack).__name__} outside it, as the last wrapper."
    for caller in wrappers_around(attack):
        if isinstance(caller, AtariPreprocessing):
            raise UsageError(
                "AtariPreprocessing reads the emulator directly, so an attack beneath it would "
                f"change nothing. {wrap_last}"
            )
        if rendering and _observes_render(caller):
            raise UsageError(
                f"{type(caller).__name__} makes observations from render(), which shows the "
                f"clean scene, so the attack would change nothing. {wrap_last} With torchrl, "
                "leave from_pixels=False. Or pass render_attacked=True."
            )


def wrappers_around(inner: gym.Wrapper) -> list[gym.Wrapper]:
    """Those that are calling it now."""
    return [each for each in _callers() if isinstance(each, gym.Wrapper) and _wraps(each, inner)]


def _observes_render(wrapper: gym.Wrapper) -> bool:
    from_torchrl = any(
        cls.__name__ == "GymPixelObservationWrapper" for cls in type(wrapper).__mro__
    )
    return from_torchrl or isinstance(wrapper, AddRenderObservation)


def _wraps(outer: Any, inner: gym.Wrapper) -> bool:
    while isinstance(outer, gym.Wrapper) and outer is not inner:
        outer = getattr(outer, "env", None)
    return outer is inner


def _callers() -> Iterator[Any]:
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code.co_varnames[:1] == ("self",):
            yield frame.f_locals.get("self")
        frame = frame.f_back
