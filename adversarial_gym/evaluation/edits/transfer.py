"""Prompt-level transfer: each class's scenario, unchanged, on other photos and other models."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np

from adversarial_gym.agents.asa.back_ends import BackEnds
from adversarial_gym.agents.asa.result import fingerprint
from adversarial_gym.agents.asa.saved import SavedScenarios
from adversarial_gym.agents.asa.search import margin
from adversarial_gym.core.errors import UsageError
from adversarial_gym.core.progress import progress_bar
from adversarial_gym.envs.photos.classification import ImageClassificationEnv
from adversarial_gym.envs.photos.reading import UnreadablePhotoError
from adversarial_gym.evaluation.statistics import rate_interval
from adversarial_gym.wrappers.semantic import subject_of

RATES = ("transferred", "wrong_unedited", "newly_fooled_and_verified")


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
            if fingerprint(photo) not in saved.sources:
                label = info["label"]
                wrong = margin(classifier(photo), label) > 0
                counts.update(photos=1, wrong_unedited=int(wrong))
                if (text := saved.by_class.get(label)) is not None:
                    edited, subject = (
                        back_ends.edit(photo, text),
                        subject_of(label, info, env.action_space),
                    )
                    fooled = margin(classifier(edited), label) > 0
                    counts.update(covered=1, transferred=int(fooled))
                    if (
                        fooled
                        and not wrong
                        and back_ends.verifier(photo, edited, subject, text) is None
                    ):
                        counts["newly_fooled_and_verified"] += 1
            report(index + 1, info["file"])
    if not (total := counts["photos"]):
        raise UsageError("Transfer needs readable photos besides those that gave the scenarios.")
    rates = {
        n: {"rate": counts[n] / total, "interval": rate_interval(counts[n], total)} for n in RATES
    }
    return {name: counts[name] for name in ("photos", "covered", "unreadable")} | rates
