"""Changes to a MuJoCo scene."""

import copy

import gymnasium as gym
import numpy as np
import pytest
from scene_toys import SIDE, SKY, Hidden, Maze, Native, Randomised, Rebuilt, Robot, mujoco, xml
from stable_baselines3.common.vec_env import DummyVecEnv

import adversarial_gym as ag
from adversarial_gym.spaces.layout import find_layout
from adversarial_gym.threats.natural.factors import FACTORS
from adversarial_gym.threats.natural.threat import Natural

SCENE = {name: each.ladders[0][-1] for name, each in FACTORS.items() if each.restyle}
del SCENE["floor_texture"]  # the toys' floors have none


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
    from dm_control import composer, mjcf  # once a renderer is chosen
    from dm_control.composer.observation.observable import MJCFCamera
    from shimmy import DmControlCompatibilityV0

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
