"""Distractors, and pictures on a MuJoCo scene's floor and sky."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from PIL import Image
from toys import play

import adversarial_gym as ag
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.natural.distractors import stands_out

GREEN = (0, 200, 0)


class Ball(gym.Env):
    """A faint ball in a large, plain room. Saying which half it is in earns 1."""

    observation_space = gym.spaces.Box(0, 255, (48, 48, 3), np.uint8)
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.draw(), {}

    def step(self, action):
        self.time += 1
        reward = float(action == (self.at[1] >= 24))
        return self.draw(), reward, False, self.time == 12, {}

    def draw(self):
        self.at = self.np_random.choice([4, 12, 18, 28, 36, 42], 2)
        image = np.full((48, 48, 3), 60, np.uint8)
        image[self.at[0] : self.at[0] + 3, self.at[1] : self.at[1] + 3] = 75
        return image


@pytest.fixture
def pictures(tmp_path):
    Image.new("RGB", (40, 30), GREEN).save(tmp_path / "LEAF.PNG")
    (tmp_path / "notes.txt").write_text("no picture")
    return tmp_path


def test_they_move_repeat_by_the_seed_and_never_cover_the_task():
    clean, first, again = (
        np.stack(play(ag.NaturalShiftWrapper(Ball(), distractors=count))[0]) for count in (0, 8, 8)
    )
    changed = (first != clean).any(3)
    assert np.array_equal(first, again)
    assert changed.mean((1, 2)).min() > 0.05
    assert (changed[0] != changed[-1]).any()
    assert not changed[clean[..., 0] == 75].any()


def test_they_are_cut_from_the_users_pictures(pictures):
    env = ag.NaturalShiftWrapper(Ball(), distractors=3, pictures=pictures)
    seen = env.reset(seed=0)[0]
    assert set(map(tuple, seen[(seen != env.clean_observation).any(2)].tolist())) == {GREEN}


def test_an_unreadable_picture_is_named_before_any_work(pictures):
    (pictures / "cut.jpg").write_bytes(b"\xff\xd8")
    with pytest.raises(UsageError, match=r"Cannot read .*cut\.jpg"):
        ag.audit(Ball, lambda _: 0, threat="natural", pictures=pictures)


def test_the_audit_finds_that_they_mislead(few_episodes):
    def brightest(image):
        return int(image.sum(2).max(0).argmax() >= 24)

    options = {"factors": ["distractors"], "workers": 0, "progress": False}
    report = ag.audit(Ball, brightest, threat="natural", **options)
    assert report.findings["factors"]["distractors"]["breaks_at"] in (1, 2)


@pytest.mark.parametrize(("name", "row"), [("sky_texture", 1), ("floor_texture", 68)])
def test_a_picture_is_blended_into_the_scene_and_taken_out_again(pictures, name, row):
    make_env = partial(ag.make_dmc, "cheetah", "run", render_quality="fast")
    env = ag.NaturalShiftWrapper(bare := make_env(), pictures=pictures, **{name: 1})
    clean = bare.reset(seed=0)[0]
    red, green, blue = env.reset(seed=0)[0][-3:, row].mean(1)
    assert green > 40 + max(red, blue)
    assert np.array_equal(bare.reset(seed=0)[0], clean)
    env.close()


def test_a_thing_stands_out_from_a_textured_background():
    frame = 0.2 + 0.4 * torch.rand(3, 48, 48, generator=torch.Generator().manual_seed(0))
    frame[:, 20:26, 20:26] = torch.tensor([1.0, 0, 0])[:, None, None]
    spared = stands_out(frame)
    assert spared[20:26, 20:26].all()
    assert spared.float().mean() < 0.3


def test_a_picture_that_would_change_nothing_is_refused(tmp_path):
    Image.new("RGBA", (8, 8)).save(tmp_path / "clear.png")
    with pytest.raises(UsageError, match="wholly transparent"):
        ag.NaturalShiftWrapper(Ball(), distractors=3, pictures=tmp_path)
