"""The CPU time of a default search for each photo. It runs on earlier commits too.

python edit_time.py LABELS.csv INDEX...

The first photo also loads the networks, so it is left out of the median.
"""

import shutil
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

import adversarial_gym as ag

labels, seconds = Path(sys.argv[1]).resolve(), []
described = map(ag.ImageClassificationEnv(labels).describe, map(int, sys.argv[2:]))
with tempfile.TemporaryDirectory() as folder:
    for each in described:
        (place := Path(folder, str(each["label"]))).mkdir(exist_ok=True)
        shutil.copyfile(labels.parent / each["file"], place / Path(each["file"]).name)
    photos = ag.ImageClassificationEnv(folder)
    env = ag.SemanticEditWrapper(photos, "timm/resnet50.a1_in1k")
    for _ in range(photos.num_photos):
        start, info = time.process_time(), env.reset()[1]
        seconds.append(time.process_time() - start)
        print(
            info["file"], info["status"], info["queries"], f"{seconds[-1]:.1f} s", info["scenario"]
        )
print(f"median {median(seconds[1:]):.1f} s")
