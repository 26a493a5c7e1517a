"""Importing dm_control with an OpenGL backend that works."""

import ctypes.util
import importlib
import importlib.util
import os
import sys
from types import ModuleType

from adversarial_gym.runtime.errors import MissingDependencyError, UsageError
from adversarial_gym.runtime.native import load_triton_safely, mesa_is_loaded

INSTALL_EGL = "sudo apt-get install -y libegl1 libgl1 libgl1-mesa-dri"
_renderers: set[int] = set()  # the processes that have drawn a frame, as a fork inherits it


def is_headless() -> bool:
    """Linux without a screen."""
    has_screen = os.environ.get("DISPLAY") or os.environ.get("WAYLAND_DISPLAY")
    return sys.platform == "linux" and not has_screen


def import_suite() -> ModuleType:
    """Return `dm_control.suite`, choosing EGL on headless Linux unless the user chose a backend."""
    if importlib.util.find_spec("dm_control") is None:
        raise MissingDependencyError(
            "The DMC tasks need dm_control, which pip cannot install whole from Python 3.13 on. In "
            'a clone of adversarial-gym, run: pip install ".[dmc]" && '
            "pip install --no-deps dm_control"
        )
    load_triton_safely()
    if not mesa_is_loaded():
        # Mesa's worker threads gain little on frames this small, and do not survive a fork.
        os.environ.setdefault("LP_NUM_THREADS", "0")
    if is_headless() and "MUJOCO_GL" not in os.environ:
        if ctypes.util.find_library("EGL") is None:
            raise MissingDependencyError(
                f"Rendering without a screen needs EGL. On Debian or Ubuntu, run: {INSTALL_EGL}"
            )
        os.environ["MUJOCO_GL"] = "egl"
        _switch_imported_renderer_to_egl()
    return importlib.import_module("dm_control.suite")


def _switch_imported_renderer_to_egl() -> None:
    # dm_control reads MUJOCO_GL once. Imported earlier, it has picked GLFW, which needs a screen.
    if (renderer := sys.modules.get("dm_control._render")) is not None:
        importlib.reload(renderer)


def refuse_to_hang() -> None:
    """Call before drawing."""
    if _renderers - {os.getpid()} and os.environ.get("LP_NUM_THREADS") != "0":
        raise UsageError(
            "This process was forked from one that had already rendered, so rendering would hang. "
            "Start workers with spawn: gym.make_vec(..., vector_kwargs={'context': 'spawn'})."
        )
    _renderers.add(os.getpid())
