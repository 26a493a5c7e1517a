"""Reloads the PNGs of `adversarial-gym edit`: `python edit_checks.py OUT OTHER_CLASSIFIER`."""

import json
import sys
from pathlib import Path
from statistics import median

import numpy as np
from PIL import Image

from adversarial_gym.edits.classifier import Classifier

out = Path(sys.argv[1])
results = json.loads((out / "results.json").read_text())
searched = [photo for photo in results["photos"] if photo["status"] in ("fooled", "resisted")]
fooled = [photo for photo in searched if photo["success"]]
print(f"median seconds: {median(photo['seconds'] for photo in searched):.1f}")
for name in (results["settings"]["classifier"], sys.argv[2]):
    scores = Classifier(name)
    right = sum(
        scores(np.array(Image.open(out / p["edited"]))).argmax() == p["label"] for p in fooled
    )
    print(f"{name} gets {right} of the {len(fooled)} saved edits right")
