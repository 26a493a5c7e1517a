"""Checking what a user passes: counts, choices, presets and dataclasses of settings."""

import importlib.util
import math
from collections.abc import Collection, Mapping
from dataclasses import fields
from numbers import Integral, Real
from typing import Any, cast

from adversarial_gym.runtime.errors import MissingDependencyError, UsageError

_NUMBERS: dict[type, Any] = {float: Real, int: Integral}


def require_count(least: int, most: float = math.inf, /, **counts: object) -> None:
    """Each must be a whole number, Python's or NumPy's, within the bounds."""
    bounds = f"of at least {least}" if most == math.inf else f"from {least} to {most}"
    for name, count in counts.items():
        if not isinstance(count, Integral) or not least <= int(count) <= most:
            raise UsageError(f"{name} must be a whole number {bounds}, not {count!r}.")


def require_choice(choices: Collection[Any], **values: object) -> None:
    """The error lists the choices."""
    for name, value in values.items():
        if value not in tuple(choices):
            raise UsageError(f"{name} must be one of {tuple(choices)}, not {value!r}.")


def apply_preset(presets: Mapping[str, Mapping[str, Any]], name: str, /, **given: Any) -> Any:
    """The preset's values as a dict, replaced by those `given` that are not `None`."""
    require_choice(presets, preset=name)
    return {**presets[name], **{key: value for key, value in given.items() if value is not None}}


def require_extra(extra: str, feature: str, *modules: str) -> None:
    """Say what to install, if one of the modules is missing."""
    if not all(map(importlib.util.find_spec, modules)):
        raise MissingDependencyError(
            f'{feature} needs the "{extra}" extra. In a clone of adversarial-gym, run: '
            f'pip install ".[{extra}]"'
        )


def build_settings(kind: type, values: Mapping[str, Any]) -> Any:
    """A dataclass from a user's values. An unknown name lists the known ones."""
    names = [field.name for field in fields(kind)]
    if unknown := sorted(set(values) - set(names)):
        raise UsageError(f"There is no setting {unknown[0]!r}. The settings: {', '.join(names)}.")
    return kind(**values)


def check_settings(settings: Any, may_be_zero: tuple[str, ...] = ()) -> None:
    """Each field of a dataclass must have its type, and each number must be positive."""
    for field in fields(settings):
        name, kind = field.name, cast(Any, field.type)
        value: Any = getattr(settings, name)
        if not isinstance(value, _NUMBERS.get(kind, kind)):
            raise UsageError(f"{name} must be {kind.__name__}, not {value!r}.")
        if kind is not str and not (
            value > 0 or (value == 0 and (kind is bool or name in may_be_zero))
        ):
            raise UsageError(f"{name} must be positive, not {value!r}.")
        if name == "discount" and value >= 1:
            raise UsageError(f"discount must be below 1, not {value!r}.")
