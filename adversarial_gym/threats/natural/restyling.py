"""Changing what MuJoCo draws during one env's calls.

A reset may compile or randomise a model, and draws its first frame before it returns. So a change
is made to each drawing, between MuJoCo's `mjv_updateScene` and `mjr_render`. Both are wrapped once
for the process, and do what they always did outside a `Restyling`.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial, wraps
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from PIL import Image

from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.natural.looks import Blend, Drawing
from adversarial_gym.threats.natural.scene import Scene

_CALLS = ("reset", "step", "render")


class Restyling:
    """Changes to the scene of one env, each a function of `looks` and a strength, by its name."""

    def __init__(self, scene: Scene, changes: Mapping[str, tuple[Any, Any]]) -> None:
        self.scene, self.changes = scene, changes
        self.unseen = list(changes)
        """Those that have changed no pixel yet. Until they do, each frame is drawn once more."""
        self.drawn = self.camera_turns = False
        self.episode = object()
        """Replace it at a reset, which may upload textures of its own over the blended ones."""

    @contextmanager
    def applied(self) -> Iterator[None]:
        """Change whatever is drawn inside it."""
        _wrap_mujoco()
        outer = _active.get()  # an env's step may call its own render
        token = _active.set(outer if self in outer else (*outer, self))
        try:
            yield
        finally:
            _active.reset(token)

    def attach(self, env: Any) -> Callable[[], None]:
        """Apply it to the env's own calls, until the function that this returns is called."""
        own = {name: vars(env)[name] for name in _CALLS if name in vars(env)}
        for name in _CALLS:
            vars(env)[name] = _Call(self, getattr(env, name))

        def detach() -> None:
            for name in _CALLS:
                del vars(env)[name]
            vars(env).update(own)

        return detach

    def require_effect(self, episode_over: bool) -> None:
        """A camera that turns has until the episode's end to see a change."""
        if not self.unseen or (self.camera_turns and not episode_over):
            return
        reason = (
            "its cameras see nothing that this factor changes"
            if self.drawn
            else "it drew no frame of its MuJoCo model, or of the one that scene= names"
        )
        raise UsageError(f"{self.unseen[0]} changed no pixel of this env: {reason}.")


class _Call:
    """An env's method under a restyling. A copy of the env, as for a worker, gets the plain one."""

    def __init__(self, restyling: Restyling, method: Callable[..., Any]) -> None:
        self._restyling, self._method = restyling, method

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        with self._restyling.applied():
            return self._method(*arguments, **options)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial, (self._method,)


class _Pending(NamedTuple):
    model: Any
    restylings: list[Restyling]
    """Those that are still to be made. A second drawing of one update finds them done."""
    episodes: list[object]
    blends: tuple[Blend, ...] = ()


_active: ContextVar[tuple[Restyling, ...]] = ContextVar("restylings", default=())
# By the `MjvScene`, since dm_control may draw it on another thread.
_pending: WeakKeyDictionary[Any, _Pending] = WeakKeyDictionary()
# Each `MjrContext` whose textures are blended, with the drawing that they were blended for.
_blended: WeakKeyDictionary[Any, _Pending] = WeakKeyDictionary()


@cache
def _wrap_mujoco() -> None:
    import mujoco

    update, render = mujoco.mjv_updateScene, mujoco.mjr_render
    mujoco.mjv_updateScene = wraps(update)(partial(_update, update))
    mujoco.mjr_render = wraps(render)(partial(_render, render))


def _update(
    update: Any, m: Any, d: Any, opt: Any, pert: Any, cam: Any, catmask: Any, scn: Any
) -> None:
    """The arguments have MuJoCo's names, which callers may use."""
    update(m, d, opt, pert, cam, catmask, scn)
    _pending.pop(scn, None)
    if restylings := [each for each in _active.get() if each.scene.includes(m)]:
        _pending[scn] = _Pending(m, restylings, [each.episode for each in restylings])
        index = cam.fixedcamid
        turns = index >= 0 and m.cam_bodyid[index] > 0 and m.cam_mode[index] == 0
        for each in restylings:
            each.camera_turns |= bool(turns)


def _render(render: Any, viewport: Any, scn: Any, con: Any) -> None:
    pending = _pending.get(scn, _Pending(None, [], []))
    drawing = Drawing(pending.model, scn, pending.blends)

    def draw() -> None:
        _show_blends(con, pending._replace(restylings=[], blends=drawing.blends))
        render(viewport, scn, con)

    def pixels() -> np.ndarray:
        import mujoco

        draw()
        frame = np.zeros((viewport.height, viewport.width, 3), np.uint8)
        mujoco.mjr_readPixels(frame, None, viewport, con)
        return frame

    for restyling in pending.restylings:
        restyling.drawn = True
        for name, (change, strength) in restyling.changes.items():
            before = pixels() if name in restyling.unseen else None
            change(drawing, strength)
            if before is not None and not np.array_equal(before, pixels()):
                restyling.unseen.remove(name)
    if pending.restylings:
        _pending[scn] = pending._replace(restylings=[], blends=drawing.blends)
    draw()


def _show_blends(context: Any, wanted: _Pending) -> None:
    """An upload is slow, so it stays until a drawing needs other textures."""
    shown = _blended.get(context, wanted._replace(blends=()))
    before, after = ([each.key for each in x.blends] for x in (shown, wanted))
    if before == after and (not after or shown.episodes == wanted.episodes):
        return
    model = wanted.model if after else shown.model
    for texture in {each.texture for each in (*shown.blends, *wanted.blends)}:
        if texture < model.ntex:  # a reset may have compiled another model
            _upload(model, context, texture, [x for x in wanted.blends if x.texture == texture])
    if after:
        _blended[context] = wanted
    else:
        del _blended[context]


def _upload(model: Any, context: Any, texture: int, blends: Sequence[Blend]) -> None:
    """The model's own texels are put back at once."""
    import mujoco

    height, width = int(model.tex_height[texture]), int(model.tex_width[texture])
    shape = height, width, model.tex_nchannel[texture]
    texels = model.tex_data[model.tex_adr[texture] :][: np.prod(shape)].reshape(shape)[..., :3]
    original, sides = texels.copy(), 6 if height == 6 * width else 1  # of a cube
    try:
        for _, share, picture in blends:
            side = np.asarray(Image.fromarray(picture[..., :3]).resize((width, height // sides)))
            tiled = np.tile(side[..., : texels.shape[2]], (sides, 1, 1))
            texels[...] = np.float32(1 - share) * texels + np.float32(share) * tiled
        mujoco.mjr_uploadTexture(model, context, texture)
    finally:
        texels[...] = original
