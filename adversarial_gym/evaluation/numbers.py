"""Numbers as a report writes them: to three figures, and with what they measure."""

from collections.abc import Mapping
from typing import Any


def figures(value: float) -> str:
    """Whole numbers keep all their digits.

    >>> [figures(x) for x in (963.14, -0.012345, 1020.4, 1e-7)]
    ['963', '-0.0123', '1020', '1e-07']
    """
    return f"{value:z.0f}" if 999.5 <= abs(value) < 1e15 else f"{value:z.3g}"


def number(metric: str, value: float) -> str:
    """Such as "963", or "71%" for success."""
    return f"{figures(100 * value)}%" if metric == "success" else figures(value)


def amount(metric: str, value: float) -> str:
    """Such as "a return of 963" or "71% success"."""
    if metric == "success":
        return f"{number(metric, value)} success"
    return f"{'an' if metric[0] in 'aeiou' else 'a'} {metric} of {figures(value)}"


def out_of_clean(found: Mapping[str, Any], value: float) -> str:
    """Such as "71% success of 98%"."""
    metric = found["metric"]
    left, clean = amount(metric, value), number(metric, found["clean"]["mean"])
    return f"{left} of {clean}" if metric == "success" else f"{left} against {clean} unattacked"


def episodes(count: int) -> str:
    """Such as "8 episodes"."""
    return f"{count:,} episode{'s' * (count != 1)}"
