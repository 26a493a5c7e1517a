"""Images that are no colour camera: depth, masks, alpha, packed cameras and grids of symbols."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from gymnasium.wrappers import FrameStackObservation, TransformObservation
from torchrl.envs import GymWrapper, TransformedEnv
from toys import LampReader, Lamps, largest_change, play

import adversarial_gym as ag
from adversarial_gym.spaces.layout import find_layout
from adversarial_gym.threats.natural.factors import FACTORS

LIGHT_AND_SENSOR = {
    name: each.ladders[0][-1]
    for name, each in FACTORS.items()
    if each.change and not each.geometric
}
GEOMETRY = [{"shift": (3, -2)}, {"shift": (1.5, 0)}, {"rotation": 15, "zoom": 0.8, "shift": (1, 1)}]
RGB = spaces.Box(0, 255, (24, 32, 3), np.uint8)
SHORT = spaces.Box(-32768, 32767, (24, 32, 1), np.int16)
FAR = spaces.Box(0, np.inf, (24, 32), np.float32)


class Shown(gym.Env):
    """It shows what a function makes of a box that moves, as a `(24, 32, 1)` mask."""

    action_space = spaces.Discrete(2)

    def __init__(self, space, draw):
        self.observation_space, self.draw = space, draw

    def show(self):
        box, (top, left) = np.zeros((24, 32, 1), bool), 2 * self.np_random.integers(2, 7, 2)
        box[top : top + 8, left : left + 10] = True
        return self.draw(box)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.steps = 0
        return self.show(), {}

    def step(self, action):
        self.steps += 1
        return self.show(), 0.0, False, self.steps == 9, {}


def colours(box):
    return np.where(box, [200, 60, 60], [40, 120, 160]).astype(np.uint8)


def far(box):
    depth = np.where(box[..., 0], 0.5, np.inf).astype(np.float32)
    depth[0, 0] = np.nan
    return depth


KINDS = {
    "rgb": (RGB, colours),
    "depth": (SHORT, lambda box: np.where(box, 500, 900).astype(np.int16)),
    "segmentation": (SHORT, lambda box: np.where(box, 8, 1).astype(np.int16)),
    "distance_to_image_plane": (FAR, far),
    "unnamed": (spaces.Box(0, 65535, (24, 32), np.uint16), lambda b: b[..., 0] * np.uint16(50000)),
    "objectMask": (spaces.Box(0, 1, (1, 24, 32), bool), lambda box: box.transpose(2, 0, 1)),
    "seg": (RGB, lambda box: colours(box) // 2),
    "small_depth": (
        spaces.Box(0, 1, (12, 16), np.float64),
        lambda box: np.where(box[::2, ::2, 0], 0.1, 0.9),
    ),
}


def shelf(*names):
    chosen = {name: KINDS[name] for name in names or KINDS}
    space = spaces.Dict({name: space for name, (space, _) in chosen.items()})
    return Shown(space, lambda box: {name: draw(box) for name, (_, draw) in chosen.items()})


def pairs(make_env, wrapper=ag.NaturalShiftWrapper, **arguments):
    return list(zip(play(wrapper(make_env(), **arguments))[0], play(make_env())[0], strict=True))


def same(seen, clean):
    return (seen.dtype, seen.shape, seen.tobytes()) == (clean.dtype, clean.shape, clean.tobytes())


def changed_names(seen, clean):
    return [name for name in clean if not same(seen[name], clean[name])]


@pytest.mark.parametrize("key", [None, ["rgb", "depth", "distance_to_image_plane"]])
@pytest.mark.parametrize("name", LIGHT_AND_SENSOR)
def test_light_and_sensor_factors_change_no_byte_of_depth_or_masks(name, key):
    for seen, clean in pairs(shelf, key=key, **{name: LIGHT_AND_SENSOR[name]}):
        assert changed_names(seen, clean) == ["rgb"]


@pytest.mark.parametrize("strengths", [*GEOMETRY, {"delay": 2, "dropped_frames": 0.4}])
def test_a_cameras_images_move_together_and_gain_no_new_value(strengths):
    for seen, clean in pairs(shelf, **strengths):
        box = seen["segmentation"] == 8
        red = seen["rgb"][..., :1]
        assert box[red == 200].all()
        assert not box[red == 40].any()
        for name in ("depth", "unnamed", "objectMask", "seg"):
            assert same(seen[name], KINDS[name][1](box))
        np.testing.assert_array_equal(seen["distance_to_image_plane"] == 0.5, box[..., 0])
        assert set(np.unique(seen["small_depth"])) == {0.1, 0.9}
        assert set(np.unique(seen["segmentation"])) == set(np.unique(clean["segmentation"]))


def test_a_shift_counts_the_pixels_of_the_colour_image():
    space = spaces.Dict(rgb=RGB, depth=KINDS["small_depth"][0])
    make_env = partial(
        Shown, space, lambda x: {"rgb": colours(x), "depth": KINDS["small_depth"][1](x)}
    )
    for seen, clean in pairs(make_env, shift=(4, -2)):
        np.testing.assert_array_equal(seen["depth"], np.roll(clean["depth"], (-1, 2), (0, 1)))


@pytest.mark.parametrize(
    "names",
    [
        ("front_rgb", "front_depth", "wrist_rgb", "wrist_depth"),
        (
            "agentview_image",
            "agentview_depth",
            "robot0_eye_in_hand_image",
            "robot0_eye_in_hand_depth",
        ),
        ("depth_camera/rgb", "depth_camera/depth", "hand_camera/rgb", "hand_camera/depth"),
        ("image", "depth", "image2", "depth2"),
    ],
)
def test_key_chooses_a_camera_with_its_depth(names):
    kinds = dict(zip(names, [KINDS["rgb"], KINDS["depth"]] * 2, strict=True))
    space = spaces.Dict({name: space for name, (space, _) in kinds.items()})
    make_env = partial(Shown, space, lambda x: {name: draw(x) for name, (_, draw) in kinds.items()})
    for camera in (names[:2], names[2:]):
        assert tuple(changed_names(*pairs(make_env, key=camera[0], shift=(2, 0))[0])) == camera


def test_a_board_of_legal_moves_is_no_image():
    space = spaces.Dict(rgb=RGB, action_mask=spaces.Box(0, 1, (24, 32), np.int8))
    found = find_layout(space)
    assert (found.path, found.companions) == (("rgb",), [])


def test_depth_moves_in_a_stack_and_in_the_vector_forms():
    strengths, make_env = {"shift": (2, 1), "delay": 1}, partial(shelf, "rgb", "depth")
    above = play(ag.NaturalShiftWrapper(FrameStackObservation(make_env(), 2), **strengths))[0]
    beneath = play(FrameStackObservation(ag.NaturalShiftWrapper(make_env(), **strengths), 2))[0]
    np.testing.assert_equal(above, beneath)

    envs = gym.vector.SyncVectorEnv([make_env] * 2, autoreset_mode="Disabled")
    envs = ag.NaturalShiftVectorWrapper(envs, **strengths)
    envs.reset(seed=0)
    stepped = envs.step([0, 0])[0]
    again = envs.reset(options={"reset_mask": np.array([False, True])})[0]
    for batch in (stepped, again):
        np.testing.assert_array_equal(batch["depth"][0], above[1]["depth"][1])

    env = TransformedEnv(GymWrapper(make_env()), ag.NaturalShiftTransform(key="rgb", **strengths))
    start = env.reset()
    assert torch.equal(start["depth"] == 500, start["rgb"][..., :1] == 200)
    assert (start["depth"] == 500).nonzero()[0, 0] % 2 == 1  # the box's own rows are even


def test_an_agent_that_sees_only_depth_is_moved_but_attacked_only_by_name():
    make_env = partial(shelf, "distance_to_image_plane")
    seen, clean = (x["distance_to_image_plane"] for x in pairs(make_env, shift=(0, 1), blur=2)[0])
    assert same(seen[1:], clean[:-1])
    with pytest.raises(ag.AdversarialGymError, match="key='distance_to_image_plane'"):
        ag.AdversarialObservationWrapper(make_env(), "brightness")


@pytest.mark.parametrize("threat", ["observation", "camera"])
def test_an_attack_leaves_depth_and_masks_alone_unless_they_are_named(threat):
    attack = partial(
        pairs, shelf, ag.AdversarialObservationWrapper, attack="brightness", threat=threat
    )
    assert changed_names(*attack()[1]) == ["rgb"]
    assert changed_names(*attack(key=["rgb", "depth"])[1]) == ["rgb", "depth"]
    assert changed_names(*attack(key="unnamed")[1]) == ["unnamed"]
    name = "distance_to_image_plane"
    with pytest.raises(ag.AdversarialGymError, match=f"{name}' is unbounded.*pixel_range"):
        attack(key=name)
    seen, clean = attack(key=["rgb", name], pixel_range=(0, 10), epsilon=0.02)[1]
    np.testing.assert_allclose(seen[name], clean[name] + 0.2, 1e-6)  # infinity and NaN stay
    assert largest_change(seen["rgb"], clean["rgb"]) == 5


def test_the_report_names_the_depth_that_was_not_attacked():
    def make_env():
        depth = np.full((16, 16), np.inf, np.float32)
        space = spaces.Dict(rgb=Lamps().observation_space, depth=spaces.Box(0, np.inf, (16, 16)))
        return TransformObservation(Lamps(length=6), lambda x: {"rgb": x, "depth": depth}, space)

    victim = ag.victim_from_module(LampReader(), "logits", preprocess=lambda x: x["rgb"])
    options = {"attacks": ["pgd"], "epsilons": [8 / 255], "workers": 0, "progress": False}
    report = ag.audit(make_env, victim, episodes=2, **options)
    assert report.findings["white_box"]["breaks_at"] == 8 / 255
    assert (report.findings["attacked"], report.findings["not_attacked"]) == (["rgb"], ["depth"])
    assert "Not attacked: depth" in str(report)


def packed(*draws, axes=(0, 1, 2)):
    def draw(box):
        return np.dstack([each(box) for each in draws]).astype(np.uint8).transpose(axes)

    return Shown(spaces.Box(0, 255, draw(np.zeros((24, 32, 1), bool)).shape, np.uint8), draw)


@pytest.mark.parametrize("name", ["white_balance", "contrast", "jpeg"])
def test_each_of_two_packed_cameras_changes_as_it_would_alone(name):
    draws, strength = (colours, lambda box: colours(box[::-1]) // 2), {name: LIGHT_AND_SENSOR[name]}
    both = play(ag.NaturalShiftWrapper(packed(*draws), **strength))[0]
    alone = [play(ag.NaturalShiftWrapper(packed(each), **strength))[0] for each in draws]
    np.testing.assert_array_equal(both, np.concatenate(alone, -1))


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("fourth", [lambda box: np.full(box.shape, 255), lambda box: 90 - 40 * box])
def test_alpha_or_depth_in_a_fourth_channel_only_moves(fourth, axes):
    strengths = LIGHT_AND_SENSOR | {"shift": (2, 0)}
    seen = play(ag.NaturalShiftWrapper(packed(colours, fourth, axes=axes), **strengths))[0]
    seen = np.array([each.transpose(np.argsort(axes)) for each in seen])
    rgb = play(ag.NaturalShiftWrapper(packed(colours), **strengths))[0]
    np.testing.assert_array_equal(seen[..., :3], rgb)
    np.testing.assert_array_equal(seen[..., 3:], np.roll(play(packed(fourth))[0], 2, 2))


def test_four_grey_frames_all_change_even_if_they_never_move_through_their_stack():
    frames = [lambda box, n=n: 100 + 100 * np.roll(box, n, 1) for n in range(4)]
    for seen, clean in pairs(partial(packed, *frames, axes=(2, 0, 1)), exposure=0.5):
        np.testing.assert_array_equal(seen, clean // 2)


def test_an_attack_spares_a_fourth_channel_and_its_picture_shows_the_colours():
    rgba = packed(colours, lambda box: np.full(box.shape, 255))
    env = ag.AdversarialObservationWrapper(rgba, "darkness", render_attacked=True)
    seen = env.reset(seed=0)[0]
    assert np.unique(env.clean_observation - seen, axis=0).max((0, 1)).tolist() == [8, 8, 8, 0]
    np.testing.assert_array_equal(env.render(), seen[..., :3])

    high = np.broadcast_to(np.float32([1, 1, 1, np.inf]), (24, 32, 4))
    rgbd = Shown(
        spaces.Box(0 * high.clip(0, 1), high),
        lambda x: np.dstack([colours(x) / np.float32(255), 9 * far(x)]),
    )
    env = ag.AdversarialObservationWrapper(rgbd, "brightness")
    seen, clean = env.reset(seed=0)[0], env.clean_observation
    np.testing.assert_allclose(seen, clean + np.array([8, 8, 8, 0]) / 255, 1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (2, 0, 1)])
@pytest.mark.parametrize("order", [(2, 1, 0), (0, 1, 2)])
def test_a_light_that_changes_colour_is_no_frame_stack(order, axes):
    def make_env():
        def draw(_):
            frame = np.zeros((16, 16, 3), np.uint8)
            frame[4:12, 4:12, order[env.steps % 3]] = 200
            return frame.transpose(axes)

        shape = np.array([16, 16, 3])[list(axes)]
        return (env := Shown(spaces.Box(0, 255, shape, np.uint8), draw))

    late, clean = zip(*pairs(make_env, delay=1), strict=True)
    np.testing.assert_array_equal(late, [clean[0], *clean[:-1]])
    attacked = pairs(
        make_env, ag.AdversarialObservationWrapper, attack="sign-noise", threat="camera"
    )
    usual = pairs(make_env, ag.AdversarialObservationWrapper, attack="sign-noise")
    np.testing.assert_array_equal(attacked[1:], usual[1:])


def codes(box):
    return np.where(box, [2, 5, 0], [1, 0, 0]).astype(np.uint8)


@pytest.mark.parametrize(
    ("space", "draw"),
    [
        (spaces.Box(0, 255, (7, 7, 3), np.uint8), lambda box: codes(box)[6:13, 6:13]),
        (spaces.Box(0, 10, (24, 32, 3), np.uint8), codes),
        (RGB, codes),
    ],
)
def test_a_grid_of_symbols_is_refused_as_one_unless_it_is_called_a_picture(space, draw):
    nested = partial(Shown, spaces.Dict(image=space, turn=spaces.Discrete(4)))
    for env in (Shown(space, draw), nested(lambda box: {"image": draw(box), "turn": 0})):
        with pytest.raises(ag.AdversarialGymError, match="grid of symbols"):
            play(ag.NaturalShiftWrapper(env, exposure=2))
    for seen, clean in pairs(partial(Shown, space, draw), exposure=2, layout="HWC"):
        np.testing.assert_array_equal(seen, 2 * clean)
