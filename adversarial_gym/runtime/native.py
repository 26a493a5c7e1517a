"""Native libraries that crash, hang or slow a process unless handled with care."""

import importlib
import importlib.util
import multiprocessing
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np


def load_triton_safely() -> None:
    """Import triton ahead of Mesa or, if it is too late for that, hide it from torch.

    Each brings its own LLVM. Importing triton second ends in a segmentation fault, and torch
    imports it lazily, for instance when an optimiser is built.
    """
    if "triton" in sys.modules or importlib.util.find_spec("triton") is None:
        return
    if not mesa_is_loaded():
        importlib.import_module("triton")
        return
    sys.modules["triton"] = None  # type: ignore[assignment]
    warnings.warn(
        "Mesa's OpenGL driver was loaded before triton (usually by importing dm_control), and "
        "importing triton now would crash Python. triton is disabled in this process, so "
        "torch.compile will not work on CUDA. To keep it, `import triton` before dm_control.",
        RuntimeWarning,
        stacklevel=2,
    )


def mesa_is_loaded() -> bool:
    """Going by its LLVM, which is what clashes with triton's."""
    return sys.platform == "linux" and b"libLLVM" in Path("/proc/self/maps").read_bytes()


@contextmanager
def keeping_start_method() -> Iterator[None]:
    """Importing torchrl makes all of multiprocessing spawn, which runs a user's script again."""
    chosen = multiprocessing.get_start_method(allow_none=True)
    try:
        yield
    finally:
        multiprocessing.set_start_method(chosen, force=True)


def keep_forks_from_hanging() -> None:
    """A forked child waits for ever on torch's thread pool, which stayed with its parent."""

    def use_one_thread() -> None:
        if (torch := sys.modules.get("torch")) is not None:
            torch.set_num_threads(1)

    if sys.platform != "win32":
        os.register_at_fork(after_in_child=use_one_thread)


def keep_freed_memory() -> None:
    """Stop glibc from handing each step's image buffers back to the kernel, to fault them in anew.

    It keeps up to twice the largest block that it has seen freed, if that was under 32 MB.
    """
    np.empty(31 * 2**20, np.uint8)
