"""Whether the profile names what a toy classifier reads: the background, or the subject's colour.

python edit_profile.py OUT

Each drawn photo is a ball on a textured ground. Red balls lie on grass, and blue ones on gravel.
"""

import sys
from pathlib import Path

import numpy as np
from PIL import Image
from skimage import data

import adversarial_gym as ag
from adversarial_gym.edits.back_ends.choice import choose_back_ends
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.job import edit_photos
from adversarial_gym.edits.search import Search

BALLS = np.array([(200, 45, 40), (40, 70, 200)])
GROUNDS = np.array([(80, 135, 55), (190, 165, 125)])
PHOTOS_OF_A_CLASS = 3
DOWN, ACROSS = np.mgrid[:224, :224]


def draw(label, rng):
    down, across = DOWN - rng.integers(125, 140), ACROSS - rng.integers(104, 120)
    inside = (52 - np.hypot(down, across)).clip(0, 1)[..., None]
    ball = BALLS[label] * (1.15 - np.hypot(down + 20, across + 15) / 110)[..., None]
    top, left = rng.integers(280, size=2)
    texture = (data.grass(), data.gravel())[label][top : top + 224, left : left + 224, None]
    ground = GROUNDS[label] * (0.6 + 0.4 * texture / texture.mean())
    return (ground + inside * (ball - ground)).clip(0, 255).astype(np.uint8)


def nearest(pixels, colours):
    """A score for each class, by the colour's hue and saturation."""
    colour = pixels.mean((0, 1)) + 1
    return -np.linalg.norm(colour / colour.sum() - colours / colours.sum(1, keepdims=True), axis=1)


def background(photo):
    return nearest(photo[:60], GROUNDS)


def subject_colour(photo):
    return nearest(photo[112:152, 92:132], BALLS)


if __name__ == "__main__":
    out, rng = Path(sys.argv[1]), np.random.default_rng(0)
    for label in (0, 1):
        (folder := out / "photos" / str(label)).mkdir(parents=True, exist_ok=True)
        for number in range(PHOTOS_OF_A_CLASS):
            Image.fromarray(draw(label, rng)).save(folder / f"{number}.png")
    env = ag.ImageClassificationEnv(out / "photos")
    back_ends = choose_back_ends(None, None, None, "cpu")
    for toy in (background, subject_colour):
        results = edit_photos(env, Search(Classifier(toy), back_ends), out / toy.__name__)
        whole = results["summary"]["profile"][0]
        print(f"It reads the {toy.__name__}. The profile names: {whole['weakest']}")
        for strategy, row in whole["strategies"].items():
            print(f"  {strategy}: {row['fooled']} of {row['photos']}, {row['alone']:.0%} alone")
