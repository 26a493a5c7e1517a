"""Patches, a user's own threat, and the report of any audit."""

from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from room_toys import Signs, sign_victim
from toys import Hinted, hint_policy

import adversarial_gym as ag
from adversarial_gym.hardening import proof
from adversarial_gym.hardening.changes import Changes
from adversarial_gym.hardening.demands import Demand, read_threat
from adversarial_gym.spaces.layout import find_layout
from adversarial_gym.threats.natural.threat import Natural
from adversarial_gym.threats.patch import Patch
from adversarial_gym.threats.registry import THREATS
from adversarial_gym.threats.threat import Region, Threat

harden = partial(ag.harden, env_steps=200, samples_per_step=8, workers=0, progress=False)
pytestmark = pytest.mark.usefixtures("few_episodes")


def test_the_student_stands_patches_that_are_made_for_it(monkeypatch):
    monkeypatch.setattr(proof, "USUAL_QUERIES", 4_000)
    found = harden(
        Signs, sign_victim(6), threat="patch", area=0.03, episodes=6, env_steps=800
    ).proof
    assert found.passed, str(found)
    assert found.rows[1]["condition"] == "Under a patch over 3%"
    assert found.rows[1]["original"]["mean"] < 3
    assert found.rows[1]["student"]["mean"] == 4


def test_each_row_has_a_patch_of_its_own_that_stays_in_place():
    layout = find_layout(Signs.observation_space)
    changes = Changes([Demand(Patch(layout), 0.05)], Natural(layout))
    planes = torch.full((40, 2, 3, 32, 32), 51, dtype=torch.uint8)
    low, high, _ = changes.draw(planes, 1, np.random.default_rng(0))
    covered = ((low != 0.2) | (high != 0.2)).any(1).view(40, 2, -1)
    assert torch.equal(covered[:, 0], covered[:, 1])
    assert len(covered[:, 0].unique(dim=0)) == 40
    areas = covered[:, 0].float().mean(1)
    assert 0.02 < areas.min() < 0.05 < areas.max() <= 0.1
    assert 0 < (low == high).flatten(1).all(1).sum() < 40


class TopLeft(Threat):
    summary, usual = "a square in the corner of {images} may show anything", (2, 4)

    def check(self, strength):
        return int(strength)

    def region(self, clean, strengths, rows):
        low, high = clean.clone(), clean.clone()
        for row, side in enumerate(strengths):
            low[row, :, :side, :side], high[row, :, :side, :side] = 0, 255
        return Region(low, high)


@pytest.mark.usefixtures("no_proof")
def test_any_threat_on_the_seam_is_trained_against(monkeypatch):
    monkeypatch.setitem(THREATS, "corner", TopLeft)
    robust = harden(Hinted, hint_policy, threat="corner", env_steps=400)
    assert ag.evaluate(Hinted, robust, "pgd", threat="corner", epsilon=4, queries=4).mean > 9


def attacks(breaks_at, undecided=(), **more):
    bracket = {"breaks_at": breaks_at, "undecided": list(undecided)}
    return {"white_box": None, "black_box": bracket, "metric": "return", **more}


def report_of(**parts):
    way = {"rung": 1, "breaks_at": 2, "suspected_at": None}
    natural = {"factors": {"distractors": {"directions": [way]}}, "combination": None}
    return SimpleNamespace(findings={"threat": "all", "parts": {"natural": natural} | parts})


@pytest.mark.parametrize(
    ("parts", "stated", "strengths"),
    [
        ({"observation": attacks(2 / 255), "patch": attacks(None, [0.04, 0.08])}, {}, (2, 0.04)),
        ({"observation": attacks(2 / 255), "timed": attacks(0.1, epsilon=4 / 255)}, {}, (4, 0)),
        ({"patch": attacks(0.04), "timed": attacks(None, epsilon=0.1)}, {"area": 0.1}, (0, 0.1)),
    ],
)
def test_a_report_of_all_threats_asks_for_each_break(parts, stated, strengths, monkeypatch):
    proved = []
    monkeypatch.setattr(
        "adversarial_gym.hardening.run.prove",
        lambda *given: proved.extend(x.strength for x in given[2]) or SimpleNamespace(passed=True),
    )
    harden(Hinted, hint_policy, threat=report_of(**parts), samples_per_step=1, **stated)
    assert proved == [*filter(None, (strengths[0] / 255, strengths[1])), {"distractors": 2}]


def test_a_report_on_the_first_camera_of_a_tuple_names_it():
    report = SimpleNamespace(findings=attacks(2 / 255, settings={"key": 0}))
    assert read_threat(report)["key"] == 0


def test_a_report_without_a_break_is_refused():
    report = SimpleNamespace(findings=attacks(None, threat="patch"))
    with pytest.raises(ag.AdversarialGymError, match="no break"):
        harden(Hinted, hint_policy, threat=report)


def test_a_break_past_the_ladder_is_hardened_against():
    findings = {"black_box": {"undecided": [1 / 255]}, "beyond": {"black_box": {"breaks_at": 0.1}}}
    assert read_threat(SimpleNamespace(findings=findings))["epsilon"] == 0.1


def test_a_reports_own_metric_must_be_passed_again():
    report = SimpleNamespace(findings={"metric": "tenth", "black_box": {"breaks_at": 0.1}})
    with pytest.raises(ag.AdversarialGymError, match="tenth"):
        ag.harden(Hinted, hint_policy, threat=report)
