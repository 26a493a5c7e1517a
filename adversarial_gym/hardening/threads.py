"""Two threads with a piece of work each, which scales better than two in each small kernel."""

from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import torch

Share = Callable[..., Iterable[Any]]
"""A `map`, whose results come in order."""


@contextmanager
def two_threads(wanted: bool) -> Iterator[Share]:
    """Each gets half of torch's threads. With only one, the caller does the work."""
    if (threads := torch.get_num_threads()) < 2 or not wanted:
        yield map
        return
    try:
        torch.set_num_threads(1)  # the caller's own would spin beside them
        with ThreadPoolExecutor(2, initializer=lambda: torch.set_num_threads(threads // 2)) as two:
            yield two.map
    finally:
        torch.set_num_threads(threads)
