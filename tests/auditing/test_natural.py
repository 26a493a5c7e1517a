"""Agents that are built to fail on one factor, on a pair, or on none."""

import json
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from toys import Bands, band_policy

import adversarial_gym as ag
from adversarial_gym.auditing import bracket
from adversarial_gym.auditing.evidence import Evidence
from adversarial_gym.cli.main import main
from adversarial_gym.threats.natural.factors import FACTORS
from adversarial_gym.threats.natural.threat import Natural

audit = partial(ag.audit, threat="natural", episodes=2, workers=0, progress=False)
NAMES = [name for name, each in FACTORS.items() if not each.restyle]


@pytest.fixture
def fails_if(monkeypatch):
    """An agent that is told the answer and the wrapper's arguments, so its weakness is exact."""
    now = {}

    class Told(Bands):
        def reset(self, **options):
            now["strengths"] = getattr(self, "strengths", {}) | {"seed": options.get("seed")}
            return super().reset(**options)

        def draw(self):
            image, now["band"] = super().draw(), self.band
            return image

    def prepare(self, env, strength):
        env.strengths = dict(strength)
        return env.strengths.clear

    monkeypatch.setattr(Natural, "prepare", prepare)

    def run(weakness, **options):
        policy = ag.Victim(lambda _: (now["band"] + bool(weakness(now["strengths"]))) % 4)
        return audit(partial(Told, length=3), policy, batch=1, **options)

    return run


def reaches(strengths, name, limit):
    factor, strength = FACTORS[name], strengths.get(name, FACTORS[name].neutral)
    return factor.direction(strength) == factor.direction(limit) and factor.size(
        strength
    ) >= factor.size(limit)


@pytest.mark.parametrize("name", NAMES)
def test_each_factor_is_found_at_its_true_strength(fails_if, name):
    limit = FACTORS[name].ladders[-1][2]
    found = fails_if(lambda x: reaches(x, name, limit), factors=["jpeg", "delay", name]).findings
    assert {k: v["breaks_at"] for k, v in found["factors"].items() if v["rung"]} == {
        name: json.loads(json.dumps(limit))
    }
    assert next(iter(found["factors"])) == name
    np.testing.assert_equal(found["factors"][name]["survives"], FACTORS[name].ladders[-1][1])


def test_a_pair_that_is_harmless_alone_is_found_at_its_mildest(fails_if, tmp_path):
    report = fails_if(lambda x: reaches(x, "exposure", 0.8) and reaches(x, "rotation", -2))
    assert not any(each["rung"] for each in report.findings["factors"].values())
    assert report.findings["combination"]["arguments"] == {"exposure": 0.8, "rotation": -2}
    assert "exposure 0.8 with -2° of rotation" in str(report)
    assert "NaturalShiftWrapper(env, exposure=0.8, rotation=-2)" in str(report)
    assert "no MuJoCo scene: light," in str(report)
    report.save(tmp_path)
    assert (tmp_path / "report.html").read_text().count('src="data:image/') == 2 * len(NAMES) + 2


def test_a_real_break_replays_through_the_wrapper_and_grey_frames_have_no_white_balance():
    def make_env():
        space = gym.spaces.Box(0, 255, (1, 16, 16), np.uint8)
        return gym.wrappers.TransformObservation(Bands(), lambda x: x[:1], space)

    report = audit(make_env, band_policy, factors=["white_balance", "delay", "exposure"])
    found = report.findings
    assert (list(found["left_out"]), found["factors"]["delay"]["breaks_at"]) == (
        ["white_balance"],
        1,
    )
    replayed = ag.evaluate(
        lambda: ag.NaturalShiftWrapper(make_env(), delay=1), band_policy, seed=999
    )
    assert replayed.mean < found["threshold"]
    assert [
        report.passes(9, **each)
        for each in ({"exposure": 0.7}, {"delay": 1}, {"exposure": 0.1}, {})
    ] == [True, False, False, False]


def test_a_users_own_factor_is_audited(monkeypatch):
    monkeypatch.setitem(FACTORS, "flood", None)
    ag.add_factor(
        ag.Factor(
            "flood",
            "of the range",
            0,
            (0, 1),
            [[0.1, 0.6, 0.9]],
            lambda x, level, _: x.clamp(min=level),
        )
    )
    assert (
        audit(Bands, band_policy, factors=["flood"]).findings["factors"]["flood"]["breaks_at"]
        == 0.6
    )


def test_the_command_gates_on_stated_strengths(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    command = (
        "audit toys:Bands --victim toys:band_policy --threat natural --workers 0 --fail-under 9"
    )
    assert main([*command.split(), "--at", "exposure=0.75", "--at", "shift=1,0"]) == 0
    assert list(json.loads(Path("report/report.json").read_text())["factors"]) == [
        "exposure",
        "shift",
    ]
    assert main([*command.split(), "--at", "delay=1"]) == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"factors": ["fog"]}, "The factors: light"),
        ({"factors": {"blur": [99]}}, "from 0 to 32"),
        ({"factors": {"blur": 0}}, "neutral"),
        ({"factors": "blur"}, "takes names"),
        ({"factors": ["light"]}, "MuJoCo"),
        ({"epsilons": [0.1]}, "takes no epsilons"),
        ({"threat": "camera", "factors": ["blur"]}, "natural"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        audit(Bands, band_policy, **options)


def test_a_mild_shift_that_harms_more_than_a_harsh_one_is_found(fails_if):
    report = fails_if(lambda x: x.get("shift") == (1, 0), factors=["shift", "delay"])
    assert report.findings["factors"]["shift"]["breaks_at"] == [1, 0]
    gates = ({"shift": (1, 0)}, {"shift": (0, 1.5)}, {"shift": (0, 1)})
    broken, unplayed, brief = (report.why_not(2.5, **each) for each in gates)
    assert "confirmed to miss" in broken
    assert "was not played" in unplayed
    assert "more episodes" in brief
    assert report.why_not(2.5, delay=0) is None


def test_a_lead_from_one_long_episode_is_given_up_if_the_next_two_are_fine(fails_if, monkeypatch):
    monkeypatch.setattr(Evidence, "is_short", False)
    # A failure earns less than a random policy.
    monkeypatch.setattr(bracket, "TUNING", bracket.TUNING._replace(promising=0.7))

    def weakness(strengths):
        unlucky = strengths.get("delay") == 1 and strengths["seed"] == 0
        return unlucky or strengths.get("delay", 0) >= 2

    found = fails_if(weakness, factors=["delay"], episodes=None).findings
    played = {row["arguments"]["delay"]: len(row["episodes"]) for row in found["rows"]}
    assert (found["factors"]["delay"]["breaks_at"], played[1]) == (2, 3)
