"""Which photos there are, and how each is labelled: from class folders or a CSV file."""

import csv
import re
import unicodedata
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.photos import looks_like_photo
from adversarial_gym.runtime.stored_files import is_checkpoint

Listing = dict[Path, str]
_Index = Callable[[], dict[str, list[Path]]]
_Start = tuple[int, str, list[int]]
"""The first line of rows, the separator, and the columns of the file and the label."""
_FILE_COLUMNS = (
    *("file", "filename", "filepath", "path", "image", "imagepath", "imagename", "photo"),
    *("img", "imgpath", "imgname", "fname", "imagefile", "imageid", "imgid", "fileid", "id"),
)
_LABEL_COLUMNS = (
    *("label", "class", "classid", "classname", "labelname", "wnid", "synset", "category"),
    *("labels", "labelid", "classidx", "classindex", "categoryid", "target", "y"),
)
_SPLITS = {"train", "training", "val", "valid", "validation", "test", "testing", "dev", "eval"}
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
        if is_checkpoint(entry / "run"):  # the results of an earlier search
            continue
        for file in sorted(entry.rglob("*")) if entry.is_dir() else [entry]:
            hidden = any(p.startswith((".", "__MACOSX")) for p in file.relative_to(folder).parts)
            if not hidden and looks_like_photo(file) and not file.is_dir():
                yield file


def _from_folders(folder: Path) -> Listing:
    files = list(_photos_under(folder))
    listing = {file: file.relative_to(folder).parts[0] for file in files if file.parent != folder}
    names = sorted(set(listing.values()))
    nested = any(len(file.relative_to(folder).parts) > 2 for file in listing)
    plain = {name.casefold() for name in names} <= _SPLITS and (nested or len(names) > 1)
    # With class folders inside, so are seg_train and test-set.
    worded = nested and all(_SPLITS & set(re.split(r"[\W\d_]", x.casefold())) for x in names)
    if names and (plain or worded):
        raise UsageError(
            f"{folder} holds a data set's splits ({', '.join(names)}), which are not classes. Give "
            f"one of them, such as {folder / names[-1]}."
        )
    if listing and len(files) > len(listing):
        count = len(files) - len(listing)
        warnings.warn(
            f"{count} photos in {folder} are in no class folder, so are left out.", stacklevel=2
        )
    return listing


def _from_table(table: Path) -> Listing:
    listing: Listing = {}
    by_name = cache(partial(_index_by_name, table.parent))
    for line, name, label in _rows(table, by_name):
        if name.casefold() in _SUM_ROWS and not by_name()[_folded(name)]:
            continue
        if not (name and label):
            raise UsageError(f"{table}, line {line}: a row needs both a file and a label.")
        file = table.parent / name.replace("\\", "/")
        if not file.is_file():
            found = by_name()[_folded(name)] or [file]
            if len(found) > 1:
                raise UsageError(f"{table}, line {line}: {name} may be {found[0]} or {found[1]}.")
            file = found[0]
        if listing.setdefault(file, label) != label:
            raise UsageError(f"{table}, line {line}: {name} is both {listing[file]} and {label}.")
    return listing


def _index_by_name(folder: Path) -> dict[str, list[Path]]:
    index = defaultdict(list)
    for file in _photos_under(folder):
        path = file.relative_to(folder)
        for name in {_folded(x) for x in (file.name, file.stem, path, path.with_suffix(""))}:
            index[name].append(file)
    return index


def _folded(name: str | Path) -> str:
    return unicodedata.normalize("NFC", str(name)).replace("\\", "/").casefold()


def _rows(table: Path, by_name: _Index) -> Iterator[tuple[int, str, str]]:
    try:
        lines = table.read_text(encoding="utf-8-sig").splitlines(keepends=True)
        first, separator, columns = _find_header(lines) or _find_first_row(table, lines, by_name)
        reader = csv.reader(lines[first:], delimiter=separator, skipinitialspace=True)
        header = _cells(lines[first - 1], separator) if first else None
        for row in reader:
            if any(map(str.strip, row)) and row != header:
                name, label = (row[i].strip() if i < len(row) else "" for i in columns)
                yield first + reader.line_num, name, label
    except (UnicodeError, csv.Error) as error:
        raise UsageError(f"{table} is not CSV in UTF-8. Save it as that. ({error})") from error


def _cells(line: str, separator: str) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True))


def _find_header(lines: list[str]) -> _Start | None:
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in ",;\t|":
            titles = [re.sub(r"[\W_]", "", cell).lower() for cell in _cells(line, separator)]
            files = [titles.index(title) for title in _FILE_COLUMNS if title in titles]
            labels = [titles.index(title) for title in _LABEL_COLUMNS if title in titles]
            if files and labels:
                return number + 1, separator, [files[0], labels[0]]
    return None


def _find_first_row(table: Path, lines: list[str], by_name: _Index) -> _Start:
    """With other titles or none, two columns of which just one names a photo can be told apart."""
    for number, line in enumerate(lines[:_HEADER_WITHIN]):
        for separator in ",;\t| ":
            cells = _cells(line.strip(), separator)
            photos = [bool(by_name()[_folded(cell.strip())]) for cell in cells]
            if len(cells) == 2 and sum(photos) == 1:
                columns = [photos.index(True), photos.index(False)]
                # A row above it whose photo is missing is no title.
                above = csv.reader(map(str.strip, lines[:number]), delimiter=separator)
                for first, row in enumerate(above):
                    if len(row) == 2 and looks_like_photo(Path(row[columns[0]].strip())):
                        return first, separator, columns
                return number, separator, columns
    raise UsageError(
        f"{table} has no header with the columns file and label, and no row of just a photo "
        f"and its label. It begins: {''.join(lines[:1]).strip()[:200]!r}."
    )
