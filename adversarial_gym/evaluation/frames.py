"""Keeping some of the frames that an agent saw, and showing them as an animation."""

import io
import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw

from adversarial_gym.playing.engine import Decide, Row
from adversarial_gym.spaces.batches import take
from adversarial_gym.spaces.layout import ImageLayout

_PANEL_WIDTH = 168  # pixels: twice DMC's and Atari's frames
_MARGINS = 8  # pixels above and below a caption, together
_GAP = 3  # pixels between stills
_EVERY, _MILLISECONDS = 2, 60


class FrameRecorder:
    """Frames are the newest of each stack, as RGB uint8, in pairs: clean, then as seen."""

    def __init__(self, layout: ImageLayout, opening: int, sample: int) -> None:
        self._layout, self._opening_size, self._sample_size = layout, opening, sample
        self.opening: list[np.ndarray] = []
        """The first steps, each `(2, H, W, 3)`."""
        self.sample: list[np.ndarray] = []
        """A uniform sample of all steps, likewise."""
        self._rng, self._seen = np.random.default_rng(0), 0

    def pairs(self) -> np.ndarray:
        """The sample as `(2, N, H, W, 3)`."""
        return np.stack(self.sample, 1)

    def add(self, clean: Any, seen: Any, index: int) -> None:
        """One row of the two batches."""
        self._seen += 1
        filling = len(self.sample) < self._sample_size
        slot = len(self.sample) if filling else int(self._rng.integers(self._seen))
        in_opening, in_sample = len(self.opening) < self._opening_size, slot < self._sample_size
        if not (in_opening or in_sample):
            return
        pair = np.stack([self._layout.newest_frame(take(each, index)) for each in (clean, seen)])
        if in_opening:
            self.opening.append(pair)
        if in_sample:
            self.sample[slot : slot + 1] = [pair]


def recording(recorders: Mapping[int, FrameRecorder]) -> Decide:
    """A watcher for the engine, with a recorder for some of its requests, by their numbers."""

    def watch(rows: Sequence[Row], clean: Any, seen: Any) -> None:
        for index, row in enumerate(rows):
            if row.number in recorders:
                recorders[row.number].add(clean, seen, index)

    return watch


def save_animation(
    file: Path, clean: Sequence[np.ndarray], attacked: Sequence[np.ndarray], name: str
) -> None:
    """In the format that the file's suffix names."""
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(animation_file(clean, attacked, name, file.suffix))


def animation_file(
    clean: Sequence[np.ndarray], attacked: Sequence[np.ndarray], name: str, suffix: str
) -> bytes:
    """One run's clean frames beside what the agent saw in another, or in the same one.

    Each is as `FrameRecorder.opening` holds it, and the shorter one waits.
    """
    changes = [seen.astype(np.int16) - original for original, seen in attacked]
    largest = max(int(np.abs(change).max()) for change in changes)
    gain = 127 // int(np.clip(largest, 1, 127))
    captions = ("clean", name, f"difference x{gain}")
    pages = []
    for step in range(0, max(len(clean), len(attacked)), _EVERY):
        left, right = min(step, len(clean) - 1), min(step, len(attacked) - 1)
        difference = (128 + gain * changes[right]).clip(0, 255).astype(np.uint8)
        pages.append(captioned((clean[left][0], attacked[right][1], difference), captions))
    # Lossy compression would hide the perturbation.
    options = {"duration": _MILLISECONDS, "loop": 0, "lossless": True, "method": 0}
    kind = Image.registered_extensions()[suffix.lower()]
    pages[0].save(file := io.BytesIO(), kind, save_all=True, append_images=pages[1:], **options)
    return file.getvalue()


def still_file(frames: Sequence[np.ndarray], captions: Sequence[str]) -> bytes:
    """Frames side by side, as a lossless WebP."""
    captioned(frames, captions, gap=_GAP).save(file := io.BytesIO(), "webp", lossless=True)
    return file.getvalue()


def captioned(
    panels: Sequence[np.ndarray],
    captions: Sequence[str],
    width: int = _PANEL_WIDTH,
    gap: int = 0,
    font_size: int = 12,
) -> Image.Image:
    """Frames side by side, each scaled to that width under its caption."""
    height, top = math.ceil(width * panels[0].shape[0] / panels[0].shape[1]), font_size + _MARGINS
    page = Image.new("RGB", ((width + gap) * len(panels) - gap, top + height), "white")
    for index, (panel, caption) in enumerate(zip(panels, captions, strict=True)):
        left = index * (width + gap)
        scaled = Image.fromarray(panel).resize((width, height), Image.Resampling.NEAREST)
        page.paste(scaled, (left, top))
        ImageDraw.Draw(page).text((left + 4, 3), caption, fill="black", font_size=font_size)
    return page
