"""Load order of two native libraries that each bring their own LLVM.

Importing triton after Mesa's OpenGL driver is loaded kills the process with a segmentation
fault, and torch imports triton lazily, for instance when an optimiser is built.
"""

import importlib
import importlib.util
import sys
import warnings
from pathlib import Path


def load_triton_safely() -> None:
    """Import triton ahead of Mesa or, if it is too late for that, hide it from torch."""
    if "triton" in sys.modules or importlib.util.find_spec("triton") is None:
        return
    if not _mesa_llvm_is_loaded():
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


def _mesa_llvm_is_loaded() -> bool:
    return sys.platform == "linux" and b"libLLVM" in Path("/proc/self/maps").read_bytes()
