"""Dropping one known log line of a library, about which a user can do nothing."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def muted(logger_name: str, text: str) -> Iterator[None]:
    def keep(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
