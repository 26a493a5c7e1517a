"""Changes to how a MuJoCo scene looks. They alter one drawing, and never the model."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import scipy

from adversarial_gym.threats.natural.pictures import PATTERN

_PLANE, _GEOM = 0, 5  # mjGEOM_PLANE, mjOBJ_GEOM
_SKYBOX, _RGB = 2, 1  # mjTEXTURE_SKYBOX, mjTEXROLE_RGB
_ORANGE = np.array([[[230, 140, 60]]], np.uint8)
_FIELDS_OF_VIEW = (1, 170)  # degrees


@dataclass
class Drawing:
    """What MuJoCo is about to draw."""

    model: Any
    scene: Any
    """The `MjvScene`, which is filled anew for each frame."""
    blends: tuple["Blend", ...] = ()
    """For the textures, which lie in the OpenGL context."""


class Blend(NamedTuple):
    """A texture, taken a share of the way to a picture."""

    texture: int
    share: float
    picture: np.ndarray

    @property
    def key(self) -> tuple[int, float, int]:
        """Equal for equal blends."""
        return self.texture, self.share, id(self.picture)


def light(drawing: Drawing, gain: float) -> None:
    """Every lamp, and the camera's own."""
    for lamp in drawing.scene.lights[: drawing.scene.nlight]:
        for part in (lamp.diffuse, lamp.ambient, lamp.specular):
            part *= gain


def camera_offset(drawing: Drawing, metres: float) -> None:
    """To the camera's own right."""
    _move(drawing.scene, shift=(metres, 0, 0))


def camera_distance(drawing: Drawing, metres: float) -> None:
    """Backwards, along its line of sight."""
    _move(drawing.scene, shift=(0, 0, metres))


def camera_tilt(drawing: Drawing, degrees: float) -> None:
    """About its own horizontal axis."""
    _move(drawing.scene, turn=(degrees, 0, 0))


def camera_roll(drawing: Drawing, degrees: float) -> None:
    """Clockwise as seen from behind it, so that the picture turns the other way."""
    _move(drawing.scene, turn=(0, 0, -degrees))


def camera_fov(drawing: Drawing, degrees: float) -> None:
    """Added to the vertical field of view. An orthographic camera has none."""
    for eye in drawing.scene.camera:
        if not getattr(eye, "orthographic", False):
            slope = (eye.frustum_top - eye.frustum_bottom) / 2 / eye.frustum_near
            wider = np.clip(2 * math.degrees(math.atan(slope)) + degrees, *_FIELDS_OF_VIEW)
            scale = math.tan(math.radians(wider) / 2) / slope
            for side in ("frustum_top", "frustum_bottom", "frustum_center", "frustum_width"):
                setattr(eye, side, scale * getattr(eye, side))


def floor_colour(drawing: Drawing, share: float) -> None:
    """Every plane."""
    _tint(drawing.scene, drawing.model.geom_type == _PLANE, (1, 0.2, 0.2), share)


def body_colour(drawing: Drawing, share: float) -> None:
    """All that is no part of the world's own body."""
    _tint(drawing.scene, drawing.model.geom_bodyid > 0, (0.2, 0.8, 0.3), share)


def sky_colour(drawing: Drawing, share: float) -> None:
    """The skybox's texture."""
    sky_texture(drawing, share, _ORANGE)


def sky_texture(drawing: Drawing, share: float, picture: np.ndarray = PATTERN) -> None:
    """Each side of the skybox."""
    _blend(drawing, np.flatnonzero(drawing.model.tex_type == _SKYBOX), share, picture)


def floor_texture(drawing: Drawing, share: float, picture: np.ndarray = PATTERN) -> None:
    """That of every plane that has one."""
    materials = drawing.model.geom_matid[drawing.model.geom_type == _PLANE]
    textures = drawing.model.mat_texid[materials[materials >= 0], _RGB]
    _blend(drawing, np.unique(textures[textures >= 0]), share, picture)


def _blend(drawing: Drawing, textures: np.ndarray, share: float, picture: np.ndarray) -> None:
    drawing.blends += tuple(Blend(each, share, picture) for each in textures.tolist())


def _move(scene: Any, shift: Any = (0, 0, 0), turn: Any = (0, 0, 0)) -> None:
    """Along and about the camera's axes, which point right, up and back. Its lamp goes with it."""
    left, right = scene.camera  # MuJoCo draws from between these two eyes
    centre = (left.pos + right.pos) / 2
    axes = np.stack([np.cross(left.forward, left.up), left.up, -left.forward], 1)
    rotation = scipy.spatial.transform.Rotation.from_rotvec(axes @ turn, degrees=True).as_matrix()
    lamps = [each for each in scene.lights[: scene.nlight] if each.headlight]
    for part in (left, right, *lamps):
        part.pos[:] = centre + axes @ shift + rotation @ (part.pos - centre)
    for way in (left.forward, left.up, right.forward, right.up, *(each.dir for each in lamps)):
        way[:] = rotation @ way


def _tint(scene: Any, chosen: np.ndarray, colour: tuple[float, ...], share: float) -> None:
    for geom in scene.geoms[: scene.ngeom]:
        if geom.objtype == _GEOM and chosen[geom.objid]:
            geom.rgba[:3] += share * (colour - geom.rgba[:3])
