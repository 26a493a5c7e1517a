"""Changes to how a MuJoCo scene looks. None of the fields that they write enters the physics."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np
from scipy.spatial.transform import Rotation

from adversarial_gym.spaces.whole_games import layers

_PLANE, _SKYBOX = 0, 2  # mjGEOM_PLANE, mjTEXTURE_SKYBOX
_LAMPS = ("diffuse", "ambient", "specular")
_LOOKS = (
    *("geom_rgba", "mat_rgba", "tex_data", "cam_pos", "cam_pos0", "cam_poscom0", "cam_quat"),
    *("cam_mat0", *(f"light_{part}" for part in _LAMPS)),
)


class Scene:
    """Of a dm_control or a Gymnasium MuJoCo env."""

    def __init__(self, model: Any, upload: Callable[[int], None]) -> None:
        self._model, self._upload = model, upload
        self._originals: list[np.ndarray] = []

    @classmethod
    def of(cls, env: gym.Env) -> "Scene | None":
        """`None` if it has no such simulator."""
        base: Any = list(layers(env))[-1]
        if hasattr(physics := getattr(base, "physics", None), "contexts"):
            return cls(physics.model.ptr, partial(_upload_to_dm_control, physics))  # type: ignore[union-attr]
        if hasattr(base, "mujoco_renderer"):
            return cls(base.model, partial(_upload_to_gymnasium, base))
        return None

    def restyle(self, changes: Iterable[tuple[Callable[[Any, Any], None], Any]]) -> None:
        """Starting from the looks that it was found with."""
        model, arrays = self._model, [getattr(self._model, name) for name in _LOOKS]
        arrays += [getattr(model.vis.headlight, part) for part in _LAMPS]
        self._originals = self._originals or [each.copy() for each in arrays]
        sky = model.tex_data.copy()
        for array, original in zip(arrays, self._originals, strict=True):
            array[...] = original
        for change, strength in changes:
            change(model, strength)
        if not np.array_equal(sky, model.tex_data):
            for texture in np.flatnonzero(model.tex_type == _SKYBOX).tolist():
                self._upload(texture)

    def restore(self) -> None:
        """Back to the looks that it was found with."""
        self.restyle(())


def light(model: Any, gain: float) -> None:
    """Every lamp, and the camera's own."""
    for part in _LAMPS:
        getattr(model, f"light_{part}")[...] *= gain
        getattr(model.vis.headlight, part)[...] *= gain


def camera_offset(model: Any, metres: float) -> None:
    """A tracking camera reads the positions that end in 0."""
    model.cam_pos[...] += metres * _orientations(model).apply([1, 0, 0])
    for positions in (model.cam_pos0, model.cam_poscom0):
        positions += metres * model.cam_mat0.reshape(-1, 3, 3)[:, :, 0]


def camera_tilt(model: Any, degrees: float) -> None:
    """About each camera's own horizontal axis."""
    tilt = Rotation.from_euler("x", degrees, degrees=True)
    model.cam_quat[...] = (_orientations(model) * tilt).as_quat(scalar_first=True)
    model.cam_mat0[...] = (model.cam_mat0.reshape(-1, 3, 3) @ tilt.as_matrix()).reshape(-1, 9)


def floor_colour(model: Any, share: float) -> None:
    """Every plane."""
    _tint_geoms(model, model.geom_type == _PLANE, (1, 0.2, 0.2), share)


def body_colour(model: Any, share: float) -> None:
    """All that can move."""
    _tint_geoms(model, model.geom_bodyid > 0, (0.2, 0.8, 0.3), share)


def sky_colour(model: Any, share: float) -> None:
    """The skybox's texture."""
    for texture in np.flatnonzero(model.tex_type == _SKYBOX):
        count, channels = (
            model.tex_height[texture] * model.tex_width[texture],
            model.tex_nchannel[texture],
        )
        texels = model.tex_data[model.tex_adr[texture] :][: count * channels].reshape(count, -1)
        texels[:, :3] = (1 - share) * texels[:, :3] + share * np.array([230, 140, 60])


def _tint_geoms(model: Any, chosen: np.ndarray, colour: tuple[float, ...], share: float) -> None:
    has_material = model.geom_matid >= 0
    materials = np.unique(model.geom_matid[chosen & has_material])
    # A geom's own colour, unless it is MuJoCo's default grey, overrides its material's.
    own = chosen & ~(has_material & (model.geom_rgba[:, :3] == 0.5).all(1))
    for colours, rows in ((model.mat_rgba, materials), (model.geom_rgba, own)):
        colours[rows, :3] += share * (np.array(colour) - colours[rows, :3])


def _orientations(model: Any) -> Rotation:
    return Rotation.from_quat(model.cam_quat, scalar_first=True)


def _upload_to_dm_control(physics: Any, texture: int) -> None:
    import mujoco

    contexts = physics.contexts
    with contexts.gl.make_current() as context:
        context.call(mujoco.mjr_uploadTexture, physics.model.ptr, contexts.mujoco.ptr, texture)


def _upload_to_gymnasium(env: Any, texture: int) -> None:
    import mujoco

    if (viewer := env.mujoco_renderer.viewer) is not None:  # a later one reads the model itself
        viewer.make_context_current()
        mujoco.mjr_uploadTexture(env.model, viewer.con, texture)
