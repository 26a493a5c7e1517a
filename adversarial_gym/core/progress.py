"""Progress bars, on standard error so that standard output stays the result."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich import progress as bars
from rich.console import Console


@contextmanager
def progress_bar(
    description: str, total: float, enabled: bool = True
) -> Iterator[Callable[[float, str], None]]:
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

        def report(completed: float, note: str) -> None:
            display.update(task, completed=completed, note=note)
            if enabled and not live:
                console.print(f"{description}: {completed:g}/{total:g} {note}")

        yield report
