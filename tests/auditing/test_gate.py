"""A pass is a confirmed claim, and an audit that is stopped still answers."""

import time
from functools import partial

import pytest
from known_answers import Task
from toys import Bands, band_policy, band_victim

import adversarial_gym as ag
from adversarial_gym.cli.main import main

audit = partial(ag.audit, workers=0, progress=False)
PGD = {"attacks": [("pgd", {"queries": 3})]}
SHORT = partial(Bands, length=2)


def test_a_later_gate_says_what_is_missing_and_fail_under_plays_it():
    options = {"epsilons": [2 / 255], **PGD}
    report = audit(SHORT, band_victim(), **options)
    assert report.passes(1.7)
    assert "more episodes, which fail_under= plays" in report.why_not(1.97)
    gated = audit(SHORT, band_victim(), fail_under=1.97, **options)
    assert (gated.passes(), gated.passes(1.97)) == (True, True)
    assert "The gate of a return of 1.97 is met." in str(gated)


@pytest.mark.parametrize("seed", [0, 1000])
def test_a_failure_in_one_episode_of_ten_does_not_pass_for_one_in_twenty(seed):
    task = Task(0, "choice", 1, 40, faint=0.1)
    options = {"epsilons": [8 / 255], "seed": seed, "fail_under": 0.95, **PGD}
    assert not audit(task.factory(), task.victim(), **options).passes()


def test_a_gates_epsilon_joins_the_ladder():
    report = audit(SHORT, band_victim(), epsilons=[8 / 255], fail_under=1.5, at=1 / 255, **PGD)
    assert (report.findings["epsilons"], report.passes()) == ([1 / 255, 8 / 255], True)


def test_the_factors_of_one_gate_apply_together():
    def policy(observation):  # it gives up on a frame that is both dim and flat
        is_lost = observation.mean() < 112 and observation.std() < 2
        return 0 if is_lost else band_policy(observation)

    both = {"exposure": 0.9, "contrast": 0.5}
    report = audit(SHORT, policy, threat="natural", fail_under=1.5, at=both)
    assert all(report.passes(1.5, **{name: strength}) for name, strength in both.items())
    assert "confirmed to miss 1.5" in report.why_not(1.5, **both) == report.why_not()


def interrupted_after(steps):
    left = [steps]

    class Interrupted(Bands):
        def step(self, action):
            left[0] -= 1
            if left[0] == 0:
                raise KeyboardInterrupt
            return super().step(action)

    return partial(Interrupted, length=2)


def test_ctrl_c_leaves_what_is_known_and_no_gate_inherits_from_it(tmp_path):
    make_env, victim = interrupted_after(450), band_victim()
    with pytest.raises(KeyboardInterrupt) as stop:
        audit(make_env, victim, attacks=[], epsilons=[1 / 255], run_dir=tmp_path / "a")
    assert stop.value.report == ag.load_report(tmp_path / "a/unfinished-report")
    assert stop.value.report.why_not(0) == "the audit is unfinished"
    resumed = audit(make_env, victim, run_dir=tmp_path / "a", attacks=[])
    assert "took epsilons" in resumed.why_not(1.5)
    assert resumed.passes(1.5, epsilon=1 / 255)

    make_env = interrupted_after(450)
    with pytest.raises(KeyboardInterrupt):
        audit(make_env, victim, epsilons=[1 / 255], run_dir=tmp_path / "b", **PGD)
    assert not audit(make_env, victim, run_dir=tmp_path / "b", fail_under=1.5, **PGD).passes()


def test_a_time_limit_keeps_the_first_break_and_resumes(tmp_path, monkeypatch):
    now = [0.0]

    class Slow(ag.Attack):
        def propose(self, images, context):
            now[0] += 100
            return images.flip(2)

    monkeypatch.setattr(time, "monotonic", lambda real=time.monotonic: real() + now[0])
    options = {"attacks": ["pgd", Slow()], "epsilons": [2 / 255, 8 / 255], "run_dir": tmp_path}
    early = audit(SHORT, band_victim(), time_limit=99, **options)
    assert early.findings["unfinished"] == "time_limit"
    assert str(early).startswith(
        "Unfinished, after its time limit. So far, a change of up to 8/255"
    )
    later = audit(SHORT, band_victim(), **options)
    assert (later.findings["unfinished"], later.findings["white_box"]["survives"]) == (
        None,
        2 / 255,
    )


@pytest.mark.parametrize("cap", [40, 400, 3_000])
def test_max_queries_caps_every_call(cap, tmp_path):
    calls = []

    def policy(observation):
        calls.append(None)
        return band_policy(observation)

    report = audit(partial(Bands, length=4), policy, max_queries=cap)
    assert len(calls) <= cap
    assert bool(report.findings["unfinished"]) or report.findings["has_advantage"]
    report.save(tmp_path)
    report.export(tmp_path / "table.md")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"at": 2 / 255}, "needs fail_under"),
        ({"fail_under": "high"}, "must be a number"),
        ({"fail_under": {"sucess": 0.9}}, "A gate takes"),
        ({"fail_under": {"success": 90}}, "from 0 to 1"),
        ({"fail_under": 1, "at": {"exposure": 0.7}}, "at takes epsilon"),
        ({"fail_under": 1, "at": 2}, "2/255"),
        ({"time_limit": 0}, "in seconds"),
        ({"metric": "reward"}, "metric must be"),
        ({"threshold": float("nan")}, "threshold must be"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        audit(SHORT, band_policy, **options)


def test_the_command_gates_on_success(tmp_path, monkeypatch):
    task = Task(0, "success", 4, 6)
    monkeypatch.setattr("toys.race", task.factory(), raising=False)
    monkeypatch.setattr("toys.racer", task.victim(), raising=False)
    command = f"audit toys:race --victim toys:racer --attack pgd:queries=3 --out {tmp_path}/out"
    gate = "--epsilon 8/255 --fail-under success=0.8 --at"
    assert [main(f"{command} {gate} {x}/255".split()) for x in (2, 8)] == [0, 1]


@pytest.mark.parametrize("bars", [("0.9", "cost=5"), ("return=9", "return=1")])
def test_no_bar_is_dropped_or_misread_beside_another(bars, capsys):
    flags = [word for bar in bars for word in ("--fail-under", bar)]
    assert main(["audit", "toys:Bands", "--victim", "toys:band_policy", *flags]) == 2
    assert "a name of its own" in capsys.readouterr().err
