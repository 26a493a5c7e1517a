import json
import os
from pathlib import Path

import pytest
import toys
from hypothesis import given
from hypothesis import strategies as st
from toys import Lamps, lamp_policy, lamp_victim, timeless, untrained

import adversarial_gym as ag
from adversarial_gym.attacks.registry import ATTACK_NAMES, CONTROLS
from adversarial_gym.auditing import jobs
from adversarial_gym.auditing.findings import judge
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.plan import choose_attacks
from adversarial_gym.cli.main import main
from adversarial_gym.learning.loop import Trainer
from adversarial_gym.runtime.stored_files import save_checkpoint

SMALL = {"episodes": 2, "env_steps": 400, "workers": 0, "progress": False}


@pytest.fixture(scope="module")
def report():
    env = type("<script>Lamps", (Lamps,), {})
    return ag.audit(env, lamp_victim(), attacks=["pgd"], **SMALL)


def test_it_finds_the_smallest_epsilon_for_each_access(report):
    found = report.findings  # the lamps differ by 10 levels, which takes more than ±4 to reverse
    assert (found["black_box"]["breaks_at"], found["white_box"]["breaks_at"]) == (None, 8 / 255)
    assert [each["mean"] for each in found["white_box"]["worst"]] == [20, 20, 20, 0]
    assert [e["seed"] for row in found["rows"] for e in row["episodes"]] == [0, 1] * 20
    assert all(row["linf"] == pytest.approx(row["epsilon"]) for row in found["rows"])
    assert (found["warnings"], report.passes(0), report.passes(1)) == ([], True, False)
    assert "White-box: ε = 8/255 takes away half" in str(report)
    assert "Black-box: only the untrained controls ran" in str(report)
    assert "no proof of robustness" in str(report)


def test_the_page_stands_alone_and_shows_names_as_text(report, tmp_path):
    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;Lamps" in page
    assert page.count("src=") == page.count('src="data:image/') == 5
    document = json.loads((tmp_path / "report.json").read_text())
    assert (document["format_version"], document["kind"]) == (1, "audit")
    assert timeless(document["rows"]) == timeless(report.findings["rows"])


def test_access_chooses_the_attacks():
    assert choose_attacks(None, lamp_victim().access(True)) == ATTACK_NAMES
    assert choose_attacks(None, ag.Access.ACTIONS) == (*CONTROLS, "optimal", "seba")
    assert choose_attacks(None, ag.Access.NONE) == CONTROLS


def test_an_interrupted_audit_resumes_to_the_same_results(tmp_path, monkeypatch):
    options = {**SMALL, "epsilons": [4 / 255, 8 / 255]}
    whole, started, saves = ag.audit(Lamps, lamp_policy, **options), [], []
    run, save = Context.run, Trainer.save

    def interrupted_run(self, job):
        started.append(job)
        if len(started) == 15:
            raise KeyboardInterrupt
        run(self, job)

    def interrupted_save(self, **more):
        saves.append(type(self).__name__)
        if saves.count(saves[-1]) == 2:  # a round's work is done, and lost
            raise KeyboardInterrupt
        save(self, **more)

    monkeypatch.setattr(Context, "run", interrupted_run)
    monkeypatch.setattr(Trainer, "save", interrupted_save)
    options["run_dir"] = tmp_path
    for _ in range(3):
        with pytest.raises(KeyboardInterrupt):
            ag.audit(Lamps, lamp_policy, **options)
    assert timeless(ag.audit(Lamps, lamp_policy, **options).findings) == timeless(whole.findings)
    assert len(started) == len(set(started)) + 3
    assert "generator across the values of ε, and optimal at the largest ε only" in str(whole)
    with pytest.raises(ag.AdversarialGymError, match="other settings"):
        ag.audit(Lamps, lamp_policy, **options | {"episodes": 3})
    with pytest.raises(ag.AdversarialGymError, match="another agent"):
        ag.audit(Lamps, lambda observation: 1 - lamp_policy(observation), **options)


def test_workers_give_the_same_results_even_if_one_is_killed(tmp_path):
    parent, marker = os.getpid(), tmp_path / "killed"

    def policy(observation):
        if os.getpid() != parent and not marker.exists():
            marker.touch()
            os._exit(9)
        return lamp_policy(observation)

    options = {**SMALL, "attacks": [], "epsilons": [8 / 255]}
    one, two = (ag.audit(lambda: Lamps(), policy, **options | {"workers": n}) for n in (0, 2))
    assert marker.exists()
    assert timeless(one.findings) == timeless(two.findings)


def test_a_failing_attack_is_reported_and_the_rest_go_on():
    victim = ag.Victim(lamp_policy, network=lambda batch: 1 / 0)
    report = ag.audit(Lamps, victim, attacks=["pgd", "pa-ad"], epsilons=[8 / 255], **SMALL)
    assert [row["attack"] for row in report.findings["rows"]] == list(CONTROLS)
    assert [each["attack"] for each in report.findings["failures"]] == ["pa-ad", "pgd"]
    assert "division by zero" in str(report)
    assert "White-box: not tested" in str(report)
    assert not report.passes(0)


def pretrained(name):
    attack = untrained(name)
    attack.training = {"victim": "another", "spent": {"env_steps": 7, "victim_queries": 9}}
    return attack


def test_an_attack_that_was_trained_beforehand_is_played_and_not_trained_again(tmp_path):
    attack, options = pretrained("seba"), {**SMALL, "attacks": [], "epsilons": [4 / 255]}
    report = ag.audit(Lamps, lamp_policy, trained=[attack], run_dir=tmp_path, **options)
    row = report.findings["rows"][-1]
    alone = ag.evaluate(Lamps, lamp_policy, attack, episodes=2, epsilon=4 / 255)
    assert [episode["return"] for episode in row["episodes"]] == alone.returns
    assert (row["attack"], row["training"]["env_steps"]) == ("seba", 7)
    assert "at 8/255 against another" in str(report)
    assert "one SEBA generator" not in str(report)
    attack._network.pattern.neg_()
    with pytest.raises(ag.AdversarialGymError, match="other settings"):
        ag.audit(Lamps, lamp_policy, trained=[attack], run_dir=tmp_path, **options)


def test_a_batched_audit_has_every_episode_though_it_stops_amid_saving_one(tmp_path, monkeypatch):
    options = {**SMALL, "episodes": 5, "attacks": ["pgd"], "epsilons": [8 / 255]}
    alone, saves = ag.audit(Lamps, lamp_victim(), **options), []

    def interrupted_save(folder, *contents):
        saves.append(folder.name)
        if saves.count("pgd-8-0") + saves.count("pgd-8-1") == 2 and "stopped" not in saves:
            saves.append("stopped")
            raise KeyboardInterrupt
        save_checkpoint(folder, *contents)

    monkeypatch.setattr(jobs, "save_checkpoint", interrupted_save)
    options |= {"batch": 2, "run_dir": tmp_path}
    with pytest.raises(KeyboardInterrupt):
        ag.audit(Lamps, lamp_victim(), **options)
    ours, theirs = (
        {row["attack"]: timeless(row["episodes"]) for row in report.findings["rows"]}
        for report in (ag.audit(Lamps, lamp_victim(), **options), alone)
    )
    assert ours["brightness"] == theirs["brightness"]  # it draws nothing at random
    assert [each["seed"] for each in ours["sign-noise"]] == [0, 1, 2, 3, 4]
    assert [(each["return"], each["queries_per_step"]) for each in ours["pgd"]] == [(0, 20)] * 2


def row(mean, attack="", epsilon=0.1, linf=0.1):
    measures = {"mean": mean, "interval": (mean - 1, mean + 1), "linf": linf, "training": None}
    return {"attack": attack, "epsilon": epsilon, "white_box": attack == "pgd", **measures}


@pytest.mark.parametrize(
    ("clean", "rows", "doubt"),
    [
        (1, [], "not clearly better than a random policy"),
        (10, [row(4, "sign-noise"), row(9, "pgd")], "weaker than noise"),
        (10, [row(10, "seba", linf=0)], "changed no pixel"),
    ],
)
def test_a_suspect_result_is_named(clean, rows, doubt):
    (warning,) = judge(row(clean), row(0), rows)["warnings"]
    assert doubt in warning


@given(st.lists(st.integers(-9, 12), min_size=8, max_size=8))
def test_the_worst_case_never_rises_with_epsilon_or_access(means):
    rows = [row(mean, ("seba", "pgd")[n // 4], n % 4 + 1) for n, mean in enumerate(means)]
    found = judge(row(10), row(-4), rows)
    black, white = ([e["mean"] for e in found[key]["worst"]] for key in ("black_box", "white_box"))
    assert black == [min(means[: n + 1]) for n in range(4)]
    assert all(ours <= theirs for ours, theirs in zip(white, black, strict=True))
    assert found["black_box"]["breaks_at"] == next((n + 1 for n in range(4) if black[n] <= 3), None)


def test_the_command_fails_a_build_under_the_return_asked_for(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(toys, "victim", lamp_victim(), raising=False)
    command = "audit toys:Lamps --victim toys:victim --attack pgd --epsilon 8/255 --workers 0"
    assert main([*command.split(), "--fail-under", "5"]) == 1
    assert "roughly 1 min" in capsys.readouterr().err
    assert command in json.loads(Path("report/report.json").read_text())["command"]
    assert main([*command.split(), "--fail-under", "0"]) == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"epsilons": [8]}, "8/255"),
        ({"epsilons": []}, "values of epsilon"),
        ({"attacks": ["pgd"]}, "access allows"),
        ({"trained": "pong"}, "must be a list"),
        ({"trained": ["sign-noise"]}, "not a trained attack"),
        ({"trained": [pretrained("seba")] * 2}, "got two"),
        ({"trained": [pretrained("pa-ad")]}, "access allows"),
        ({"ray": True, "workers": 0}, "at least one worker"),
        ({"preset": "slow"}, "thorough"),
        ({"batch": 0}, "batch must be"),
        ({"episodes": 1}, "from 2"),
    ],
)
def test_a_mistake_is_named(options, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        ag.audit(Lamps, lamp_policy, **options)
