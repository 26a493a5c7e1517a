"""The search over many photos, saved a photo at a time."""

import hashlib
import io
import json
import time
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from adversarial_gym.edits.back_ends.choice import DONORS
from adversarial_gym.edits.photos.env import ImageClassificationEnv
from adversarial_gym.edits.photos.labels import IMAGENET_CLASSES, class_name, readable_name
from adversarial_gym.edits.quality import measure_quality
from adversarial_gym.edits.queries import margin, same_margin
from adversarial_gym.edits.results import (
    BACKDROPS,
    ERROR,
    FOOLED,
    KIND,
    RESISTED,
    RESULTS,
    UNREADABLE,
    UNVERIFIED,
    fingerprint,
    summarise,
    verdict,
)
from adversarial_gym.edits.scenario import name_of
from adversarial_gym.edits.search import Search
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.pages import render_page
from adversarial_gym.runtime.photos import UnreadablePhotoError
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.stored_files import (
    document_bytes,
    is_checkpoint,
    read_document,
    read_manifest,
    write_atomically,
    write_together,
)
from adversarial_gym.victims.inspection import object_graph

GALLERY = "gallery.html"
_BUILT_IN = ("procedural", "subject ")
Record = dict[str, Any]


def edit_photos(
    env: ImageClassificationEnv,
    search: Search,
    out: Path,
    quality: Sequence[str] = (),
    device: str = "cpu",
) -> dict[str, Any]:
    """Writes PNGs, the results file and the gallery. A second call repeats only what failed."""
    settings = {
        "classifier": name_of(search.classifier),
        **search.back_ends.names,
        **{name: getattr(search, name) for name in ("variant", "max_queries", "seed")},
        "strategies": search.searched,
        "shape": env.observation_space.shape,
    }
    resumable = _to_resume(out / "run", settings, chosen=search.strategies is not None)
    photos, identity = list[Record](), _identify(search.classifier)
    with (
        RunDirectory(out / "run", f"{KIND}-run", resumable) as run,
        progress_bar("photos", env.num_photos) as report,
    ):
        (out / "photos").mkdir(exist_ok=True)
        # Once, and only if a photo is left to search.
        gather = cache(
            partial(search.back_ends.editor.gather_backdrops, env.sample(DONORS), out / BACKDROPS)
        )
        try:
            for index in range(env.num_photos):
                photo = _edit_one(env, index, search, out, run, identity, gather)
                photos.append(photo)
                if "prediction" in photo:
                    _name_classes(photo, env.class_names)
                problem = photo["errors"][:1] if photo["status"] in (ERROR, UNREADABLE) else []
                report(index + 1, " ".join([photo["file"], photo["status"], *problem]))
        finally:
            results = {
                "settings": settings,
                "summary": summarise(photos, env.num_photos),
                "photos": photos,
            }
            # What was done is in the run folder, so a failure replaces no fuller results.
            if len(photos) == env.num_photos or len(photos) > _photos_reported(out):
                _write(out, results)
        if quality and (fooled := [photo for photo in photos if photo["success"]]):
            before = np.stack([_open(out / photo["original"]) for photo in fooled])
            after = np.stack([_open(out / photo["edited"]) for photo in fooled])
            results["quality"] = measure_quality(before, after, quality, device)
            _write(out, results)
    return results


def _to_resume(run: Path, settings: Record, chosen: bool) -> Record:
    """A run of format 1 keeps its finished photos, and goes on with today's back ends."""
    if not is_checkpoint(run):
        return settings
    manifest = read_manifest(run, f"{KIND}-run")
    stored, resumable = manifest["settings"], dict(settings)
    if chosen and "strategies" not in stored:
        raise CheckpointError(
            f"{run} holds a run whose strategies were not kept apart. Resume it without choosing "
            "any, or use a new folder."
        )
    if manifest["format_version"] == 1:
        for role in ("editor", "proposer", "verifier"):
            if stored[role].startswith(_BUILT_IN) and settings[role].startswith(_BUILT_IN):
                resumable[role] = stored[role]
    return resumable


def _edit_one(
    env: ImageClassificationEnv,
    index: int,
    search: Search,
    out: Path,
    run: RunDirectory,
    identity: str,
    gather: Callable[[], None],
) -> Record:
    record: Record = {**env.describe(index), "original": None, "edited": None}
    try:
        photo, _ = env.reset(options={"index": index})
    except UnreadablePhotoError as error:
        record |= {"status": UNREADABLE, "success": False, "queries": 0, "errors": [str(error)]}
        return record
    # Named by content, so that photos can be added, changed or relabelled between runs.
    record["fingerprint"] = fingerprint(photo)
    content = json.dumps([record["fingerprint"], record["label"]])
    name = hashlib.sha256(content.encode()).hexdigest()[:16]
    original, edited = f"photos/{name}-original.png", f"photos/{name}-edited.png"
    found = _recall(run, name, identity)
    if not (found and _still_holds(found, photo, out / edited, record["label"], search)):
        gather()
        start, result = time.monotonic(), search.run(photo, record["label"], record["class_name"])
        found = result.summary() | {"seconds": round(time.monotonic() - start, 2)}
        if result.status == FOOLED:
            _save(out / edited, result.image)
        if result.status != ERROR:
            run.save(name, found | {"classifier": identity})
    if not (out / original).is_file():
        _save(out / original, photo)
    return record | found | {"original": original, "edited": edited if found["success"] else None}


def _recall(run: RunDirectory, name: str, identity: str) -> Record | None:
    """A success can be checked whole. Resistance cannot, so it needs the same code and weights."""
    if not run.has(name):
        return None
    found = run.load(name)
    if found["status"] == RESISTED and found["rejected"]:  # as format 1 called it
        found["status"] = UNVERIFIED
    same_classifier = found.pop("classifier", identity) == identity
    return found if same_classifier or found["success"] else None


def _still_holds(found: Record, photo: np.ndarray, edit: Path, label: int, search: Search) -> bool:
    """The classifier is asked again, since its weights may lie in a file or on a server."""
    if found["success"]:
        if not edit.is_file() or margin(search.classifier(photo), label) > 0:
            return False
        photo = _open(edit)
    return same_margin(margin(search.classifier(photo), label), found["margin"])


def _identify(classifier: Any) -> str:
    """Its code, weights and values. Lists are left out, since they are often logs."""
    slots = object_graph.walk(classifier).items()
    kept = {path: slot for path, slot in slots if not isinstance(slot.get(), list)}
    return object_graph.digest(list(object_graph.digests(kept).items()))


def _photos_reported(out: Path) -> int:
    return len(read_document(out / RESULTS, KIND)["photos"]) if (out / RESULTS).exists() else 0


def _name_classes(photo: Record, classes: Mapping[int, str]) -> None:
    for name, index in (("class_name", photo["label"]), ("predicted_name", photo["prediction"])):
        if known_name := readable_name(classes.get(index, "")):
            photo[name] = known_name
        elif not photo.get(name):
            known = photo["classes"] == IMAGENET_CLASSES
            photo[name] = class_name(index, IMAGENET_CLASSES) if known else "class"


def _write(out: Path, results: Mapping[str, Any]) -> None:
    page = render_page(__package__, GALLERY, verdict=verdict(results["summary"]), **results)
    write_together(out, {GALLERY: page, RESULTS: document_bytes(KIND, results)})


def _save(file: Path, image: np.ndarray) -> None:
    Image.fromarray(image).save(png := io.BytesIO(), "PNG")
    write_atomically(file, png.getvalue())


def _open(file: Path) -> np.ndarray:
    with Image.open(file) as image:
        return np.array(image)
