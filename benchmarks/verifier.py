"""What a verifier makes of wrecked and of mild edits.

python verifier.py PHOTOS [MODEL [ENDPOINT]]
"""

import sys
from collections import defaultdict

import cv2
import numpy as np

import adversarial_gym as ag
from adversarial_gym.edits.back_ends.choice import choose_back_ends
from adversarial_gym.edits.back_ends.procedural.kinds import KINDS
from adversarial_gym.edits.back_ends.procedural.phrases import Clause, write_phrase
from adversarial_gym.edits.back_ends.procedural.subject import rough_mask
from adversarial_gym.edits.photos.labels import IMAGENET_CLASSES, class_name

source, model, url = [*sys.argv[1:], None, None][:3]
env, rng = ag.ImageClassificationEnv(source), np.random.default_rng(0)
back_ends = choose_back_ends(None, None, ag.ChatEndpoint(url, model) if url else model, "cpu")
mild = [write_phrase([Clause(kind, 1)]) for kind in KINDS if kind.slot in ("air", "light", "lens")]
photos, accepted = [env.reset() for _ in range(env.num_photos)], defaultdict(list)
for photo, info in photos:
    others = [other for other, its in photos if its["label"] != info["label"]]
    mask, instruction = rough_mask(photo, "cpu")[..., None], rng.choice(mild)
    edits = {
        "noise": rng.integers(256, size=photo.shape),
        "black": 0 * photo,
        "erased": photo + mask * (photo.mean((0, 1)) - photo),
        "inpainted": cv2.inpaint(photo, np.uint8(mask > 0.1), 3, cv2.INPAINT_TELEA),
        "swapped": photo + mask * (others[rng.integers(len(others))].astype(float) - photo),
        "mild": back_ends.editor(photo, instruction),
    }
    subject = class_name(info["label"], IMAGENET_CLASSES)
    for kind, edited in edits.items():
        objection = back_ends.verifier(photo, edited.astype(np.uint8), subject, instruction)
        accepted[kind].append(objection is None)
for kind, verdicts in accepted.items():
    print(f"{kind}: {sum(verdicts)} of {len(verdicts)} accepted")
