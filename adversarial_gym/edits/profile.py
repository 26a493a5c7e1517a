"""What a classifier is weak to, read from the records of the photos that were searched."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from statistics import fmean
from typing import Any

from adversarial_gym.edits.scenario import ANY, CAMERA, PAPERS_STRATEGIES, STRATEGIES
from adversarial_gym.evaluation.statistics import rate_interval

Photos = Sequence[Mapping[str, Any]]


def profile(photos: Photos) -> list[dict[str, Any]]:
    """For all classes together and then for each, how often each strategy fooled it, and how."""
    photos = [photo for photo in photos if photo.get("strategies")]
    classes = [(label, own[0]["class_name"], own) for label, own in _by_class(photos)]
    everything = [(None, "all classes", photos)] if len(classes) > 1 else []
    entries = []
    for label, name, own in (*everything, *classes):
        rows = {each: row for each in (*STRATEGIES, ANY) if (row := _row(own, each))}
        weakest = max(rows, key=lambda each: (rows[each]["fooled"], rows[each]["alone"]))
        named = weakest if rows[weakest]["fooled"] else None
        entries.append({"label": label, "class_name": name, "weakest": named, "strategies": rows})
    return entries


def _row(photos: Photos, strategy: str) -> dict[str, Any] | None:
    """A strategy fooled a photo if the mildest edit needs it, perhaps with others."""
    if not (tried := [photo for photo in photos if strategy in photo["strategies"]]):
        return None
    fooled = [photo for photo in tried if photo["strategies"][strategy]["kinds"]]
    return {
        **_rate(len(fooled), len(tried)),
        "alone": fmean(photo["strategies"][strategy]["alone"] for photo in tried),
        "kinds": _commonest(x for photo in fooled for x in photo["strategies"][strategy]["kinds"]),
        "taken_for": _commonest(f"{x['predicted_name']} ({x['prediction']})" for x in fooled),
    }


def without_camera(photos: Photos) -> dict[str, Any] | None:
    """The paper's three strategies' own figure, over the photos on which one of them was tried."""
    tried = [x for x in photos if x.get("strategies", {}).keys() & set(PAPERS_STRATEGIES)]
    fooled = [x for x in tried if x["success"] and not x["strategies"].get(CAMERA, {}).get("kinds")]
    return _rate(len(fooled), len(tried)) if tried else None


def weak_to(photos: Photos) -> list[dict[str, Any]]:
    """For each class, the kinds of change in its mildest edits, the commonest first."""
    return [
        {
            "label": label,
            "class_name": own[0]["class_name"],
            "photos": len(own),
            "fooled": sum(photo["success"] for photo in own),
            "kinds": _commonest(kind for photo in own for kind in photo.get("kinds", ())),
        }
        for label, own in _by_class(photos)
    ]


def _by_class(photos: Photos) -> list[tuple[int, Photos]]:
    classes = defaultdict(list)
    for photo in photos:
        classes[photo["label"]].append(photo)
    return sorted(classes.items())


def _rate(fooled: int, photos: int) -> dict[str, Any]:
    interval = rate_interval(fooled, photos)
    return {"fooled": fooled, "photos": photos, "rate": fooled / photos, "interval": interval}


def _commonest(names: Iterable[str]) -> dict[str, int]:
    return dict(Counter(names).most_common())
