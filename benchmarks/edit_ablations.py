"""ASA against ResNet-50 on the photos that were not used for tuning, beside its two ablations.

python edit_ablations.py PHOTOS OUT

Every fifth photo was used for tuning. The ablations search every fourth one of the others. `OUT`
gets the full search's successes, for `contact_sheet.py`.
"""

import json
import sys
import time
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

import adversarial_gym as ag
from adversarial_gym.edits.back_ends.choice import DONORS, choose_back_ends
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.photos.labels import IMAGENET_CLASSES, class_name
from adversarial_gym.edits.quality import dino_similarity
from adversarial_gym.edits.search import VARIANTS, Search
from adversarial_gym.evaluation.statistics import rate_interval, t_interval

env, out = ag.ImageClassificationEnv(sys.argv[1]), Path(sys.argv[2])
classifier = Classifier("timm/resnet50.a1_in1k")
back_ends, found, shown = choose_back_ends(None, None, None, "cpu"), defaultdict(dict), []
back_ends.gather_backdrops(env.sample(DONORS), out / "backdrops")
out.mkdir(exist_ok=True)
for count, index in enumerate(n for n in range(env.num_photos) if n % 5):
    photo, info = env.reset(options={"index": index})
    subject = class_name(info["label"], IMAGENET_CLASSES)
    for variant in VARIANTS[: 1 if count % 4 else None]:
        start = time.monotonic()
        result = Search(classifier, back_ends, variant=variant).run(photo, info["label"], subject)
        if result.status != "misclassified":
            found[variant][index] = photo, result, time.monotonic() - start
        print(index, variant, result.status, result.first_success, result.scenario, flush=True)
        if variant == "full" and result.status == "fooled":
            files = {side: f"{index}-{side}.png" for side in ("original", "edited")}
            for file, image in zip(files.values(), (photo, result.image), strict=True):
                Image.fromarray(image).save(out / file)
            shown.append({**files, **result.summary(), "class_name": subject})
            (out / "results.json").write_text(json.dumps({"photos": shown}))

outcomes = {}
for variant, runs in found.items():
    fooled = {n: (photo, r.image) for n, (photo, r, _) in runs.items() if r.status == "fooled"}
    similarity = dino_similarity(*map(np.stack, zip(*fooled.values(), strict=True)))
    outcomes[variant] = {
        "fooled": {n: float(n in fooled) for n in runs},
        "queries": {n: r.first_success or r.queries for n, (_, r, _) in runs.items()},
        "DINOv2": dict(zip(fooled, similarity, strict=True)),
    }
    print(variant, dict(Counter(r.status for _, r, _ in runs.values())), end=" ")
    print(np.round(rate_interval(len(fooled), len(runs)), 2), end=" ")
    print("median queries", median(outcomes[variant]["queries"].values()), end=" ")
    print(f"median seconds {median(seconds for *_, seconds in runs.values()):.1f}", end=" ")
    print(f"DINOv2 {np.mean(similarity):.3f} ± {np.std(similarity, ddof=1):.3f}")
    for name, values in outcomes[variant].items() if variant != "full" else ():
        full = outcomes["full"][name]
        gains = [full[n] - value for n, value in values.items() if n in full]
        print(f"  full less this, {name}: {np.mean(gains):.3f}", np.round(t_interval(gains), 3))
