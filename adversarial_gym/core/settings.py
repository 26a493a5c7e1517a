"""Checking a frozen dataclass of numeric settings."""

from collections.abc import Mapping
from dataclasses import fields
from typing import Any

from adversarial_gym.core.errors import UsageError


def build_settings(kind: type, values: Mapping[str, Any]) -> Any:
    names = [field.name for field in fields(kind)]
    if unknown := sorted(set(values) - set(names)):
        raise UsageError(f"There is no setting {unknown[0]!r}. The settings: {', '.join(names)}.")
    return kind(**values)


def check_settings(settings: Any, may_be_zero: tuple[str, ...] = ()) -> None:
    for field in fields(settings):
        name, value = field.name, getattr(settings, field.name)
        kind: Any = field.type
        if not isinstance(value, (int, float) if kind is float else kind):
            raise UsageError(f"{name} must be {kind.__name__}, not {value!r}.")
        if kind is not str and not (
            value > 0 or (value == 0 and (kind is bool or name in may_be_zero))
        ):
            raise UsageError(f"{name} must be positive, not {value!r}.")
        if name == "discount" and value >= 1:
            raise UsageError(f"discount must be below 1, not {value!r}.")
