"""Adversarial attacks on pixel-based RL agents, as Gymnasium wrappers.

Importing this registers the env ids and, without a screen, chooses MuJoCo's OpenGL backend. The
names in `__init__.pyi`, and torch, load on first use.
"""

from typing import Any

import lazy_loader

from adversarial_gym.envs.registration import register_envs
from adversarial_gym.envs.rendering import choose_backend
from adversarial_gym.runtime.native import keeping_start_method, load_triton_safely

__version__ = "0.1.0"
_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    if name in __all__:
        load_triton_safely()
    with keeping_start_method():
        return _load(name)


register_envs()
choose_backend()
