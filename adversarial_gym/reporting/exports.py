"""Tables as CSV, Markdown and LaTeX, and figures as PDF. A user's text stays text in each."""

import csv
import html
import io
import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

from adversarial_gym.evaluation.numbers import figures
from adversarial_gym.reporting.charts import to_pdf
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import PathLike, write_atomically

Table = Sequence[Mapping[str, Any]]
"""Rows with the same headings. A cell is text, a number or `None`."""
_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_LATEX = str.maketrans(
    {letter: f"\\{letter}" for letter in "#$%&_{}"}
    | {letter: f"{{{letter}}}" for letter in '[]*`"'}
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
    | {"ε": r"$\varepsilon$", "°": r"\textdegree{}", "\N{MINUS SIGN}": "$-$"}
)


def export(file: PathLike, table: Table, charts: Callable[[], Mapping[str, Figure]]) -> None:
    """In the format that the file's suffix names."""
    headings = dict.fromkeys(heading for row in table for heading in row)
    table = [headings | dict(row) for row in table]  # several threats have other columns
    writers = {".csv": _csv, ".md": _markdown, ".tex": _latex}
    if (suffix := Path(file).suffix.lower()) == ".pdf":
        if not (drawn := charts()):
            raise UsageError("Nothing was played, so there is no figure to export.")
        write_atomically(Path(file), to_pdf(drawn.values()))
    elif suffix in writers:
        write_atomically(Path(file), writers[suffix](table).encode(errors="replace"))
    else:
        raise UsageError(f"An export ends in .csv, .md, .tex or .pdf, and {str(file)!r} does not.")


def _csv(table: Table) -> str:
    writer = csv.writer(text := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC)
    writer.writerow(table[0])
    for row in table:  # a spreadsheet takes an apostrophe to mean text
        writer.writerow(
            f"'{x}" if isinstance(x, str) and _FORMULA.match(x) else x for x in row.values()
        )
    return text.getvalue()


def _markdown(table: Table) -> str:
    def escape(text: str) -> str:
        return html.escape(re.sub(r"([\\`*_\[\]|~$#!])", r"\\\1", text), quote=False)

    header, *rows = cells(table, escape)
    rule = ["---:" if numeric else "---" for numeric in _numeric(table)]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))


def _latex(table: Table) -> str:
    def number(digits: str) -> str:
        mantissa, _, exponent = digits.partition("e")
        return rf"${mantissa} \times 10^{{{int(exponent)}}}$" if exponent else f"${digits}$"

    texts = cells(table, lambda text: text.translate(_LATEX).replace("--", "-{}-"), number)
    header, *rows = (" & ".join(row) + r" \\" for row in texts)
    columns = "".join("r" if numeric else "l" for numeric in _numeric(table))
    lines = [rf"\begin{{tabular}}{{{columns}}}", r"\hline", header, r"\hline", *rows, r"\hline"]
    return "\n".join([*lines, r"\end{tabular}", ""])


def cells(
    table: Table, escape: Callable[[str], str], number: Callable[[str], str] = str
) -> list[list[str]]:
    """The headings and the rows as text, with numbers to three figures."""

    def cell(value: Any) -> str:
        if isinstance(value, int | float):
            return number(figures(value))
        return escape(" ".join("".join(x if x.isprintable() else " " for x in value or "").split()))

    return [list(map(cell, row)) for row in (table[0], *(each.values() for each in table))]


def _numeric(table: Table) -> list[bool]:
    return [not any(isinstance(row[name], str) for row in table) for name in table[0]]
