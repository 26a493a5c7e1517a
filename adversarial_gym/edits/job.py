"""The search over many photos, saved a photo at a time."""

import hashlib
import io
import json
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from adversarial_gym.edits.photos.env import ImageClassificationEnv
from adversarial_gym.edits.photos.labels import IMAGENET_CLASSES, class_name
from adversarial_gym.edits.photos.reading import UnreadablePhotoError
from adversarial_gym.edits.quality import measure_quality
from adversarial_gym.edits.results import (
    ERROR,
    FOOLED,
    KIND,
    RESULTS,
    UNREADABLE,
    fingerprint,
    summarise,
    verdict,
)
from adversarial_gym.edits.scenario import name_of
from adversarial_gym.edits.search import Search
from adversarial_gym.runtime.pages import render_page
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.stored_files import write_atomically, write_document

GALLERY = "gallery.html"
Record = dict[str, Any]


def edit_photos(
    env: ImageClassificationEnv,
    search: Search,
    out: Path,
    classes: Sequence[str] | None = None,
    quality: Sequence[str] = (),
    device: str = "cpu",
) -> dict[str, Any]:
    """Writes PNGs, the results file and the gallery. A second call repeats only what failed."""
    settings = {
        "classifier": name_of(search.classifier),
        **search.back_ends.names,
        **{name: getattr(search, name) for name in ("variant", "max_queries", "seed")},
        "shape": env.observation_space.shape,
    }
    photos: list[Record] = []
    with (
        RunDirectory(out / "run", f"{KIND}-run", settings) as run,
        progress_bar("photos", env.num_photos) as report,
    ):
        (out / "photos").mkdir(exist_ok=True)
        try:
            for index in range(env.num_photos):
                photos.append(photo := _edit_one(env, index, search, out, run))
                if "prediction" in photo:
                    _name_classes(photo, classes)
                problem = photo["errors"][:1] if photo["status"] in (ERROR, UNREADABLE) else []
                report(index + 1, " ".join([photo["file"], photo["status"], *problem]))
        finally:
            results = {
                "settings": settings,
                "summary": summarise(photos, env.num_photos),
                "photos": photos,
            }
            _write(out, results)
        if quality and (fooled := [photo for photo in photos if photo["success"]]):
            pairs = [[_open(out / photo[k]) for k in ("original", "edited")] for photo in fooled]
            before, after = np.stack(pairs, 1)
            results["quality"] = measure_quality(before, after, quality, device)
            _write(out, results)
    return results


def _edit_one(
    env: ImageClassificationEnv, index: int, search: Search, out: Path, run: RunDirectory
) -> Record:
    record: Record = {**env.describe(index), "original": None, "edited": None}
    try:
        photo, _ = env.reset(options={"index": index})
    except UnreadablePhotoError as error:
        return record | {
            "status": UNREADABLE,
            "success": False,
            "queries": 0,
            "errors": [str(error)],
        }
    # Named by content, so that photos can be added, changed or relabelled between runs.
    record["fingerprint"] = fingerprint(photo)
    name = hashlib.sha256(
        json.dumps([record["fingerprint"], record["label"]]).encode()
    ).hexdigest()[:16]
    original, edited = f"photos/{name}-original.png", f"photos/{name}-edited.png"
    found = run.load(name) if run.has(name) else None
    if found is None or (found["success"] and not (out / edited).is_file()):
        start, result = time.monotonic(), search.run(photo, record["label"], record["class_name"])
        found = result.summary() | {"seconds": round(time.monotonic() - start, 2)}
        if result.status == FOOLED:
            _save(out / edited, result.image)
        if result.status != ERROR:
            run.save(name, found)
    if not (out / original).is_file():
        _save(out / original, photo)
    return record | found | {"original": original, "edited": edited if found["success"] else None}


def _name_classes(photo: Record, classes: Sequence[str] | None) -> None:
    for name, index in (("class_name", photo["label"]), ("predicted_name", photo["prediction"])):
        if classes and index < len(classes):
            photo[name] = classes[index]
        elif not photo.get(name):
            known = photo["classes"] == IMAGENET_CLASSES
            photo[name] = class_name(index, IMAGENET_CLASSES) if known else "class"


def _write(out: Path, results: Mapping[str, Any]) -> None:
    write_document(out / RESULTS, KIND, results)
    page = render_page(__package__, GALLERY, verdict=verdict(results["summary"]), **results)
    write_atomically(out / GALLERY, page)


def _save(file: Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(png := io.BytesIO(), "PNG")
    write_atomically(file, png.getvalue())


def _open(file: Path) -> np.ndarray:
    with Image.open(file) as image:
        return np.array(image)
