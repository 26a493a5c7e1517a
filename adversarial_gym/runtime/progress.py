"""What a long job says as it runs. Standard output stays the result's."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console


@contextmanager
def progress_bar(
    description: str, total: float | None, enabled: bool = True
) -> Iterator[Callable[..., None]]:
    """Yields `report(completed, note)`. Away from a terminal, each report is one line."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    live = console.is_terminal or console.is_jupyter
    with bars.Progress(
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(),
        bars.TaskProgressColumn(),
        bars.TimeRemainingColumn(),
        bars.TextColumn("{task.fields[note]}", markup=False),
        console=console,
        disable=not (enabled and live),
        transient=True,
        redirect_stdout=False,
    ) as display:
        task = display.add_task(description, total=total, note="")

        def report(completed: float, note: str, total: float | None = total) -> None:
            display.update(task, completed=completed, total=total, note=note)
            if enabled and not live:
                of_all = "" if total is None else f"/{total:g}"
                console.print(f"{description}: {completed:g}{of_all} {note}")

        yield report


@contextmanager
def muted(logger_name: str, text: str) -> Iterator[None]:
    """Drop one known log line of a library, about which a user can do nothing."""

    def keep(record: logging.LogRecord) -> bool:
        return text not in record.getMessage()

    logger = logging.getLogger(logger_name)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)
