"""From the names on a command line to an env and a victim."""

import os
import pkgutil
import re
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gymnasium as gym

from adversarial_gym import zoo
from adversarial_gym.attacks.registry import ATTACK_NAMES
from adversarial_gym.cli.options import parse_value, prints_to_stderr
from adversarial_gym.envs.registration import CLEAN_IDS
from adversarial_gym.runtime.errors import AdversarialGymError, UsageError

_CODE = re.compile(r"[\w.]+:[\w.]+")


@dataclass(frozen=True)
class NamedEnv:
    make_env: Callable[[], gym.Env]
    task: str | None = None
    """The built-in task that the env is, if any."""
    victim: str | None = None
    """The RL Zoo run folder that the env came from."""
    attack: str | None = None
    """The attack that an id such as `AdvDMC/CheetahRun-PGD-v0` names. `make_env` is clean."""

    def cut_short(self, max_steps: int | None, agent: Any) -> Callable[[], Any]:
        """`make_env`, with episodes of at most so many of the agent's steps."""
        from adversarial_gym.playing.factories import cut_short
        from adversarial_gym.victims.adapters import as_victim

        training = None if agent is None else as_victim(agent).training_env
        return cut_short(self.make_env, max_steps, training)


def find_env(name: str, render_quality: str | None, victim: str | None = None) -> NamedEnv:
    """A task, a Gymnasium id, `module:function`, or an RL Zoo run folder, which `victim` may be."""
    from adversarial_gym.victims.adapters.sb3.files import read_recipe

    with prints_to_stderr():
        if recipe := read_recipe(Path(name)):
            target = _look_up(recipe["env"], None, recipe["env_kwargs"], recipe["gym_packages"])
            return replace(target, victim=name)
        recipe = read_recipe(Path(victim)) if victim else {}
        options = recipe["env_kwargs"] if recipe.get("env") == name else {}
        return _look_up(name, render_quality, options, recipe.get("gym_packages", ()))


def _look_up(
    name: str, render_quality: str | None, options: dict[str, Any], packages: Sequence[str]
) -> NamedEnv:
    """Importing the `packages` registers their envs, which a worker has to do again."""
    env_id, attack = CLEAN_IDS.get(name, name), None
    if env_id in gym.registry and "clean_id" in (kwargs := gym.spec(env_id).kwargs):
        env_id, attack = kwargs["clean_id"], kwargs["attack"]
    if render_quality is not None and not env_id.startswith("AdvDMC/"):
        raise UsageError(f"--render-quality applies to the DMC tasks, not to {name}.")
    if _CODE.fullmatch(name):
        return NamedEnv(import_attribute(name))
    arguments: dict[str, Any] = {"render_quality": render_quality} if render_quality else options

    def make_env() -> gym.Env:
        _import_from_working_directory()
        for package in packages:  # one that only training needed may be missing
            if env_id not in gym.registry or find_spec(package.partition(".")[0]):
                import_attribute(package)
        if env_id not in gym.registry and find_spec("ale_py"):
            import_module("ale_py")  # which registers the Atari ids
        try:
            return gym.make(env_id, **arguments)
        except AdversarialGymError:
            raise
        except (gym.error.Error, ImportError) as error:
            raise UsageError(
                f"Cannot make {name!r}: {error} See `adversarial-gym list`."
            ) from error

    tasks = {clean_id: task for task, clean_id in CLEAN_IDS.items()}
    return NamedEnv(make_env, tasks.get(env_id), attack=attack)


def find_victim(name: str | None, target: NamedEnv, device: str | None) -> Any:
    """A shipped name, a file, a folder or `module:attribute`. By default, the task's own."""
    from adversarial_gym.recipes.storage import load_victim
    from adversarial_gym.runtime.stored_files import is_checkpoint
    from adversarial_gym.victims.adapters.drq import victim_from_drq
    from adversarial_gym.victims.adapters.lerobot import is_lerobot, victim_from_lerobot
    from adversarial_gym.victims.adapters.onnx import victim_from_onnx
    from adversarial_gym.victims.adapters.sb3.files import is_saved_model
    from adversarial_gym.victims.adapters.sb3.policies import victim_from_sb3

    name = name or target.victim
    if name is None and target.task not in zoo.names("victim"):
        target.make_env().close()  # a misspelt env is the likelier mistake
        raise UsageError("No victim ships for this env. Name yours with --victim module:attribute.")
    source = name or str(target.task)
    if _CODE.fullmatch(source):
        return import_attribute(source)
    _import_from_working_directory()  # a saved model may name the user's classes
    if source.lower().endswith(".pt"):
        return victim_from_drq(source, device=device or "cpu")
    if source.lower().endswith(".onnx"):
        return victim_from_onnx(source)
    ours = source in zoo.names("victim") or is_checkpoint(source)
    if not ours and (is_saved_model(source) or source.lower().endswith(".zip")):
        return victim_from_sb3(source, device=device or "cpu")
    if not ours and is_lerobot(source):
        with prints_to_stderr():
            return victim_from_lerobot(source, device=device or "cpu")
    return load_victim(source, device or "cpu")


def find_attack(name: str) -> Any:
    """`pgd:queries=50,objective=hold` has options, and `module:attribute` is a user's own."""
    attack, _, options = name.partition(":")
    if attack in ATTACK_NAMES and "=" in options:
        pairs = (option.partition("=") for option in options.split(","))
        return attack, {key.strip(): parse_value(value) for key, _, value in pairs}
    found = import_if_code(name)
    return found() if isinstance(found, type) else found


def find_metric(name: str | None) -> Any:
    """As `metric=` takes it."""
    return import_attribute(name) if name and ":" in name else name


def import_if_code(name: str) -> Any:
    """The attribute if the name is `module:attribute`, and otherwise the name."""
    return import_attribute(name) if _CODE.fullmatch(name) else name


def import_attribute(name: str) -> Any:
    """Modules are also found in the current folder."""
    _import_from_working_directory()
    try:
        return pkgutil.resolve_name(name.replace(".py:", ":"))
    except Exception as error:  # importing runs the user's code
        raise UsageError(f"Cannot import {name}: {type(error).__name__}: {error}") from error


def _import_from_working_directory() -> None:
    if os.getcwd() not in sys.path:
        sys.path.insert(0, os.getcwd())
