"""The names of ImageNet-1k's classes."""

from functools import cache

from adversarial_gym.core.errors import require_extra

IMAGENET_CLASSES = 1000
UNNAMED = "main subject"


def class_name(index: int, classes: int) -> str:
    """ImageNet's name, if a classifier has that many classes. Any other's are unknown."""
    return spellings()[index][2] if classes == IMAGENET_CLASSES else UNNAMED


@cache
def spellings() -> list[list[str]]:
    """For each class: its WordNet id, all its names together, then each alone."""
    require_extra("vision", "ImageNet's class names", "timm")
    from timm.data import ImageNetInfo

    info = ImageNetInfo()
    described = info.label_descriptions(as_dict=True)
    return [[wnid, described[wnid], *described[wnid].split(", ")] for wnid in info.label_names()]
