"""Labels, given as indices, names or WordNet ids, to the classifier's class indices."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from functools import cache
from typing import NamedTuple

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError

MAX_CLASSES = 1_000_000
IMAGENET_CLASSES = 1000
UNNAMED = "main subject"


class Labels(NamedTuple):
    indices: dict[str, int]
    classes: int
    guessed: bool = False
    """Whether that number, and so each index, holds only for a classifier with as many."""


def resolve_labels(labels: Collection[str], classes: Sequence[str] | None) -> Labels:
    """Without `classes`, names are ImageNet's. If none is, they count in sorted order."""
    own = _own_table(classes or ())
    numbers = {label: _number(label) for label in labels if plain_name(label) not in own}
    indices = {label: number for label, number in numbers.items() if number is not None}
    names = sorted(set(labels) - set(indices))
    table = own if classes or not names else _imagenet_table()
    order = {name: index for index, name in enumerate(dict.fromkeys(map(plain_name, names)))}
    if not (classes or indices) and len(order) > 1 and not any(_key(n) in table for n in names):
        return Labels({name: order[plain_name(name)] for name in names}, len(order), guessed=True)
    whose = "your classes" if classes else "ImageNet's"
    if not classes and (known := [name for name in names if _key(name) in table]):
        whose += f", though {known[0]!r} is"
    indices |= {name: _look_up(name, table, whose) for name in names}
    largest = max(indices.values())
    if largest >= (limit := len(classes) if classes else MAX_CLASSES):
        raise UsageError(f"Labels go from 0 to {limit - 1}, and one is {largest}.")
    count = len(classes) if classes else max(IMAGENET_CLASSES, largest + 1)
    return Labels(indices, count, guessed=bool(names) and not classes)


def _number(label: str) -> int | None:
    """A spreadsheet may write 436 as 436.0, 436,0 or 4.36E+02."""
    try:
        value = float(label.replace(",", "."))
    except ValueError:
        return None
    if not (value >= 0 and value.is_integer()):
        raise UsageError(f"The label {label!r} is not a class index, which counts from 0.")
    return int(value)


def _look_up(name: str, table: Mapping[str, set[int]], whose: str) -> int:
    found = table.get(plain_name(name)) or table.get(_key(name), set())
    if len(found) != 1:
        problem = (
            f"may be any of the classes {sorted(found)}" if found else f"is not one of {whose}"
        )
        raise UsageError(
            f"The label {name!r} {problem}. Use a 0-based index, or list the classifier's class "
            "names, in its order, as classes."
        )
    return next(iter(found))


def _key(name: str) -> str:
    """A WordNet id may have its name after it, as in n02084071-dog."""
    wordnet = re.match(r"n\d{8}\b", plain_name(name))
    return wordnet[0] if wordnet else plain_name(name)


def plain_name(name: str) -> str:
    """The same in any case or Unicode form, and with any separator between words."""
    return " ".join(re.split(r"[\s_-]+", unicodedata.normalize("NFKC", name).strip().casefold()))


def _table(spellings: Sequence[Sequence[str]]) -> dict[str, set[int]]:
    table = defaultdict(set)
    for index, names in enumerate(spellings):
        for name in names:
            table[plain_name(name)].add(index)
    return dict(table)


def _own_table(classes: Sequence[str]) -> dict[str, set[int]]:
    """A model may list a class as "n02123045 tabby, tabby cat". Any of those will do."""
    synonyms = [[_key(name), *readable_name(name).split(",")] for name in classes]
    firsts = _table([each[:2] for each in synonyms])
    return _table(synonyms) | firsts | _table([[name] for name in classes])


def readable_name(name: str) -> str:
    """Without a WordNet id before it."""
    return re.sub(r"^n\d{8}[\s_-]*", "", name)


@cache
def _imagenet_table() -> dict[str, set[int]]:
    return _table(spellings()) | _table([each[:3] for each in spellings()])  # a first name wins


def imagenet_indices(name: str) -> set[int]:
    """Of the classes that go by this name."""
    return _imagenet_table().get(_key(name), set())


def are_imagenets(names: Sequence[str]) -> bool:
    """Whether a model's classes are ImageNet's, in its order, going by most of their names."""
    if len(names) != IMAGENET_CLASSES:
        return False
    firsts = (name.partition(",")[0] for name in names)
    matches = sum(index in imagenet_indices(name) for index, name in enumerate(firsts))
    return matches > len(names) / 2


def class_name(index: int, classes: int) -> str:
    """ImageNet's name, if a classifier has that many classes. Any other's are unknown."""
    return spellings()[index][2] if classes == IMAGENET_CLASSES else UNNAMED


@cache
def spellings() -> list[list[str]]:
    """For each class: its WordNet id, all its names together, then each alone."""
    require_extra("vision", "ImageNet's class names", "timm")
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    described = info.label_descriptions(as_dict=True)
    return [[wnid, described[wnid], *described[wnid].split(", ")] for wnid in info.label_names()]
