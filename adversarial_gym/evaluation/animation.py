"""The clean | attacked | magnified-difference animation."""

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

_PANEL_WIDTH, _CAPTION_HEIGHT = 168, 20
_EVERY, _MILLISECONDS = 2, 60


def save_animation(
    file: Path, clean: Sequence[np.ndarray], attacked: Sequence[np.ndarray], name: str
) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(animation_file(clean, attacked, name, file.suffix))


def animation_file(
    clean: Sequence[np.ndarray], attacked: Sequence[np.ndarray], name: str, suffix: str
) -> bytes:
    """Two runs from one seed, as `FrameRecorder.opening` holds them. The shorter one waits."""
    changes = [seen.astype(np.int16) - original for original, seen in attacked]
    largest = max(int(np.abs(change).max()) for change in changes)
    gain = 127 // int(np.clip(largest, 1, 127))
    captions = ("clean", name, f"difference x{gain}")
    pages = []
    for step in range(0, max(len(clean), len(attacked)), _EVERY):
        left, right = min(step, len(clean) - 1), min(step, len(attacked) - 1)
        difference = (128 + gain * changes[right]).clip(0, 255).astype(np.uint8)
        pages.append(_page((clean[left][1], attacked[right][1], difference), captions))
    # Lossy compression would hide the perturbation.
    options = {"duration": _MILLISECONDS, "loop": 0, "lossless": True, "method": 0}
    kind = Image.registered_extensions()[suffix.lower()]
    pages[0].save(file := io.BytesIO(), kind, save_all=True, append_images=pages[1:], **options)
    return file.getvalue()


def _page(panels: Sequence[np.ndarray], captions: Sequence[str]) -> Image.Image:
    height = round(_PANEL_WIDTH * panels[0].shape[0] / panels[0].shape[1])
    page = Image.new("RGB", (_PANEL_WIDTH * len(panels), _CAPTION_HEIGHT + height), "white")
    for index, (panel, caption) in enumerate(zip(panels, captions, strict=True)):
        left = index * _PANEL_WIDTH
        scaled = Image.fromarray(panel).resize((_PANEL_WIDTH, height), Image.Resampling.NEAREST)
        page.paste(scaled, (left, _CAPTION_HEIGHT))
        ImageDraw.Draw(page).text((left + 4, 3), caption, fill="black", font_size=12)
    return page
