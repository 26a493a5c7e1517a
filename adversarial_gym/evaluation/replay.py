"""A film of one seed played twice: unchanged, and under a condition."""

import io
from collections.abc import Sequence
from typing import Any

import numpy as np

from adversarial_gym.evaluation.frames import captioned
from adversarial_gym.playing.conditions import CLEAN
from adversarial_gym.playing.engine import Engine, Request, Row
from adversarial_gym.playing.outcomes import Episode
from adversarial_gym.spaces.batches import take

_MOST_PAGES = 96
_PANEL_WIDTH = 336  # pixels: four times DMC's and Atari's frames
_FONT_SIZE = 16
_GAP = 8
_SHORTEST_PAGE, _LONGEST_PAGE, _WHOLE_FILM = 80, 500, 8_000  # milliseconds


def side_by_side(engine: Engine, request: Request) -> tuple[bytes, list[Episode]]:
    """An animated WebP of what the agent saw in each, over their whole length, and the two."""
    layout, stride = engine.testbed.image(engine.envs), 1
    frames: list[dict[int, np.ndarray]] = [{}, {}]
    last: list[Any] = [None, None]

    def watch(rows: Sequence[Row], _: Any, seen: Any) -> None:
        nonlocal stride
        for index, row in enumerate(rows):
            last[row.number] = np.array(layout.newest_frame(take(seen, index)))
            if (step := row.history.step) >= stride * _MOST_PAGES:
                stride *= 2
                frames[:] = [{k: x for k, x in each.items() if k % stride == 0} for each in frames]
            if step % stride == 0:
                frames[row.number][step] = last[row.number]

    episodes = engine.play([request._replace(condition=CLEAN), request], watch)
    length = max(each.length for each in episodes)
    pages = []
    for step in (*range(0, length, stride), length):
        panels = [own.get(step, end) for own, end in zip(frames, last, strict=True)]
        captions = _caption("Unchanged", episodes[0], step), _caption("Changed", episodes[1], step)
        pages.append(captioned(panels, captions, _PANEL_WIDTH, _GAP, _FONT_SIZE))
    duration = int(np.clip(_WHOLE_FILM / len(pages), _SHORTEST_PAGE, _LONGEST_PAGE))
    # It begins at the end, which shows the failure where only the first page is shown.
    options: Any = {"duration": [4 * _LONGEST_PAGE, *[duration] * (len(pages) - 1)], "loop": 0}
    pages[-1].save(file := io.BytesIO(), "webp", save_all=True, append_images=pages[:-1], **options)
    return file.getvalue(), episodes


def _caption(name: str, episode: Episode, step: int) -> str:
    caption = f"{name}: step {min(step, episode.length)}, return {sum(episode.rewards[:step]):z.3g}"
    if step < episode.length or episode.success is None or episode.cut:
        return caption
    return f"{caption}, {'success' if episode.success else 'failure'}"
