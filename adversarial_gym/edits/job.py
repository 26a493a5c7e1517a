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
    if search.strategies is not None:
        _refuse_unchosen(out / "run")
    photos, identity = list[Record](), _identify(search.classifier)
    with (
        RunDirectory(out / "run", f"{KIND}-run", _to_resume(out / "run", settings)) as run,
        progress_bar("photos", env.num_photos) as report,
    ):
        (out / "photos").mkdir(exist_ok=True)
        # Once, and only if a photo is left to search.
        gather = cache(
            partial(search.back_ends.editor.gather_backdrops, env.sample(DONORS), out / BACKDROPS)
        )
        try:
            for index in range(env.num_photos):
                photos.append(photo := _edit_one(env, index, search, out, run, identity, gather))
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
            pairs = [[_open(out / photo[k]) for k in ("original", "edited")] for photo in fooled]
            before, after = np.stack(pairs, 1)
            results["quality"] = measure_quality(before, after, quality, device)
            _write(out, results)
    return results


def _refuse_unchosen(run: Path) -> None:
    if is_checkpoint(run) and "strategies" not in read_manifest(run, f"{KIND}-run")["settings"]:
        raise CheckpointError(
            f"{run} holds a run whose strategies were not kept apart. Resume it without choosing "
            "any, or use a new folder."
        )


def _to_resume(run: Path, settings: Record) -> Record:
    """A run of format 1 keeps its finished photos, and goes on with today's back ends."""
    stored = read_manifest(run, f"{KIND}-run") if is_checkpoint(run) else {}
    if stored.get("format_version") != 1:
        return settings
    return settings | {
        role: name
        for role in ("editor", "proposer", "verifier")
        if (name := stored["settings"][role]).startswith(_BUILT_IN)
        and settings[role].startswith(_BUILT_IN)
    }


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
    found: Any = run.load(name) if run.has(name) else None
    if found and found["success"] and not (out / edited).is_file():
        found = None
    if found and found["status"] == RESISTED and found["rejected"]:  # as format 1 called it
        found["status"] = UNVERIFIED
    # A success can be checked whole. Resistance cannot, so it also needs the same code and weights.
    if found and found.pop("classifier", identity) != identity and not found["success"]:
        found = None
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


def _still_holds(found: Record, photo: np.ndarray, edit: Path, label: int, search: Search) -> bool:
    """The classifier is asked again, since its weights may lie in a file or on a server."""
    if found["success"] and margin(search.classifier(photo), label) > 0:
        return False
    now = margin(search.classifier(_open(edit) if found["success"] else photo), label)
    return same_margin(now, found["margin"])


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
