"""The CC0 photos that scikit-image ships, and that show an ImageNet class."""

from importlib.resources import files
from pathlib import Path

_SAMPLES = {"chelsea.png": "tabby", "coffee.png": "espresso", "camera.png": "tripod"}


def write_samples(folder: Path) -> Path:
    """As class folders."""
    for name, label in _SAMPLES.items():
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / name).write_bytes((files("skimage") / "data" / name).read_bytes())
    return folder
