"""Results on standard output, as a table or as JSON."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from typing import Any

from rich.console import Console
from rich.table import Table


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=500).print(table)


def prints_to_stderr() -> AbstractContextManager[Any]:
    """Whatever a user's env or policy prints must not land in the result."""
    return redirect_stdout(sys.stderr)
