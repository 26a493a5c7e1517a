"""Changes to a MuJoCo scene, in envs that keep, rebuild and draw their models in different ways."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
from stable_baselines3.common.vec_env import DummyVecEnv

import adversarial_gym as ag
from adversarial_gym.envs.rendering import import_suite
from adversarial_gym.spaces.layout import find_layout
from adversarial_gym.threats.natural.factors import FACTORS
from adversarial_gym.threats.natural.threat import Natural

import_suite()  # it chooses a renderer
import mujoco  # noqa: E402
from dm_control import composer, mjcf  # noqa: E402
from dm_control.composer.observation.observable import MJCFCamera  # noqa: E402
from dm_control.mujoco import Physics  # noqa: E402
from gymnasium.envs.mujoco.mujoco_rendering import MujocoRenderer  # noqa: E402
from shimmy import DmControlCompatibilityV0  # noqa: E402

SCENE = {name: each.ladders[0][-1] for name, each in FACTORS.items() if each.restyle}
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


def first(env, **strengths):
    with ag.NaturalShiftWrapper(env, **strengths) as wrapped:
        return wrapped.reset(seed=0)[0]


def assert_alike(seen, expected):
    """The two are computed in different precisions, so a level or an edge's pixel may differ."""
    assert (np.abs(seen.astype(int) - expected) > 1).mean() < 0.005


COS, SIN = np.cos(np.radians(10)), np.sin(np.radians(10))


@pytest.mark.parametrize(
    ("strengths", "looks"),
    [
        ({"light": 0.5}, {"light": 0.5}),
        ({"camera_offset": 0.3}, {"pos": ".3 -2 .5"}),
        ({"camera_distance": 0.5}, {"pos": "0 -2.5 .5"}),
        ({"camera_tilt": 10}, {"axes": f"1 0 0 0 {-SIN} {COS}"}),
        ({"camera_roll": 10}, {"axes": f"{COS} 0 {-SIN} {SIN} 0 {COS}"}),
        ({"camera_fov": 15}, {"fovy": 60}),
        ({"floor_colour": 0.5}, {"floor": "1 .6 .6"}),
        ({"sky_colour": 1}, {"sky": SKY.replace(".2 .3 .8", ".902 .5491 .2353")}),
    ],
)
def test_a_factor_draws_what_a_model_built_that_way_does(strengths, looks):
    assert_alike(first(Robot(), **strengths), first(Robot(**looks)))


@pytest.mark.parametrize("kind", [Robot, Rebuilt, Randomised, Native, Maze])
def test_a_change_holds_from_each_first_frame_and_never_reaches_the_bare_env(kind):
    expected = first(Robot(light=0.5, pos=".3 -2 .5"), sky_colour=1)
    with kind() as env:
        usual = env.reset()[0]
        for _ in range(2):
            wrapped = ag.NaturalShiftWrapper(env, light=0.5, camera_offset=0.3, sky_colour=1)
            for seen in (wrapped.reset()[0], wrapped.step(0)[0], wrapped.reset()[0]):
                assert_alike(seen, expected)
            np.testing.assert_array_equal(env.reset()[0], usual)


def test_every_factor_shows_to_a_free_camera():
    with Maze(camera=None) as env:
        seen = [ag.NaturalShiftWrapper(env, **{k: x}).reset()[0] for k, x in SCENE.items()]
        assert len({each.tobytes() for each in (env.reset()[0], *seen)}) == len(SCENE) + 1


def test_a_composer_task_that_compiles_a_model_at_each_reset():
    class Room(composer.Entity):
        def _build(self):
            self.root = mjcf.from_xml_string(xml(sky=""))

        mjcf_model = property(lambda self: self.root)

    class Look(composer.NullTask):
        task_observables = property(lambda self: {"eye": eye})

    eye = MJCFCamera((room := Room()).root.find("camera", "front"), SIDE, SIDE)
    eye.enabled = True
    task = composer.Environment(Look(room), strip_singleton_obs_buffer_dim=True)
    with ag.NaturalShiftWrapper(DmControlCompatibilityV0(task), light=0.5) as env:
        seen = [env.reset(seed=0)[0]["eye"] for _ in range(2)]
    for each in seen:
        assert_alike(each, first(Robot(light=0.5, sky="")))


def test_the_physics_and_the_depth_stay_as_they_were():
    class Cheetah(gym.Wrapper):
        def step(self, action):
            seen, reward, *rest = self.env.step(action)
            return (
                seen,
                (reward, self.unwrapped.physics.render(32, 32, 0, depth=True).tobytes()),
                *rest,
            )

    def run(**strengths):
        wrapped = ag.NaturalShiftWrapper(env, **strengths)
        wrapped.reset(seed=0)
        return wrapped.step(np.full(6, 0.5, np.float32))[:2]

    with Cheetah(ag.make_dmc("cheetah", "run", size=32, render_quality="fast")) as env:
        clean, outcome = run()
        seen, same = run(**{k: x for k, x in SCENE.items() if not k.startswith("camera")})
        assert same == outcome
        assert not np.array_equal(seen, clean)
        assert run(**SCENE)[1][0] == outcome[0]


def test_vector_envs_in_this_process_change_too():
    expected = first(Robot(light=0.5))
    vector = ag.NaturalShiftVectorWrapper(gym.vector.SyncVectorEnv([Robot] * 2), light=0.5)
    venv = ag.NaturalShiftVecEnv(
        DummyVecEnv([Hidden] * 2), light=0.5, scene=lambda x: x.simulator()
    )
    batches = [vector.reset()[0], vector.step([0, 0])[0], venv.reset(), venv.step([0, 0])[0]]
    vector.close()
    venv.close()
    for seen in np.concatenate(batches):
        assert_alike(seen, expected)


def test_scene_names_a_model_that_is_not_found():
    expected = first(Robot(light=0.5))
    with Hidden() as env:
        with pytest.raises(ag.AdversarialGymError, match=r"no MuJoCo model.*scene="):
            ag.NaturalShiftWrapper(env, light=0.5)
        for scene in (env.simulator(), env.simulator().model.ptr, lambda env: env.simulator()):
            assert_alike(ag.NaturalShiftWrapper(env, light=0.5, scene=scene).reset()[0], expected)
        other = mujoco.MjModel.from_xml_string("<mujoco/>")
        for scene, message in ((3, "none in 3"), ("sim.model", "sim"), (other, "drew no frame")):
            with pytest.raises(ag.AdversarialGymError, match=message):
                ag.NaturalShiftWrapper(env, light=0.5, scene=scene).reset()
    assert_alike(first(Robot(), light=0.5, scene="_env.physics"), expected)


def test_a_change_that_no_camera_sees_is_an_error():
    for looks in ({"sky": ""}, {"axes": "1 0 0 0 1 0"}):  # no sky, and a camera that looks down
        with pytest.raises(ag.AdversarialGymError, match="sky_colour changed no pixel"):
            first(Robot(**looks), light=0.5, sky_colour=1)


def test_a_copy_of_an_env_in_a_changed_scene_is_in_the_usual_one():
    with Robot() as env:
        usual, threat = env.reset()[0], Natural(find_layout(env.observation_space))
        undo = threat.prepare(env, threat.check({"light": 0.5}))
        assert env.reset()[0].mean() < usual.mean()
        with copy.deepcopy(env) as other:
            np.testing.assert_array_equal(other.reset()[0], usual)
        undo()


@pytest.mark.parametrize("kind", [Robot, Maze])
def test_an_env_that_was_handed_over_draws_after_any_audit_what_it_did_before(kind):
    with kind() as env:
        usual, attributes = env.reset(seed=0)[0], set(vars(env))

        def policy(seen):
            return int(np.array_equal(seen, usual))

        def interrupted(seen):
            if not policy(seen):
                raise KeyboardInterrupt
            return 1

        options = {"workers": 0, "progress": False}
        factors = {name: [SCENE[name]] for name in ("sky_colour", "camera_roll")}
        report = ag.audit(lambda: env, policy, threat="natural", factors=factors, **options)
        assert {k: [x["breaks_at"]] for k, x in report.findings["factors"].items()} == factors
        np.testing.assert_array_equal(env.reset()[0], usual)
        agent = ag.Victim(interrupted, get_state=lambda: 0, set_state=lambda _: None)
        with pytest.raises(KeyboardInterrupt):
            ag.audit(lambda: env, agent, threat="natural", factors=factors, **options)
        np.testing.assert_array_equal(env.reset()[0], usual)
        assert set(vars(env)) == attributes
