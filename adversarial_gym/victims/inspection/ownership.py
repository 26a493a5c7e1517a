"""Telling a user's code and objects from a library's, wherever that is installed."""

import logging
import sys
from functools import cache
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any

PACKAGE = "adversarial_gym"
# These are libraries even when they run from a checkout, where no installer left a record.
_FRAMEWORKS = (PACKAGE, "gymnasium", "jax", "numpy", "stable_baselines3", "torch", "torchrl")
_SITE_FOLDERS = ("site-packages", "dist-packages")


@cache
def is_users(module: str | None) -> bool:
    """Whether a module is the user's: a script, a checkout, or a project installed from one."""
    name = (module or "").partition(".")[0]
    if name == "__main__":
        return True
    if name in sys.stdlib_module_names or name in _FRAMEWORKS:
        return False
    # A namespace package has no file, and its modules do.
    file = _namespace(module).get("__file__") or _namespace(name).get("__file__")
    if not isinstance(file, str):
        return True
    top = next((each for each in Path(file).parents if each.name == name), Path(file))
    for home in (top, *top.parents):
        if home.parent.name in _SITE_FOLDERS or _records(home.parent).get(home.name):
            return _came_from_a_folder(_records(home.parent).get(home.name))
    return True


def is_users_function(function: FunctionType) -> bool:
    """Whether the user wrote it. A decorator's `__module__` is that of the function it wraps."""
    return is_users(function.__globals__.get("__name__"))


def library_objects() -> dict[int, Any]:
    """By id, the objects that libraries keep for the whole process: their globals, and loggers."""
    # The prompt keeps its last result, which may be the agent, in `builtins`.
    names = [name for name in list(sys.modules) if name != "builtins" and not is_users(name)]
    values = [value for name in names for value in list(_namespace(name).values())]
    return {id(each): each for each in (*values, *logging.root.manager.loggerDict.values())}


def _namespace(module: str | None) -> dict[str, Any]:
    """A module's globals, read so that a lazy module is not made to load."""
    found = sys.modules.get(module or "")
    return object.__getattribute__(found, "__dict__") if issubclass(type(found), ModuleType) else {}


@cache
def _records(folder: Path) -> dict[str, Path]:
    """For each entry of a folder that an installer put there, the record that lists it."""
    return {
        line.partition(",")[0].partition("/")[0]: record
        for record in folder.glob("*.dist-info/RECORD")
        for line in record.read_text(errors="replace").splitlines()
    }


def _came_from_a_folder(record: Path | None) -> bool:
    """Whether it was installed as `pip install .` does."""
    origin = record and record.with_name("direct_url.json")
    return origin is not None and origin.is_file() and b'"dir_info"' in origin.read_bytes()
