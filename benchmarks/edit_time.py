"""The CPU time of a default search for each photo. It runs on earlier commits too.

python edit_time.py LABELS.csv INDEX...

The first photo also loads the networks, so it is left out of the median.
"""

import csv
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import adversarial_gym as ag

labels, seconds = Path(sys.argv[1]).resolve(), []
described = map(ag.ImageClassificationEnv(labels).describe, map(int, sys.argv[2:]))
with tempfile.TemporaryDirectory() as folder:
    with Path(folder, "labels.csv").open("w", newline="") as file:
        csv.writer(file).writerows((labels.parent / x["file"], x["label"]) for x in described)
    env = ag.SemanticEditWrapper(ag.ImageClassificationEnv(folder), "timm/resnet50.a1_in1k")
for index in sys.argv[2:]:
    start, info = time.process_time(), env.reset()[1]
    seconds.append(time.process_time() - start)
    print(index, info["status"], info["queries"], f"{seconds[-1]:.1f} s", info["scenario"])
print(f"median {median(seconds[1:]):.1f} s")
