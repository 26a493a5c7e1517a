"""Every name, argument, env id, command and flag of the released version is still there."""

import inspect
import json
from pathlib import Path

import gymnasium as gym
import typer

import adversarial_gym as ag
from adversarial_gym.cli.main import app

RELEASED = Path(__file__).parents[1] / "stored/names.json"


def arguments(name):
    value = getattr(ag, name)
    if name == "AttackContext":  # users are handed one, and read its attributes
        return [*dir(value), *inspect.signature(value).parameters]
    plain = inspect.isfunction(value) or inspect.isfunction(getattr(value, "__init__", None))
    return list(inspect.signature(value).parameters) if plain and name != "Access" else []


def flags(command, path="adversarial-gym"):
    for option in command.params:
        yield from (f"{path} {flag}" for flag in (*option.opts, *option.secondary_opts))
    for name, child in getattr(command, "commands", {}).items():
        yield from flags(child, f"{path} {name}")


def names():
    return [
        *ag.__all__,
        *(f"{name}({argument}=)" for name in ag.__all__ for argument in arguments(name)),
        *(name for name in gym.registry if name.startswith("Adv") and "/" in name),
        *flags(typer.main.get_command(app)),
    ]


def test_no_released_name_is_gone():
    assert set(json.loads(RELEASED.read_text())) - set(names()) == set()
