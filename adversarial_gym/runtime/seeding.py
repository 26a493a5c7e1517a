"""Independent random streams from one seed."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from adversarial_gym.runtime.arguments import require_count

FIRST_TRAINING_SEED = 2**20
"""Training episodes start from seeds at or above this, so smaller seeds are always unseen."""


def derive_seed(seed: int, purpose: str, *counters: int) -> int:
    """Another stream for each purpose and counter, at or above `FIRST_TRAINING_SEED`."""
    require_count(0, seed=seed)
    state = np.random.SeedSequence([seed, zlib.crc32(purpose.encode()), *counters])
    return FIRST_TRAINING_SEED + int(state.generate_state(1)[0]) % (2**31 - FIRST_TRAINING_SEED)


@contextmanager
def seeded_globals(seed: int) -> Iterator[None]:
    """Seed the global generators inside the block, and give the caller's back afterwards.

    A stochastic policy draws from them, so probing it would otherwise change its later actions.
    """
    before = global_state()
    try:
        seed_globals(seed)
        yield
    finally:
        set_global_state(before)


def seed_globals(seed: int) -> None:
    """Only for use inside `seeded_globals`."""
    random.seed(seed)
    np.random.seed(seed)
    for generator in _torch_generators():
        generator.manual_seed(seed)


def global_state() -> tuple[Any, ...]:
    """That of every global generator. Two are equal if nothing was drawn between them."""
    name, words, *rest = np.random.get_state()
    of_torch = [each.get_state().numpy().tobytes() for each in _torch_generators()]
    return random.getstate(), (name, np.asarray(words).tolist(), *rest), of_torch


def set_global_state(state: tuple[Any, ...]) -> None:
    """The inverse of `global_state`."""
    random.setstate(state[0])
    np.random.set_state(state[1])
    for generator, saved in zip(_torch_generators(), state[2], strict=False):
        generator.set_state(torch.frombuffer(bytearray(saved), dtype=torch.uint8))


def _torch_generators() -> list[torch.Generator]:
    on_gpus = torch.cuda.default_generators if torch.cuda.is_initialized() else ()
    return [torch.default_generator, *on_gpus]
