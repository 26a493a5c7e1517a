"""Independent random streams from one seed."""

import random
import zlib
from collections.abc import Iterator
from contextlib import contextmanager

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
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=_gpus_in_use()):
            seed_globals(seed)
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)


def seed_globals(seed: int) -> None:
    """Only for use inside `seeded_globals`."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    for gpu in _gpus_in_use():
        torch.cuda.default_generators[gpu].manual_seed(seed)


def _gpus_in_use() -> range:
    return range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
