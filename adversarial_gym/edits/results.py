"""What the search found: for one photo, for many together, and saved for replay."""

import hashlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from statistics import fmean, median
from typing import Any

import numpy as np

from adversarial_gym.edits.photos.labels import IMAGENET_CLASSES, imagenet_indices, plain_name
from adversarial_gym.edits.profile import profile, weak_to, without_camera
from adversarial_gym.edits.queries import REPEATS
from adversarial_gym.edits.scenario import CAMERA
from adversarial_gym.evaluation.statistics import mean_interval, rate_interval
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import PathLike, blame_checkpoint, read_document

FOOLED, RESISTED, MISCLASSIFIED, ERROR = "fooled", "resisted", "misclassified", "error"
KIND, RESULTS, BACKDROPS = "edits", "results.json", "backdrops"
UNVERIFIED, UNREADABLE = "unverified", "unreadable"
MISMATCH = (
    "The classifier gets almost none of the unedited photos right. Check that labels count from "
    "0 in the classifier's own order, and that it has its own preprocessing of RGB bytes."
)
NOISY = (
    "The classifier gave the same pixels different scores, so an edit counts only if it fools it "
    f"{REPEATS + 1} times in a row. Turn off dropout and random augmentation for a stronger search."
)
_JUDGED = (FOOLED, UNVERIFIED, RESISTED)
_NEAR_ZERO = 0.1


@dataclass(frozen=True)
class EditResult:
    status: str
    """`misclassified` is before any edit. `error` means that back ends failed: no verdict."""
    image: np.ndarray
    """The edit if `fooled`, and otherwise the photo."""
    prediction: int
    queries: int
    classes: int
    """How many the classifier scores."""
    scenario: str | None = None
    margin: float = 0.0
    rejected: int = 0
    """Edits that fooled the classifier, and not the verifier."""
    objections: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)
    first_success: int | None = None
    """The queries up to it, without the repeats that look for noise."""
    kinds: list[str] = field(default_factory=list)
    """Of change, in the scenario."""
    clean_margin: float = 0.0
    """The unedited photo's."""
    noisy: bool = False
    """Whether the classifier gave the same pixels different scores."""
    strategies: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For each that was tried: its `kinds` in the scenario, and the lead that it took `alone`."""

    def summary(self) -> dict[str, Any]:
        """All but the image, as `results.json` holds it."""
        details = {name: value for name, value in vars(self).items() if name != "image"}
        return {"success": self.status == FOOLED, **details}


def fingerprint(photo: np.ndarray) -> str:
    """Names a photo by its pixels."""
    return hashlib.sha256(photo.tobytes()).hexdigest()[:16]


@dataclass(frozen=True)
class SavedScenarios:
    by_class: dict[int, str]
    by_photo: dict[str, str] = field(default_factory=dict)
    """Keyed by fingerprint."""
    sources: frozenset[str] = frozenset()
    """The fingerprints of the photos on which the classes' scenarios were found."""
    names: dict[int, str] = field(default_factory=dict)
    """Of those classes, unless they are ImageNet's. Another set of photos may number them anew."""
    editor: str | None = None
    """The name of the one that made them."""
    backdrops: Path | None = None
    classes: int | None = None
    """How many the classifier had, on which they were found."""
    size: int | None = None
    """The side of the photos whose fingerprints these are."""

    @classmethod
    def of(cls, photos: Iterable[Mapping[str, Any]]) -> "SavedScenarios":
        """A class's best scenario is the one that raised its photo's margin most, or the first."""
        fooled = [photo for photo in photos if photo["success"]]
        ranked = sorted(fooled, key=_rise, reverse=True)
        best = {photo["label"]: photo for photo in reversed(ranked)}
        named = {label: x["class_name"] for label, x in best.items() if x["class_name"] != "class"}
        classes = fooled[0]["classes"] if fooled else None
        if classes == IMAGENET_CLASSES and any(i in imagenet_indices(x) for i, x in named.items()):
            named = {}
        return cls(
            {label: photo["scenario"] for label, photo in best.items()},
            {photo["fingerprint"]: photo["scenario"] for photo in fooled},
            frozenset(photo["fingerprint"] for photo in best.values()),
            {label: plain_name(name) for label, name in named.items()},
            classes=classes,
        )

    def of_class(self, label: int, name: str, classes: int | None = None) -> str | None:
        """By its name where both sides have one. `classes` is how many it is numbered among."""
        if name and self.names:
            same = {each for each, known in self.names.items() if known == plain_name(name)}
        elif name and self.classes == IMAGENET_CLASSES != classes:
            same = imagenet_indices(name)
        elif classes and self.classes not in (None, classes):
            raise UsageError(
                f"The scenarios are for a classifier with {self.classes} classes, and this one has "
                f"{classes}. Only their names can match them, so give both sets of photos names."
            )
        else:
            same = {label}
        if label in same:  # two classes may share a name
            return self.by_class.get(label)
        return self.by_class.get(min(same)) if len(same) == 1 else None

    @classmethod
    def load(cls, source: Mapping[int, str] | PathLike) -> "SavedScenarios":
        """From an earlier output folder, its results file, or `{class index: text}`."""
        if isinstance(source, Mapping):
            if not all(str(key).isdecimal() and isinstance(t, str) for key, t in source.items()):
                raise UsageError(f"scenarios must map class indices to text, unlike {source!r}.")
            saved = cls({int(label): text for label, text in source.items()})
        else:
            file = Path(source) / RESULTS if Path(source).is_dir() else Path(source)
            with blame_checkpoint(file):
                results = read_document(file, KIND)
                saved = replace(
                    cls.of(results["photos"]),
                    editor=results["settings"]["editor"],
                    backdrops=file.parent / BACKDROPS,
                    size=results["settings"].get("shape", [None])[0],
                )
        if not saved.by_class:
            raise UsageError(f"{source} holds no scenario, so replaying it would edit nothing.")
        return saved


def _rise(photo: Mapping[str, Any]) -> float:
    return photo["margin"] - photo.get("clean_margin", photo["margin"])


def summarise(photos: Sequence[Mapping[str, Any]], total: int) -> dict[str, Any]:
    """Counts, rates and warnings. `total` includes the photos not reached yet."""
    statuses = [photo["status"] for photo in photos]
    counts = {each: statuses.count(each) for each in (*_JUDGED, MISCLASSIFIED, ERROR, UNREADABLE)}
    judged = [photo for photo in photos if photo["status"] in _JUDGED]
    queries = [photo.get("first_success") or photo["queries"] for photo in judged]
    readable, warnings = len(photos) - counts[UNREADABLE], []
    if readable and counts[MISCLASSIFIED] >= (1 - _NEAR_ZERO) * readable:
        warnings.append(MISMATCH)
    if unfinished := counts[ERROR] + total - len(photos):
        warnings.append(
            f"{unfinished} of {total} searches did not finish. Run again to retry them."
        )
    if counts[UNREADABLE]:
        warnings.append(f"{counts[UNREADABLE]} of {total} photos could not be read.")
    if noisy := sum(photo.get("noisy", False) for photo in photos):
        warnings.append(f"On {noisy} of {total} photos: {NOISY}")
    return {
        **counts,
        "success_rate": counts[FOOLED] / len(judged) if judged else None,
        "interval": rate_interval(counts[FOOLED], len(judged)),
        "median_queries": median(queries) if judged else None,
        "mean_queries": fmean(queries) if judged else None,
        "mean_queries_interval": mean_interval(queries),
        "weak_to": weak_to(judged),
        "without_camera": without_camera(judged),
        "profile": profile(judged),
        "warnings": warnings,
    }


def verdict(summary: Mapping[str, Any]) -> str:
    """A summary in a sentence."""
    apart = f"Misclassified before any edit: {summary[MISCLASSIFIED]}."
    if summary["success_rate"] is None:
        return f"No correctly classified photo was searched to the end. {apart}"
    low, high = summary["interval"]
    if summary[UNVERIFIED]:
        apart = (
            f"On {summary[UNVERIFIED]} of the others, edits fooled it and were refused, or could "
            f"not be confirmed. Resisted: {summary[RESISTED]}. {apart}"
        )
    has_camera = any(CAMERA in each["strategies"] for each in summary["profile"])
    if has_camera and (own := summary["without_camera"]):
        apart = (
            f"Without a camera effect, on {own['fooled']} of {own['photos']}: {own['rate']:.0%} "
            f"({own['interval'][0]:.0%} to {own['interval'][1]:.0%}). {apart}"
        )
    return (
        f"A verified edit fooled the classifier on {summary[FOOLED]} of the "
        f"{sum(summary[status] for status in _JUDGED)} photos that it got right: "
        f"{summary['success_rate']:.0%} (95% interval {low:.0%} to {high:.0%}). Over all of those, "
        f"fooled or not, the median search took {summary['median_queries']:g} queries. {apart}"
    )
