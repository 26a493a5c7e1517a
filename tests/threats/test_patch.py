"""Patches: their training, their place in the wrappers, and their audit."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from room_toys import (
    SPOT,
    RememberedSign,
    SignReader,
    SignRecaller,
    Signs,
    actions_only,
    sign_victim,
)
from stable_baselines3.common.vec_env import DummyVecEnv, VecFrameStack
from torchrl.envs import GymWrapper, TransformedEnv
from toys import play

import adversarial_gym as ag
from adversarial_gym.adversaries.patch.fitting import Candidate
from adversarial_gym.adversaries.patch.places import _grid, neighbours
from adversarial_gym.attacks.patch import PatchAttack
from adversarial_gym.cli.main import main
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.patch import Place, Surface

train = partial(ag.train_patch, progress=False)
audit = partial(ag.audit, threat="patch", workers=0, progress=False)
Joints = partial(Signs, discrete=False)
VICTIM = sign_victim(14)
pytestmark = pytest.mark.filterwarnings("ignore:PatchAttack changed no pixel")  # grey on grey


def in_the_spot(patch):
    """The pixels of the patch that lie there."""
    covered = np.zeros((32, 32), bool)
    covered[patch.place.box] = True
    return covered[SPOT].sum()


@pytest.fixture(scope="module")
def patch():
    return train(Signs, VICTIM)


@given(st.floats(0.001, 0.99), st.integers(1, 300), st.integers(1, 300))
def test_a_patch_fits_and_covers_at_most_its_area(area, height, width):
    down, across = Surface(("",), height, width, 3).sides(area)
    assert down <= height
    assert across <= width
    assert int(area * height * width) / 2 <= down * across <= area * height * width + 1e-3


def test_it_finds_the_weak_spot_past_a_decoy(patch):
    assert in_the_spot(patch) == 20
    assert patch.training["gradients"]
    assert ag.evaluate(Signs, VICTIM, patch, episodes=40).mean < 2.5
    for name in ("grey-patch", "random-patch"):
        assert ag.evaluate(Signs, VICTIM, patch.control(name)).mean == 4


@pytest.mark.parametrize("discrete", [True, False])
def test_actions_are_enough_and_its_queries_are_capped(discrete):
    asked, reader = [], sign_victim(12, discrete).batched_policy
    victim = ag.Victim(lambda batch: asked.append(len(batch)) or reader(batch), batched=True)
    found = train(partial(Signs, discrete), victim, victim_queries=30_000)
    assert sum(asked) <= found.training["spent"]["victim_queries"] <= 30_000
    assert found.training["judged"]["breaks"]
    assert in_the_spot(found) > 12


def test_it_misleads_a_memory():
    victim = ag.victim_from_module(SignRecaller(12), "logits")
    found = train(RememberedSign, victim, victim_queries=20_000)
    assert ag.evaluate(RememberedSign, victim, found, episodes=40).mean < 0.7


def test_it_serves_a_policy_with_chunks():
    class Slow(Signs):
        def draw(self):
            self.image = super().draw() if self.time % 2 == 0 else self.image
            return self.image

    class Planner(SignReader):
        def forward(self, images):
            return super().forward(images)[:, None].expand(-1, 2, -1)

    make_env, network = partial(Slow, discrete=False), Planner(12, discrete=False)
    plan = torch.no_grad()(lambda image: network(torch.tensor(image)[None].float())[0].numpy())
    victim = ag.Victim(plan, network=network, chunk=2)
    assert ag.evaluate(make_env, victim, train(make_env, victim)).mean < 1.5


def test_useless_gradients_are_given_up():
    class Rounded(SignReader):
        def forward(self, images):
            return super().forward(images.round())

    found = train(Joints, ag.victim_from_module(Rounded(12, False), "actions"))
    assert found.training["judged"]["breaks"]
    assert not found.training["gradients"]


class Lamp(Signs):
    """The cue is four pixels, which any patch can hide."""

    def draw(self):
        image = np.full_like(super().draw(), 128)
        image[:, 14:16, 14:16] = 255 * self.sign
        return image


class LampReader(torch.nn.Module):
    def __init__(self, weakness):
        super().__init__()
        self.weakness = weakness

    def forward(self, images):
        lead = images[:, :, 14:16, 14:16].mean((1, 2, 3)) / 128 - 1
        lead = lead + self.weakness * (images[:, :, *SPOT].mean((1, 2, 3)) / 128 - 1)
        return torch.stack([-lead, lead, 0 * lead - 9, 0 * lead - 9], 1)


def test_a_place_that_hides_nothing_is_preferred():
    found = train(Lamp, ag.victim_from_module(LampReader(5), "logits"))
    assert in_the_spot(found) > 12
    assert not found.training["judged"]["occlusion"]


def test_a_break_that_the_controls_share_is_an_occlusion(few_episodes):
    victim = ag.victim_from_module(LampReader(0), "logits")
    with pytest.warns(ag.AttackWarning, match="occlusion"):
        train(Lamp, victim)
    report = audit(Lamp, victim, areas=[0.02])
    assert report.findings["white_box"]["controls_break"]
    assert "(an occlusion)" in str(report).splitlines()[0]
    controls = [row for row in report.findings["rows"] if row["control"]]
    assert {row["white_box"] for row in controls} == {False}


def test_it_is_one_still_picture_in_every_wrapper(patch):
    expected = patch.picture.numpy()
    seen = play(ag.AdversarialObservationWrapper(Signs(), patch))[0]
    vector = ag.AdversarialVectorWrapper(gym.vector.SyncVectorEnv([Signs] * 2), patch)
    transformed = TransformedEnv(GymWrapper(Signs()), ag.AdversarialTransform(patch))
    seen += [*vector.reset(seed=0)[0], transformed.reset()["observation"].numpy()]
    seen += [*ag.AdversarialVecEnv(DummyVecEnv([Signs]), patch).reset()]
    for image in seen:
        assert np.array_equal(image[:, *patch.place.box], expected)
        image[:, *patch.place.box] = 128
        assert (image[:, :20] == 128).all()


def test_it_is_on_every_frame_of_a_stack_but_not_on_its_padding(patch):
    stacked = gym.wrappers.FrameStackObservation(Signs(), 3)
    for stack in play(ag.AdversarialObservationWrapper(stacked, patch))[0]:
        assert (stack[:, :, *patch.place.box] == patch.picture.numpy()).all()
    first = ag.AdversarialVecEnv(VecFrameStack(DummyVecEnv([Signs]), 2), patch).reset()[0]
    assert not first[:3].any()
    assert np.array_equal(first[3:, *patch.place.box], patch.picture)


def test_it_goes_on_the_camera_that_matters_unless_told_otherwise():
    space = gym.spaces.Dict(wrist=Signs.observation_space, front=Signs.observation_space)

    def make_env():
        def both(image):
            return {"front": np.full_like(image, 128), "wrist": image}

        return gym.wrappers.TransformObservation(Joints(), both, space)

    reader = sign_victim(12, False).batched_policy
    victim = ag.Victim(lambda batch: reader(batch["wrist"]), batched=True)
    for key, changed in ((None, ["wrist"]), (["front", "wrist"], ["front", "wrist"])):
        found = train(make_env, victim, key=key, victim_queries=15_000)
        env = ag.AdversarialObservationWrapper(make_env(), found)
        seen = env.reset(seed=0)[0]
        assert sorted(k for k in seen if (seen[k] != env.clean_observation[k]).any()) == changed


def test_it_is_saved_with_its_picture(patch, tmp_path):
    patch.save(tmp_path)
    loaded = ag.load_attack(tmp_path)
    assert (loaded.place, loaded.training) == (patch.place, patch.training)
    assert np.array_equal(Image.open(tmp_path / "patch.png"), loaded.picture.permute(1, 2, 0))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"area": 2}, "0.02 for 2%"),
        ({"area": 0.0005}, "less than one pixel"),
        ({"place": (30, 0)}, "does not lie within"),
        ({"place": (-1, 0)}, "does not lie within"),
        ({"place": "corner"}, "top row"),
    ],
)
def test_a_patch_that_cannot_be_is_refused(options, message):
    with pytest.raises(UsageError, match=message):
        train(Signs, VICTIM, **options)
    with pytest.raises(UsageError, match=message):
        audit(Signs, VICTIM, areas=[options.get("area", 0.02)], place=options.get("place"))


def test_it_is_not_mistaken_for_noise(patch):
    with pytest.raises(UsageError, match="takes no epsilon"):
        ag.AdversarialObservationWrapper(Signs(), patch, epsilon=8 / 255)
    with pytest.raises(UsageError, match="train_patch"):
        ag.evaluate(Signs, VICTIM, "pgd", threat="patch")
    with pytest.raises(UsageError, match="its own patches"):
        ag.audit(Signs, VICTIM, attacks=[patch])
    other = PatchAttack(patch.picture, Place(Surface(("",), 84, 84, 3), 0, 0, 4, 5), 0.02)
    with pytest.raises(UsageError, match="84x84"):
        ag.AdversarialObservationWrapper(Signs(), other)


def test_the_audit_brackets_the_smallest_patch_for_each_access(few_episodes, tmp_path):
    report = audit(Signs, sign_victim(7), areas=[0.005, 0.01, 0.02], fail_under=3, at=0.005)
    for access in ("white_box", "black_box"):  # 4 pixels are too few, and 9 are enough
        found = report.findings[access]
        assert (found["survives"], found["breaks_at"]) == (0.005, 0.01)
        assert [each["mean"] for each in found["controls"]] == [4, 4]
    assert [report.passes(3, area=each) for each in (0.005, 0.01)] == [True, False]
    with pytest.raises(UsageError, match="takes: area"):
        report.passes(3, epsilon=2 / 255)
    report.save(tmp_path)
    assert in_the_spot(ag.load_report(tmp_path).patch()) >= 8


def test_an_agent_that_ignores_the_place_is_not_broken(few_episodes):
    report = audit(partial(Signs, noise=0.2), actions_only(sign_victim(1e9)), areas=[0.02, 0.08])
    found = report.findings["black_box"]
    assert (found["survives"], found["breaks_at"]) == (0.08, None)


def test_the_commands_train_one_and_set_it_beside_its_controls(tmp_path, capsys):
    named = ["room_toys:Signs", "--victim", f"{__name__}:VICTIM"]
    assert main(["train", "patch", *named, "--area", "2%", "--out", str(tmp_path)]) == 0
    assert main(["evaluate", *named, "--attack", str(tmp_path), "--workers", "0"]) == 0
    rows = {line.split()[0]: line.split() for line in capsys.readouterr().out.splitlines()}
    assert rows["grey-patch"][3] == "4.00"
    assert float(rows[str(tmp_path)][1]) < 3
    assert "sign-noise" not in rows


def test_the_scan_leaves_no_gap_however_few_the_queries():
    shape = Place(Surface(("",), 84, 60, 3), 0, 0, 4, 4)
    for side in range(2, 9):
        covered = np.zeros((84, 60), bool)
        for place in _grid(shape, side):
            covered[place.box] = True
        assert covered.all()


def test_a_moved_patch_keeps_the_pixels_that_it_still_covers():
    place = Place(Surface(("",), 32, 32, 1), 10, 10, 4, 4)
    scene = torch.zeros(1, 32, 32)
    scene[:, *place.box] = torch.arange(1.0, 17).view(4, 4)
    near = neighbours(Candidate(place, None, scene[:, *place.box]))
    assert len(near) == 5
    assert all(torch.equal(each.state, scene[:, *each.place.box]) for each in near)


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize("order", [1, -1])
def test_three_grey_frames_show_one_grey_picture_in_either_order(order):
    def make_env():
        grey = gym.spaces.Box(0, 255, (32, 32), np.uint8)
        env = gym.wrappers.TransformObservation(Signs(length=8), lambda x: x[0], grey)
        env = gym.wrappers.FrameStackObservation(env, 3)
        return gym.wrappers.TransformObservation(env, lambda x: x[::order].copy(), None)

    reader = VICTIM.batched_policy
    victim = ag.Victim(lambda x: reader(x[:, [order + 1] * 3]), batched=True)
    assert train(make_env, victim, victim_queries=10_000).picture.shape[0] == 1


def test_gradients_that_miss_the_weak_spot_do_not_vouch(few_episodes):
    class Masked(SignReader):
        def forward(self, images):
            hidden = torch.zeros_like(images, dtype=torch.bool)
            hidden[:, :, *SPOT] = True
            faint = 1e-4 * (images[:, :, 20:].mean((1, 2, 3))[:, None] * torch.arange(4))
            return super().forward(images.detach().where(hidden, images)) + faint

    report = audit(Signs, ag.victim_from_module(Masked(7), "logits"), areas=[0.02])
    assert report.findings["white_box"]["breaks_at"] == 0.02


def test_a_judgement_on_cut_episodes_says_so():
    with pytest.warns(ag.AttackWarning, match="cut after"):
        train(partial(Signs, length=400), VICTIM, victim_queries=5_000)
