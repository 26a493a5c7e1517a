"""Scenarios from an earlier search, to apply again with no queries."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from adversarial_gym.core.checkpoint import PathLike, blame_checkpoint, read_document
from adversarial_gym.core.errors import UsageError

KIND, RESULTS = "edits", "results.json"


@dataclass(frozen=True)
class SavedScenarios:
    by_class: dict[int, str]
    by_photo: dict[str, str] = field(default_factory=dict)
    """Keyed by fingerprint."""
    sources: frozenset[str] = frozenset()
    """The fingerprints of the photos on which the classes' scenarios were found."""

    @classmethod
    def of(cls, photos: Iterable[Mapping[str, Any]]) -> "SavedScenarios":
        """A class's scenario is that of its first fooled photo."""
        fooled = [photo for photo in photos if photo["success"]]
        firsts = {photo["label"]: photo for photo in reversed(fooled)}
        return cls(
            {label: photo["scenario"] for label, photo in firsts.items()},
            {photo["fingerprint"]: photo["scenario"] for photo in fooled},
            frozenset(photo["fingerprint"] for photo in firsts.values()),
        )

    @classmethod
    def load(cls, source: Mapping[int, str] | PathLike) -> "SavedScenarios":
        if isinstance(source, Mapping):
            if not all(str(key).isdecimal() and isinstance(t, str) for key, t in source.items()):
                raise UsageError(f"scenarios must map class indices to text, unlike {source!r}.")
            saved = cls({int(label): text for label, text in source.items()})
        else:
            file = Path(source) / RESULTS if Path(source).is_dir() else Path(source)
            with blame_checkpoint(file):
                saved = cls.of(read_document(file, KIND)["photos"])
        if not saved.by_class:
            raise UsageError(f"{source} holds no scenario, so replaying it would edit nothing.")
        return saved
