"""The Meta-World example, at a smaller size."""

import runpy
from pathlib import Path

import pytest

import adversarial_gym as ag

pytest.importorskip("metaworld")
ROOT = Path(__file__).parents[2]


def test_the_clone_succeeds_and_falls_to_pgd():
    example = runpy.run_path(str(ROOT / "envs/robot_arm.py"))
    victim = example["clone"](example["demonstrate"](episodes=80), updates=700)
    options = {"episodes": 6, "batch": 2, "workers": 0}
    clean = ag.evaluate(example["CoffeeButton"], victim, **options)
    attacked = ag.evaluate(example["CoffeeButton"], victim, "pgd", epsilon=16 / 255, **options)
    assert clean.success_rate > 0.8 > 0.4 > attacked.success_rate
