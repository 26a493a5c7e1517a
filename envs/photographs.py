"""Search for natural edits that fool a classifier: `python photographs.py PHOTOS`."""

import sys

import adversarial_gym as ag

photos = ag.ImageClassificationEnv(sys.argv[1])  # a CSV file, or a folder of class folders
env = ag.SemanticEditWrapper(photos, classifier="timm/resnet18.a1_in1k")
for _ in range(photos.num_photos):
    photo, info = env.reset()
    print(f"{info['file']}: {info['status']} after {info['queries']} queries, {info['scenario']}")
