"""Prompt-level transfer: each class's scenario, unchanged, on other photos and other models."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import numpy as np

from adversarial_gym.edits.back_ends.choice import BackEnds
from adversarial_gym.edits.photos.env import ImageClassificationEnv
from adversarial_gym.edits.photos.labels import class_name
from adversarial_gym.edits.queries import Queries
from adversarial_gym.edits.results import SavedScenarios, fingerprint
from adversarial_gym.edits.scenario import EditError
from adversarial_gym.evaluation.statistics import rate_interval
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.photos import UnreadablePhotoError
from adversarial_gym.runtime.progress import progress_bar

RATES = ("transferred", "wrong_unedited", "newly_fooled_and_verified")
_QUERIES = 20  # enough for a noisy classifier's answers on a photo and on its edit


def measure_transfer(
    env: ImageClassificationEnv,
    saved: SavedScenarios,
    classifier: Callable[[np.ndarray], np.ndarray],
    back_ends: BackEnds,
) -> dict[str, Any]:
    """`transferred` is the paper's rate: a class with no scenario counts as photos not fooled.

    It includes photos that were wrong anyway, and edits that no verifier saw, so the other two
    rates stand beside it. The photo on which a scenario was found is left out.
    """
    counts: Counter[str] = Counter()
    with progress_bar("transfer", env.num_photos) as report:
        for index in range(env.num_photos):
            try:
                photo, info = env.reset(options={"index": index})
            except UnreadablePhotoError as error:
                counts["unreadable"] += 1
                report(index + 1, str(error))
                continue
            as_searched = env.read(index, saved.size) if saved.size else photo
            if fingerprint(as_searched) not in saved.sources:
                queries = Queries(classifier, info["label"], _QUERIES, env.assumed_classes)
                counts.update(_outcomes(photo, info, saved, queries, back_ends))
            report(index + 1, info["file"])
    if not (total := counts["photos"]):
        raise UsageError("Transfer needs readable photos besides those that gave the scenarios.")
    if counts["failed"] == counts["covered"] > 0:
        raise UsageError("No scenario could be applied. Use the back ends that found them.")
    rates = {
        n: {"rate": counts[n] / total, "interval": rate_interval(counts[n], total)} for n in RATES
    }
    return {name: counts[name] for name in ("photos", "covered", "unreadable", "failed")} | rates


def _outcomes(
    photo: np.ndarray,
    info: Mapping[str, Any],
    saved: SavedScenarios,
    queries: Queries,
    back_ends: BackEnds,
) -> Iterator[str]:
    """The counts that this photo adds to."""
    yield "photos"
    label = info["label"]
    if wrong := queries.ask_unedited(photo).margin > 0:
        yield "wrong_unedited"
    if (text := saved.of_class(label, info["class_name"], queries.classes)) is None:
        return
    yield "covered"
    try:
        answers = [queries.ask(edited := back_ends.edit(photo, text))]
        if answers[0].margin > 0:
            yield "transferred"
            subject = info["class_name"] or class_name(label, queries.classes)
            if not wrong and back_ends.verifier(photo, edited.copy(), subject, text) is None:
                queries.confirm(edited, answers)
                if answers[-1].margin > 0:
                    yield "newly_fooled_and_verified"
    except EditError:
        yield "failed"
