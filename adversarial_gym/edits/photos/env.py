"""Labelled photos as a Gymnasium env, and three samples for it."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from adversarial_gym.edits.photos.labels import readable_name, resolve_labels
from adversarial_gym.edits.photos.listing import list_photos
from adversarial_gym.runtime.arguments import require_count
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.photos import UnreadablePhotoError, read_photo

SIZES = 16, 4096
_SAMPLE_SIZE = 448  # half of such a photo still fills a frame of the usual size
_WORD = re.compile(r"[^\W\d]{2}")  # which neither an index nor a WordNet id has
_SAMPLES = {"chelsea.png": "tabby", "coffee.png": "espresso", "camera.png": "tripod"}


class ImageClassificationEnv(gym.Env[np.ndarray, Any]):
    """Each episode shows one photo, and pays 1 if the action is its class.

    `reset()` moves to the next photo, and wraps round. A seed returns to the first, and
    `options={"index": i}` goes to any. `info` has `label`, `file`, `index` and `class_name`.

    Args:
        source: A CSV file with the columns `file,label`, or a folder of class folders.
        size: The side of the square that each photo is scaled and cropped to.
        classes: The classifier's class names, in its order, if they are not ImageNet's.
    """

    metadata: dict[str, Any] = {"render_modes": ["rgb_array"], "render_fps": 1}  # noqa: RUF012

    def __init__(
        self,
        source: str | os.PathLike[str],
        *,
        size: int = 224,
        classes: Sequence[str] | None = None,
        render_mode: str | None = None,
    ) -> None:
        require_count(*SIZES, size=size)
        listing = list_photos(source := Path(source))
        self._home, self._files = source if source.is_dir() else source.parent, list(listing)
        self._written, self._classes = list(listing.values()), classes
        self._read_labels(classes)
        self._size, self._index = size, -1
        self._photo: np.ndarray | None = None
        self.observation_space = gym.spaces.Box(0, 255, (size, size, 3), np.uint8)
        self.render_mode = render_mode

    def use_classes(self, classes: Sequence[str]) -> None:
        """Take a classifier's own names, unless `classes=` was given."""
        if not self._classes:
            self._read_labels(classes)

    def _read_labels(self, classes: Sequence[str] | None) -> None:
        indices, count, guessed = resolve_labels(set(self._written), classes)
        self._labels = [indices[label] for label in self._written]
        named = {index: text for text, index in indices.items() if _WORD.search(text)}
        self.class_names = dict(enumerate(classes)) if classes else named
        self.action_space = gym.spaces.Discrete(count)
        self.assumed_classes = count if guessed else None
        """How many the classifier must have, if names were numbered without its own."""

    @property
    def num_photos(self) -> int:
        """Unreadable ones included."""
        return len(self._files)

    def describe(self, index: int) -> dict[str, Any]:
        """A photo's `info`. `class_name` is empty where the labels give none."""
        file, label = Path(os.path.relpath(self._files[index], self._home)), self._labels[index]
        name = readable_name(self.class_names.get(label, "")).replace("_", " ")
        return {"label": label, "file": file.as_posix(), "index": index, "class_name": name}

    def read(self, index: int, size: int) -> np.ndarray:
        """A photo at any size. The env does not move."""
        return read_photo(self._files[index], size)

    def sample(self, count: int) -> Iterator[np.ndarray]:
        """Up to so many photos, evenly spread and with detail to spare. The env does not move."""
        for file in self._files[:: -(-self.num_photos // count)]:
            with suppress(UnreadablePhotoError):
                yield read_photo(file, max(self._size, _SAMPLE_SIZE))

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[np.ndarray, dict[str, Any]]:
        super().reset(seed=seed)
        if (index := (options or {}).get("index")) is not None:
            require_count(0, self.num_photos - 1, index=index)
            return self._show(int(index))
        first = self._index + 1 if seed is None else 0
        for index in range(first, first + self.num_photos):
            try:
                return self._show(index % self.num_photos)
            except UnreadablePhotoError as error:
                warnings.warn(f"{error} It is skipped.", stacklevel=2)
        raise UsageError(f"None of the {self.num_photos} photos can be read.")

    def step(self, action: Any) -> tuple[np.ndarray, float, bool, bool, dict[str, Any]]:
        if self._photo is None:
            raise gym.error.ResetNeeded("Call reset() first.")
        reward = float(int(action) == self._labels[self._index])
        return self._photo.copy(), reward, True, False, self.describe(self._index)

    def render(self) -> Any:
        return self._photo.copy() if self.render_mode and self._photo is not None else None

    def _show(self, index: int) -> tuple[np.ndarray, dict[str, Any]]:
        self._photo, self._index = read_photo(self._files[index], self._size), index
        return self._photo.copy(), self.describe(index)


def write_samples(folder: Path) -> Path:
    """As class folders."""
    for name, label in _SAMPLES.items():
        (folder / label).mkdir(parents=True, exist_ok=True)
        (folder / label / name).write_bytes((files("skimage") / "data" / name).read_bytes())
    return folder
