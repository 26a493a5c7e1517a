"""Depth and `scene=` in audits and in hardening."""

from functools import partial

import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TransformObservation
from scene_toys import Hidden, Robot
from toys import Lamps

import adversarial_gym as ag

QUIET = {"workers": 0, "progress": False}
BRIEF = {"env_steps": 200, "samples_per_step": 4, "episodes": 2, "network": "shallow", **QUIET}


def test_scene_reaches_an_audit_and_a_factor_that_shows_nothing_is_an_error():
    with Hidden() as env:
        usual = env.reset()[0].mean()
    audit = partial(ag.audit, policy=lambda seen: int(seen.mean() == usual), **QUIET)
    options = {"threat": "natural", "factors": {"light": 0.5}, "batch": 2}
    report = audit(Hidden, scene=lambda env: env.simulator(), **options)
    assert report.findings["factors"]["light"]["breaks_at"] == 0.5
    with pytest.raises(ag.AdversarialGymError, match="scene= is for"):
        audit(Robot, scene="_env.physics", batch=1)
    options["factors"] = ["sky_colour"]
    with pytest.raises(ag.AdversarialGymError, match="sky_colour changed no pixel"):
        audit(partial(Robot, sky=""), **options)
    with pytest.raises(ag.AdversarialGymError, match="sky_colour changed no pixel"):
        ag.harden(partial(Robot, sky=""), lambda _: 1, **options, **BRIEF)


@pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning")
def test_a_student_reads_a_large_depth_with_infinite_pixels(tmp_path):
    def observe(frame):
        depth = np.full((96, 96, 1), np.inf, np.float32)
        np.split(depth[48:], 2, 1)[int(frame[0, 0, -1] > frame[0, 0, 0])][...] = 2
        return {"rgb": np.full_like(frame, 120), "depth": depth}

    def make_env():
        space = spaces.Dict(rgb=Lamps().observation_space, depth=spaces.Box(0, np.inf, (96, 96, 1)))
        return TransformObservation(Lamps(length=10), observe, space)

    robust = ag.harden(make_env, lambda seen: int(seen["depth"][-1, -1, 0] == 2), **BRIEF)
    robust.save(tmp_path / "robust")
    assert ag.evaluate(make_env, ag.load_victim(tmp_path / "robust"), episodes=2).mean == 10
