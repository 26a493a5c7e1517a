"""Giving MuJoCo an OpenGL backend that works."""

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


def choose_backend() -> None:
    """Have MuJoCo draw with EGL where there is no screen, unless the user chose a backend."""
    chosen = "MUJOCO_GL" in os.environ or os.environ.get("PYOPENGL_PLATFORM", "egl") != "egl"
    if chosen or not is_headless() or importlib.util.find_spec("mujoco") is None:
        return
    if ctypes.util.find_library("EGL") is None:
        return
    _prepare_for_mesa()
    os.environ["MUJOCO_GL"] = "egl"


def import_suite() -> ModuleType:
    """Return `dm_control.suite`, ready to render."""
    if importlib.util.find_spec("dm_control") is None:
        raise MissingDependencyError(
            "The DMC tasks need dm_control, which pip cannot install whole from Python 3.13 on. In "
            'a clone of adversarial-gym, run: pip install ".[dmc]" && '
            "pip install --no-deps dm_control"
        )
    _prepare_for_mesa()
    choose_backend()
    if is_headless() and "MUJOCO_GL" not in os.environ:
        raise MissingDependencyError(
            "Rendering without a screen needs EGL, or another backend in MUJOCO_GL. On Debian or "
            f"Ubuntu, run: {INSTALL_EGL}"
        )
    # dm_control reads MUJOCO_GL once. Imported earlier, it has picked GLFW, which needs a screen.
    renderer = sys.modules.get("dm_control._render")
    if renderer and os.environ.get("MUJOCO_GL") == "egl" and renderer.BACKEND != "egl":
        importlib.reload(renderer)
    return importlib.import_module("dm_control.suite")


def _prepare_for_mesa() -> None:
    load_triton_safely()
    if not mesa_is_loaded():
        # Mesa's worker threads gain little on frames this small, and do not survive a fork.
        os.environ.setdefault("LP_NUM_THREADS", "0")


def refuse_to_hang() -> None:
    """Call before drawing."""
    if _renderers - {os.getpid()} and os.environ.get("LP_NUM_THREADS") != "0":
        raise UsageError(
            "This process was forked from one that had already rendered, so rendering would hang. "
            "Start workers with spawn: gym.make_vec(..., vector_kwargs={'context': 'spawn'})."
        )
    _renderers.add(os.getpid())
