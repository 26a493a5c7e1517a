"""`adversarial-gym compare` and `adversarial-gym export`."""

import os
from pathlib import Path
from typing import Annotated, Any

import typer

from adversarial_gym.cli import options


def compare_command(
    reports: Annotated[
        list[str], typer.Argument(help="Report folders, each alone or as NAME=FOLDER.")
    ],
    out: Annotated[Path, typer.Option(help="For the page and its JSON.")] = Path("comparison"),
    as_json: options.Json = False,
) -> None:
    """Set audits side by side, each against the first.

    Example: adversarial-gym compare before=report after=robust-report
    """
    from adversarial_gym.reporting.comparison import PAGE, compare

    named = dict(map(_name_and_path, reports))
    if len(named) < max(2, len(reports)):
        raise typer.BadParameter("Give two reports or more, each under a name of its own.")
    comparison = compare(named)
    comparison.save(out)
    options.print_result(as_json, comparison.findings, f"{comparison}\nSee {out / PAGE}")


def export_command(
    source: Annotated[Path, typer.Argument(help="A report's or a comparison's folder.")],
    files: Annotated[list[Path], typer.Argument(help="Each ends in .csv, .md, .tex or .pdf.")],
) -> None:
    """Write a report's or a comparison's table, or its figures.

    Example: adversarial-gym export report table.tex figures.pdf
    """
    from adversarial_gym.reporting.comparison import DOCUMENT, KIND, as_comparison
    from adversarial_gym.reporting.loading import load_report
    from adversarial_gym.runtime.stored_files import blame_checkpoint, find_document, read_document

    found: Any
    file = find_document(source, DOCUMENT)
    if file.is_file() and (document := read_document(file, None))["kind"] == KIND:
        with blame_checkpoint(file):
            found = as_comparison(document)
            str(found)  # a damaged one is named now
    else:
        found = load_report(source)
    for each in files:
        found.export(each)
        print(f"Saved {each}")


def _name_and_path(entry: str) -> tuple[str, str]:
    """A name or a path may hold an equals sign too, so the first split that exists is taken."""
    splits = [(entry[:at], entry[at + 1 :]) for at, letter in enumerate(entry) if letter == "="]
    choices = [(entry, entry), *splits]
    return next((each for each in choices if os.path.exists(each[1])), choices[-1])
