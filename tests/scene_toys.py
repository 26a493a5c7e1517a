"""Small MuJoCo envs that keep, rebuild and draw their models as robot libraries do."""

from types import SimpleNamespace

import gymnasium as gym
import numpy as np

from adversarial_gym.envs.rendering import import_suite

import_suite()  # it chooses a renderer
import mujoco  # noqa: E402
from dm_control.mujoco import Physics  # noqa: E402
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer  # noqa: E402

SIDE = 32
SKY = '<texture type="skybox" builtin="flat" rgb1=".2 .3 .8" rgb2=".2 .3 .8" width="8" height="8"/>'


def xml(pos="0 -2 .5", axes="1 0 0 0 0 1", fovy=45, light=1, sky=SKY, floor="1 1 1"):
    """A ball on a floor, before a camera that looks along y."""
    lamp = f'diffuse="{light / 2} {light / 2} {light / 2}" specular="0 0 0"'
    return f"""<mujoco><asset>{sky}</asset>
      <visual><global offwidth="{SIDE}" offheight="{SIDE}"/><quality shadowsize="0" offsamples="0"/>
        <headlight {lamp} ambient="0 0 0"/></visual>
      <worldbody><light pos="0 0 3" {lamp}/><geom type="plane" size="3 3 1" rgba="{floor} 1"/>
        <camera name="front" pos="{pos}" xyaxes="{axes}" fovy="{fovy}"/>
        <body pos=".3 0 .6"><freejoint/><geom size=".25" rgba=".9 .9 .1 1"/></body>
      </worldbody></mujoco>"""


class Robot(gym.Env):
    """It holds dm_control's physics two objects deep, as gym-aloha does."""

    observation_space = gym.spaces.Box(0, 255, (SIDE, SIDE, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, **looks):
        self._env = SimpleNamespace(physics=Physics.from_xml_string(xml(**looks)))

    def draw(self):
        return self._env.physics.render(SIDE, SIDE, camera_id=0).copy()

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.draw(), {}

    def step(self, action):
        self.steps += 1
        return self.draw(), float(action), False, self.steps == 2, {}

    def close(self):
        self._env.physics.free()


class Rebuilt(Robot):
    def reset(self, **options):
        self.close()
        self.__init__()
        return super().reset(**options)


class Randomised(Robot):
    """Each reset writes the lamps and the camera's place."""

    def reset(self, **options):
        model = self._env.physics.model
        model.light_diffuse[:], model.cam_pos[:] = 0.5, (0, -2, 0.5)
        self._env.physics.forward()
        return super().reset(**options)


class Native(Robot):
    """With MuJoCo's own renderer."""

    def __init__(self):
        self.model = mujoco.MjModel.from_xml_string(xml())
        self.data, self.renderer = (
            mujoco.MjData(self.model),
            mujoco.Renderer(self.model, SIDE, SIDE),
        )
        mujoco.mj_forward(self.model, self.data)

    def draw(self):
        self.renderer.update_scene(self.data, "front")
        return self.renderer.render()

    def close(self):
        self.renderer.close()


class Maze(Robot):
    """Gymnasium's renderer in an inner env, as in Gymnasium-Robotics, whose cameras are free."""

    def __init__(self, camera="front"):
        model = mujoco.MjModel.from_xml_string(xml())
        mujoco.mj_forward(model, data := mujoco.MjData(model))
        view = {"distance": 3, "elevation": -10}
        renderer = MujocoRenderer(model, data, view, SIDE, SIDE, camera_name=camera)
        self.point_env = SimpleNamespace(mujoco_renderer=renderer)

    def draw(self):
        return self.point_env.mujoco_renderer.render("rgb_array").copy()

    def close(self):
        self.point_env.mujoco_renderer.viewer.con.free()
        self.point_env.mujoco_renderer.close()


class Hidden(Robot):
    """Only a closure holds its physics."""

    def __init__(self):
        physics = Physics.from_xml_string(xml())
        self.simulator, self.close = lambda: physics, physics.free

    def draw(self):
        return self.simulator().render(SIDE, SIDE, camera_id=0).copy()
