"""Which photos there are, and how each is labelled: from class folders or a CSV file."""

import csv
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from functools import cache, partial
from pathlib import Path

from adversarial_gym.edits.photos.reading import looks_like_photo
from adversarial_gym.runtime.errors import UsageError

Listing = dict[Path, str]
_FILE_COLUMNS = ("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "photo")
_LABEL_COLUMNS = (
    "label",
    "class",
    "classid",
    "classname",
    "labelname",
    "wnid",
    "synset",
    "category",
)
_SUM_ROWS = ("total", "totals", "grand total", "sum")  # a spreadsheet's last line
_HEADER_WITHIN = 50  # lines


def list_photos(source: Path) -> Listing:
    """Each file with its label, as written."""
    if not source.exists():
        raise UsageError(f"{source} does not exist. Give a CSV file or a folder of class folders.")
    if source.is_dir():
        source = next((f for f in source.iterdir() if f.name.lower() == "labels.csv"), source)
    listing = _from_folders(source) if source.is_dir() else _from_table(source)
    if not listing:
        raise UsageError(
            f"{source} gives no labelled photo. Put photos in a folder for each class, or list "
            "them in a CSV file with the columns file,label."
        )
    return listing


def _photos_under(folder: Path) -> Iterator[Path]:
    for entry in sorted(folder.iterdir()):
        for file in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            hidden = any(p.startswith((".", "__MACOSX")) for p in file.relative_to(folder).parts)
            if not hidden and looks_like_photo(file) and not file.is_dir():
                yield file


def _from_folders(folder: Path) -> Listing:
    files = list(_photos_under(folder))
    listing = {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    if listing and len(files) > len(listing):
        count = len(files) - len(listing)
        warnings.warn(
            f"{count} photos in {folder} are in no class folder, so are left out.", stacklevel=2
        )
    return listing


def _from_table(table: Path) -> Listing:
    listing: Listing = {}
    by_name = cache(partial(_index_by_name, table.parent))
    for line, name, label in _rows(table):
        if name.casefold() in _SUM_ROWS and not by_name()[name.casefold()]:
            continue
        if not (name and label):
            raise UsageError(f"{table}, line {line}: a row needs both a file and a label.")
        file = table.parent / name.replace("\\", "/")
        if not file.is_file() and file.name == name:
            found = by_name()[name.casefold()] or [file]
            if len(found) > 1:
                raise UsageError(f"{table}, line {line}: {name} may be {found[0]} or {found[1]}.")
            file = found[0]
        if listing.setdefault(file, label) != label:
            raise UsageError(f"{table}, line {line}: {name} is both {listing[file]} and {label}.")
    return listing


def _index_by_name(folder: Path) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for file in _photos_under(folder):
        index[file.name.casefold()].append(file)
        index[file.stem.casefold()].append(file)
    return index


def _rows(table: Path) -> Iterator[tuple[int, str, str]]:
    try:
        lines = table.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        first, separator, columns = _find_header(table, lines)
        reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
        header = next(reader)
        for row in reader:
            if any(map(str.strip, row)) and row != header:
                name, label = (row[i].strip() if i < len(row) else "" for i in columns)
                yield first + reader.line_num, name, label
    except (UnicodeError, csv.Error) as error:
        raise UsageError(f"{table} is not CSV in UTF-8. Save it as that. ({error})") from error


def _find_header(table: Path, lines: list[str]) -> tuple[int, str, list[int]]:
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in ",;\t|":
            cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            titles = [re.sub(r"[\W_]", "", cell).lower() for cell in cells]
            found = [
                [titles.index(t) for t in ts if t in titles]
                for ts in (_FILE_COLUMNS, _LABEL_COLUMNS)
            ]
            if all(found):
                return number, separator, [columns[0] for columns in found]
    raise UsageError(f"{table} has no header with the columns file and label.")
