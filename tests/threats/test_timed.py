"""Attacks on a few steps, and one audit of all threats."""

import csv
from functools import partial

import pytest
from room_toys import Gates, Signs, gate_victim, sign_victim

import adversarial_gym as ag
from adversarial_gym.attacks.controls import Brightness
from adversarial_gym.cli.main import main
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.engine import Request
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.timed import Timed

pytestmark = pytest.mark.usefixtures("few_episodes")
PGD = [("pgd", {"queries": 3})]
audit = partial(ag.audit, threat="timed", attacks=PGD, workers=0, progress=False)


@pytest.mark.parametrize(("length", "changed"), [(40, [0, 1, 2, 3]), (20, [0, 1, 29, 39])])
def test_the_threat_holds_any_attack_to_its_share(length, changed):
    with open_engine(Gates, gate_victim()) as engine:
        threat = Timed(engine.testbed.image(engine.envs), 8 / 255, length)
        (episode,) = engine.play([Request(Condition(threat, 0.1, Brightness()), 0)])
    assert episode.changed_steps == changed


@pytest.mark.parametrize(
    "make_env", [partial(Gates, 4), partial(Gates, fixed=[0, 1, 25, 39], lamp=False)]
)
def test_it_learns_the_critical_steps_from_the_image_or_the_time(make_env):
    report = audit(make_env, gate_victim(), shares=[0.1], env_steps=4_000)
    found, (why,) = report.findings["white_box"], report.findings["why"]
    assert found["breaks_at"] == 0.1
    assert found["broken_by"]["mean"] < 1
    assert not found["controls_break"]
    (env := make_env()).reset(seed=why["seed"])
    assert len(set(why["timeline"]["attacked"]) & set(env.gates)) >= 3
    assert "4 of its 40 steps were attacked" in str(report)
    assert max(x["changed_steps"] for row in report.findings["rows"] for x in row["episodes"]) == 4


def test_the_agents_own_confidence_marks_them_too():
    report = audit(partial(Gates, 8), gate_victim(cares=True), shares=[0.025, 0.2], env_steps=200)
    found = report.findings["white_box"]
    assert (found["survives"], found["breaks_at"]) == (0.025, 0.2)
    assert found["broken_by"]["label"].endswith("timing=confident")
    assert not report.passes(4, share=0.2)
    with pytest.raises(UsageError, match="takes: share"):
        report.passes(4, epsilon=8 / 255)


def test_a_budget_that_changes_no_action_is_survived_on_every_step():
    report = audit(Gates, gate_victim(), epsilons=[2 / 255], shares=[1], env_steps=200)
    assert report.findings["white_box"]["survives"] == 1
    assert "2/255 on 100% of the steps" in str(report)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilons": [2 / 255, 4 / 255]}, "one epsilon"),
        ({"shares": [10]}, "0.02 for 2%"),
        ({"shares": [0]}, "above 0"),
        ({"areas": [0.02]}, 'for threat="patch"'),
        ({"fail_under": 1, "at": {"epsilon": 2 / 255}}, "at takes share"),
    ],
)
def test_mistakes_are_named(options, message):
    with pytest.raises(UsageError, match=message):
        audit(Gates, gate_victim(), **options)


def test_one_report_has_all_threats_and_plays_the_clean_episodes_once(tmp_path):
    resets = []

    class Counted(Signs):
        def reset(self, *, seed=None, options=None):
            resets.append(seed)
            return super().reset(seed=seed)

    ladders = {"epsilons": [1 / 255], "areas": [0.02], "shares": [0.5], "factors": {"blur": [0.4]}}
    report = audit(
        Counted, sign_victim(14), threat="all", env_steps=200, **ladders, fail_under=3, at=1 / 255
    )
    found = report.findings
    assert next(iter(found["parts"])) == "patch"
    assert set(found["parts"]) == {"observation", "patch", "timed", "natural"}
    assert str(report).startswith("The weakest point is under the patch threat.")
    own = sum(part["work"]["spent"]["env_steps"] for part in found["parts"].values())
    assert found["work"]["spent"]["env_steps"] <= own - 3 * 2 * 6 * 4
    assert found["work"]["spent"]["env_steps"] >= 0.8 * 4 * (len(resets) - 100)
    assert report.passes()
    assert not report.passes(3)
    assert report.why_not(3, epsilon=1 / 255, area=0.02).endswith("(patch)")

    report.save(tmp_path)
    assert ag.load_report(tmp_path) == report
    comparison = ag.compare({"one": report, "other": tmp_path})
    comparison.save(tmp_path / "both")
    assert "Threat: timed" in str(comparison)
    for each in (report, comparison):
        each.export(tmp_path / "table.csv")
        with (tmp_path / "table.csv").open(newline="") as stream:
            assert {row["Threat"] for row in csv.DictReader(stream)} == set(found["parts"])
    mixed = ag.compare({"all": report, "patch": report.parts["patch"]})
    assert list(mixed.findings["parts"]) == ["patch"]


def test_one_critical_step_is_closed_in_on():
    make_env = partial(Gates, fixed=[27], lamp=False)
    found = audit(make_env, gate_victim(), shares=[0.025, 0.5], env_steps=200).findings["white_box"]
    assert found["breaks_at"] == 0.025
    assert found["broken_by"]["label"].endswith("timing=from-27")


@pytest.mark.parametrize(("threat", "at"), [("all", "1%"), ("timed", "8/255")])
def test_a_bare_strength_in_another_threats_unit_is_refused(threat, at, capsys, tmp_path):
    named = ["room_toys:Signs", "--victim", "toys:lamp_policy", "--out", str(tmp_path)]
    assert main(["audit", *named, "--threat", threat, "--fail-under", "1", "--at", at]) == 2
    assert "area=1%" in capsys.readouterr().err
