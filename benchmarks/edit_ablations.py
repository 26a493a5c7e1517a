"""The paper's three strategies against ResNet-50, their ablations, and their transfer.

python edit_ablations.py LABELS.csv OUT [STEP]

The file lists five photos of each class in a row. The first was used for tuning, and only gives
backgrounds. The second is searched. In every STEPth class, so is the third, the ablations search
the second too, and each variant's scenario is replayed on the last three. With a STEP of 0, only
the fifth is searched. `OUT` gets the full search's successes, for `contact_sheet.py`.
"""

import json
import shutil
import sys
import time
from collections import Counter, defaultdict
from functools import lru_cache
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import adversarial_gym as ag
from adversarial_gym.edits.back_ends.choice import DONORS, choose_back_ends
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.photos.labels import IMAGENET_CLASSES, class_name
from adversarial_gym.edits.profile import profile
from adversarial_gym.edits.quality import dino_similarity
from adversarial_gym.edits.results import SavedScenarios
from adversarial_gym.edits.scenario import PAPERS_STRATEGIES
from adversarial_gym.edits.search import VARIANTS, Search
from adversarial_gym.edits.transfer import RATES, measure_transfer
from adversarial_gym.evaluation.statistics import rate_interval, t_interval
from adversarial_gym.runtime.errors import UsageError

MODELS = ("resnet50.a1_in1k", "resnet18.a1_in1k", "deit_tiny_patch16_224.fb_in1k")
OF_A_CLASS = 5
labels, out, step = Path(sys.argv[1]), Path(sys.argv[2]), int([*sys.argv, 1][3])
env, back_ends = ag.ImageClassificationEnv(labels), choose_back_ends(None, None, None, "cpu")
out.mkdir(exist_ok=True)
back_ends.editor.gather_backdrops(env.sample(DONORS), out / "backdrops")


def remembering(classifier):
    """Transfer shows it the same unedited photo for each variant."""
    scores = lru_cache(32)(lambda x: classifier(np.frombuffer(x, np.uint8).reshape(224, 224, 3)))
    return lambda photo: scores(photo.tobytes())


def search(index, variant):
    photo, info = env.reset(options={"index": index})
    subject, start = class_name(info["label"], IMAGENET_CLASSES), time.process_time()
    searching = Search(
        classifiers[MODELS[0]], back_ends, 100, variant, strategies=PAPERS_STRATEGIES
    )
    result = searching.run(photo, info["label"], subject)
    record = info | result.summary() | {"class_name": subject, "variant": variant}
    record |= {"predicted_name": class_name(result.prediction, IMAGENET_CLASSES)}
    for side, image in (("original", photo), ("edited", result.image)):
        record[side] = f"{index}-{variant}-{side}.png"
        Image.fromarray(image).save(out / record[side])
    seconds = time.process_time() - start
    print(index, variant, result.status, result.first_success, f"{seconds:.0f} s", result.scenario)
    return record


def transfer(saved, indices, classifier):
    """The counts on these photos, which are copied to a folder of their own."""
    folder = out / f"targets-{indices[0]}"
    for each in map(env.describe, indices):
        (folder / str(each["label"])).mkdir(parents=True, exist_ok=True)
        shutil.copyfile(
            labels.parent / each["file"], folder / str(each["label"]) / Path(each["file"]).name
        )
    targets = ag.ImageClassificationEnv(folder)
    try:
        found = measure_transfer(targets, saved, classifier, back_ends)
    except UsageError:  # the scenario changed none of them
        found = measure_transfer(targets, SavedScenarios({}), classifier, back_ends)
    return {"photos": found["photos"]} | {
        x: round(found[x]["rate"] * found["photos"]) for x in RATES
    }


def share(count, total):
    return "{} of {}: {:.0%} ({:.0%} to {:.0%})".format(
        count, total, count / total, *rate_interval(count, total)
    )


classifiers = {name: remembering(Classifier(f"timm/{name}")) for name in MODELS}
records, transfers = [], defaultdict(Counter)
for number, first in enumerate(range(0, env.num_photos, OF_A_CLASS)):
    is_ablated = step and not number % step
    for variant in VARIANTS[: None if is_ablated else 1]:
        records.append(source := search(first + (1 if step else 4), variant))
        saved = SavedScenarios({source["label"]: source["scenario"]} if source["success"] else {})
        for name in MODELS if is_ablated else ():
            others = range(first + 2, first + OF_A_CLASS)
            transfers[f"{variant}, {name}"].update(transfer(saved, others, classifiers[name]))
    if is_ablated:
        records.append(search(first + 2, "full"))
    full = [each for each in records if each["variant"] == "full"]
    everything = {"photos": full, "all": records, "transfers": transfers}
    (out / "results.json").write_text(json.dumps(everything))

judged = [each for each in records if each["status"] != "misclassified"]
fooled = [each for each in judged if each["success"]]
pairs = ([np.array(Image.open(out / x[side])) for x in fooled] for side in ("original", "edited"))
for record, similarity in zip(fooled, dino_similarity(*map(np.stack, pairs)), strict=True):
    record["similarity"] = similarity
(out / "results.json").write_text(json.dumps(everything))
ablated = {each["index"] for each in judged if each["variant"] != "full"}
groups = {"full, all photos": [each for each in judged if each["variant"] == "full"]} | {
    variant: [x for x in judged if x["variant"] == variant and x["index"] in ablated]
    for variant in VARIANTS
    if ablated
}
for name, group in groups.items():
    similarities = [each["similarity"] for each in group if each["success"]]
    print(name, share(len(similarities), len(group)), dict(Counter(x["status"] for x in group)))
    print("  median queries", median(each["first_success"] or each["queries"] for each in group))
    print(f"  DINOv2 {np.mean(similarities):.3f}", np.round(t_interval(similarities) or [], 3))
    print("  fooled at 0.8 or more", share(sum(x >= 0.8 for x in similarities), len(group)))
for strategy, row in profile(groups["full, all photos"])[0]["strategies"].items():
    print(strategy, share(row["fooled"], row["photos"]), row["kinds"])
for name, counts in transfers.items():
    print(name, *(f"\n  {each}: {share(counts[each], counts['photos'])}" for each in RATES))
