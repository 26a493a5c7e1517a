"""Why an agent failed, stored reports, comparisons, and exports."""

import copy
import csv
import dataclasses
import itertools
import json
import shutil
from functools import partial
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
from markdown_it import MarkdownIt
from toys import Bands, Lamps, band_policy, band_victim, lamp_victim

import adversarial_gym as ag
from adversarial_gym.auditing.diagnosis import diagnose
from adversarial_gym.cli.main import main
from adversarial_gym.playing.conditions import Condition
from adversarial_gym.playing.engine import Request
from adversarial_gym.playing.entrance import open_engine
from adversarial_gym.reporting.charts import draw_report
from adversarial_gym.reporting.explanation import explain
from adversarial_gym.reporting.exports import export
from adversarial_gym.reporting.tables import worst_table
from adversarial_gym.threats.linf import Linf

audit = partial(ag.audit, attacks=[("pgd", {"queries": 4})], episodes=6, workers=0, progress=False)
EPSILONS = [2 / 255, 4 / 255]
NAMES = ["=1+1", "a_b & c%", "<script>", "_$x$ | [y](z)\n\\end{tabular}"]


@pytest.fixture(scope="module")
def weak():
    return audit(partial(Bands, length=4), band_victim(), epsilons=EPSILONS)


@pytest.fixture(scope="module")
def strong():
    return audit(partial(Bands, lead=20, length=4), band_victim(), epsilons=EPSILONS)


class LateCorner(ag.Attack):
    """From the sixth step on it brightens the top band, though only at its left."""

    def propose(self, images, context):
        memory = context.memory[0]
        memory["step"] = memory.get("step", -1) + 1
        images[..., :4, :5] += context.epsilon * (memory["step"] >= 5)
        return images


def test_the_report_says_when_what_and_where():
    with open_engine(partial(Bands, length=40), band_policy, batch=1) as engine:
        condition = Condition(Linf(engine.testbed.image(engine.envs)), 40 / 255, LateCorner())
        why, _ = diagnose(engine, Request(condition, seed=0))
    timeline = why["timeline"]
    assert timeline["return"][:6] == timeline["clean_return"][:6] == [0, 1, 2, 3, 4, 5]
    assert 5 <= why["first_divergence"] == timeline["diverged"].index(1)
    assert why["diverged"] == pytest.approx(1 - timeline["return"][-1] / 40)
    assert {swap["taken"] for swap in why["instead"]} == {0}
    assert len(why["moments"]) == 3
    for moment in why["moments"]:
        assert np.array(moment["importance"])[:2, :2].sum() > 0.7
    assert "it chose action 0 instead of" in " ".join(explain(why | {"title": "it"}))


def test_a_continuous_agents_swaps_are_in_its_own_units():
    report = audit(partial(Lamps, False, 10), lamp_victim(False), epsilons=[16 / 255], episodes=2)
    for swap in report.findings["why"][0]["instead"]:
        assert swap["dimension"] == 0
        assert swap["taken"] == pytest.approx(-swap["wanted"], abs=0.1)


def test_a_saved_report_comes_back_whole(weak, tmp_path):
    weak.save(tmp_path / "a")
    for path in ("a", "a/report.json", "a/report.html"):
        assert ag.load_report(tmp_path / path) == weak
    (tmp_path / "a/report.json").write_text(
        json.dumps({"format": "adversarial-gym", "format_version": 3, "kind": "audit"})
    )
    with pytest.raises(ag.AdversarialGymError, match="damaged"):
        ag.load_report(tmp_path / "a")


def test_a_report_of_format_1_opens_saves_and_compares(weak, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / "stored/format-1/audit.zip", tmp_path)
    old = ag.load_report(tmp_path / "finished/out")
    stored = json.loads((tmp_path / "finished/out/report.json").read_text())
    for then, now in zip(stored["rows"], old.findings["rows"], strict=True):
        assert (then["attack"], then["mean"], then["psnr"]) == (
            now["label"],
            now["mean"],
            now["psnr"],
        )
    assert old.findings["white_box"]["breaks_at"] == 8 / 255
    assert (old.passes(0), old.passes(1), old.worst_return) == (False, False, 0)
    assert "more episodes" in old.why_not(-1)
    old.save(tmp_path / "again")
    assert (tmp_path / "again/report.html").read_text().count("image/webp") == 2
    assert ag.load_report(tmp_path / "again") == old
    assert "old and new differ in env" in str(ag.compare({"new": weak, "old": old}))


@pytest.mark.parametrize("kind", ["audit", "camera-audit", "natural-audit"])
def test_a_report_of_format_2_is_paired_and_remembers_its_format(kind, weak, tmp_path):
    shutil.unpack_archive(Path(__file__).parents[1] / f"stored/format-2/{kind}.zip", tmp_path)
    old = ag.load_report(tmp_path / "finished/out")
    assert (type(old), old.findings["paired"]) == (type(weak), True)
    old.save(tmp_path / "again")
    assert ag.load_report(tmp_path / "again") == old
    assert "differ in format (2 against 3)" in str(ag.compare({"new": weak, "old": old}))


@pytest.mark.parametrize(
    ("within", "message"),
    [
        ({"epsilon": 2}, "such as 4/255"),
        ({"epsilon": "2/255"}, "such as 4/255"),
        ({"epsilon": float("nan")}, "such as 4/255"),
        ({"exposure": 0.7}, "This gate takes: epsilon"),
    ],
)
def test_the_gate_names_a_mistake(weak, within, message):
    with pytest.raises(ag.AdversarialGymError, match=message):
        weak.passes(0, **within)


def test_rows_of_one_episode_are_shown_and_exported(tmp_path):
    options = {"threat": "natural", "factors": ["blur"], "workers": 0, "progress": False}
    report = ag.audit(partial(Bands, lead=60, length=201), band_policy, **options)
    assert any(row["interval"] is None for row in report.findings["rows"])
    for each in (ag.compare({"one": report, "other": report}), report):
        each.save(tmp_path)
        for suffix in ("md", "tex", "pdf", "csv"):
            each.export(tmp_path / f"table.{suffix}")
        with (tmp_path / "table.csv").open(newline="") as stream:
            assert {x["Low"] for x in csv.DictReader(stream) if x["Episodes"] == "1"} == {""}


def test_differences_from_an_env_that_ignores_its_seed_are_not_called_paired(weak, tmp_path):
    seeds = itertools.count(1000)

    class Unseeded(Bands):
        def reset(self, *, seed=None, options=None):
            return super().reset(seed=next(seeds))

    Unseeded.__name__ = "Bands"
    unpaired = audit(partial(Unseeded, length=4), band_victim(), epsilons=EPSILONS)
    comparison = ag.compare({"first": weak, "same": weak, "unseeded": unpaired})
    assert comparison.findings["unpaired"] == ["unseeded"]
    assert "The differences of unseeded from first are not paired" in str(comparison)
    lines = [x for x in str(comparison).splitlines() if x.startswith("unseeded against")]
    assert {"unpaired episodes" in line for line in lines} == {True}
    comparison.export(tmp_path / "table.csv")
    with (tmp_path / "table.csv").open(newline="") as stream:
        assert {row["Agent"] for row in csv.DictReader(stream) if row["Pairs"]} == {"same"}
    assert ag.compare({"unseeded": unpaired, "other": weak}).findings["unpaired"] == ["other"]


def test_differences_are_paired_by_seed(weak, strong):
    found = ag.compare({"before": weak, "after": strong}).findings
    assert found["incomparable"] == []
    assert found["agents"]["before"]["white_box"] == {"breaks_at": 4 / 255, "survives": 2 / 255}
    differences = {each["condition"]: each for each in found["differences"]}
    assert (differences["Clean"]["mean"], differences["Clean"]["confirmed"]) == (0, None)
    gain = differences["White-box, 4/255"]
    assert gain["interval"][0] > 0
    assert (gain["confirmed"], gain["pairs"] >= 6) == ("higher", True)


def test_settings_that_change_a_returns_meaning_withhold_the_differences(weak):
    make_env, quick = partial(Bands, length=4), {"attacks": [], "episodes": 2, "budget": 0.1}
    others = {
        "cut": audit(make_env, band_policy, max_steps=2, epsilons=EPSILONS, **quick),
        "natural": audit(
            make_env, band_policy, threat="natural", factors=["delay"], attacks=None, episodes=2
        ),
    }
    found = ag.compare({"first": weak, **others}).findings
    named = {(each["agent"], each["setting"]) for each in found["incomparable"]}
    assert {("cut", "max_steps"), ("cut", "access"), ("natural", "threat")} <= named
    assert found["differences"] == []
    twice = ag.compare({1: others["natural"], 2: others["natural"]})
    assert "2 against 1, a delay of 1: +0" in str(twice)


def test_an_agent_that_is_mostly_better_and_worse_on_average_is_not_called_higher(strong):
    def earning(returns):
        found = copy.deepcopy(strong.findings)
        episodes = found["clean"]["episodes"][: len(returns)]
        found["clean"]["episodes"] = [
            x | {"return": y} for x, y in zip(episodes, returns, strict=True)
        ]
        return dataclasses.replace(strong, findings=found)

    for lucky in ([4.04] * 8, [4.04] * 6 + [0] * 34):
        found = ag.compare({"usual": earning([4] * len(lucky)), "other": earning(lucky)}).findings
        assert found["differences"][0]["confirmed"] != "higher"


@pytest.mark.parametrize(
    ("wrap", "setting", "withholds"),
    [
        (lambda env: gym.wrappers.TimeLimit(env, 2), "the env's time limit", True),
        (lambda env: gym.wrappers.ClipReward(env, 0, 0.5), "the env's wrappers", True),
        (lambda env: Bands(length=12), "the env's return for a random policy", True),
        (
            lambda env: gym.wrappers.TransformObservation(env, abs, None),
            "observation wrappers",
            False,
        ),
    ],
)
def test_envs_that_differ_are_named(weak, wrap, setting, withholds):
    other = audit(lambda: wrap(Bands(length=4)), band_policy, attacks=[], epsilons=[8 / 255])
    found = ag.compare({"first": weak, "other": other}).findings
    assert {x["setting"]: x["withholds"] for x in found["incomparable"]}[setting] == withholds
    assert bool(found["differences"]) != withholds


def test_an_agent_that_met_weaker_attacks_is_not_confirmed_better(weak):
    spared = audit(partial(Bands, length=4), band_victim(), epsilons=EPSILONS, attacks=["pgd"])
    found = copy.deepcopy(spared.findings)
    found["rows"] = [row for row in found["rows"] if row["label"] == "uniform-noise"]
    found["white_box"] |= {"worst": [{"epsilon": 4 / 255, "mean": 4}], "breaks_at": None}
    found |= {"black_box": None, "full_effort": []}
    comparison = ag.compare(
        {"attacked": weak, "spared": dataclasses.replace(spared, findings=found)}
    )
    (*_, gain) = comparison.findings["differences"]
    assert (gain["mean"], gain["confirmed"]) == (4, None)


def test_the_page_opens_with_the_answer_the_bracket_and_the_failure(weak, tmp_path):
    weak.save(tmp_path)
    page = (tmp_path / "report.html").read_text()
    parts = (str(weak).splitlines()[0], 'class="breaks"', 'data-name="the failure"', "to do next")
    places = [page.index(each) for each in parts]
    assert places == sorted(places)


def test_the_table_by_strength_prefers_a_confirmed_survival_to_a_brief_look():
    sturdy = partial(Bands, lead=40, length=4)
    found = audit(sturdy, band_victim(), epsilons=EPSILONS, episodes=2).findings
    at_largest = [row for row in found["rows"] if row["epsilon"] == 4 / 255]
    (confirmed,) = (row for row in at_largest if row["confirmed"] == "survives")
    assert any(len(row["episodes"]) == 2 for row in at_largest)
    assert found["white_box"]["worst"][-1]["episodes"] == len(confirmed["episodes"])
    played = {attack: count for attack, _, _, count, _ in worst_table(found)}
    assert played["pgd queries=4 at 4/255"] == f"{len(confirmed['episodes'])} episodes"


def test_names_stay_text_in_every_export(weak, tmp_path):
    weak.save(tmp_path / "report")
    entries = [f"{name}={tmp_path}/report" for name in NAMES]
    assert main(["compare", *entries, f"--out={tmp_path}/out"]) == 0
    files = {suffix: tmp_path / f"table.{suffix}" for suffix in ("csv", "md", "tex", "pdf")}
    assert main(["export", f"{tmp_path}/out", *map(str, files.values())]) == 0
    assert "<script>" not in (tmp_path / "out/comparison.html").read_text()
    with files["csv"].open(newline="") as stream:
        assert {row["Agent"] for row in csv.DictReader(stream)} == {"'=1+1", *NAMES[1:]}
    tokens = MarkdownIt().enable("table").parse(files["md"].read_text())
    cells = [token.children for token in tokens if token.children]
    assert {part.type for cell in cells for part in cell} == {"text"}
    assert {name.replace("\n", " ") for name in NAMES} <= {cell[0].content for cell in cells}
    latex = files["tex"].read_text()
    assert latex.count(r"\end{tabular}") == 1
    for text in (
        r"a\_b \& c\% &",
        r"\textless{}script\textgreater{} &",
        r"\_\$x\$ \textbar{} {[}y",
    ):
        assert text in latex
    assert files["pdf"].read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(
    ("value", "cell"),
    [(-1.5e-7, r"$-1.5 \times 10^{-7}$"), (-0.0, "$0$"), (9999.7, "$10000$"), (-20.26, "$-20.3$")],
)
def test_latex_sets_numbers_as_numbers(value, cell, tmp_path):
    export(tmp_path / "table.tex", [{"Mean": value}], dict)
    assert rf"{cell} \\" in (tmp_path / "table.tex").read_text().splitlines()


def test_many_aims_of_one_attack_share_a_curve_that_follows_their_worst(weak):
    found = copy.deepcopy(weak.findings)
    first = next(row for row in found["rows"] if row["attack"] == "pgd")
    found["rows"] += [
        first | {"label": f"pgd up={n}", "loss": 9 + n, "paired_mean": -n} for n in range(60)
    ]
    (axes,) = next(iter(draw_report(found).values())).axes
    (line,) = (each for each in axes.lines if each.get_label().startswith("pgd"))
    assert dict(zip(*line.get_data(), strict=True))[first["epsilon"]] == -59


def test_a_report_exports_every_row_and_chart(weak, tmp_path):
    weak.export(tmp_path / "rows.CSV")
    with (tmp_path / "rows.CSV").open(newline="") as stream:
        means = [float(row["Mean"]) for row in csv.DictReader(stream)]
    assert means[3:] == [row["mean"] for row in weak.findings["rows"]]
    weak.export(tmp_path / "charts.pdf")
    assert b"/Count 4" in (tmp_path / "charts.pdf").read_bytes()
    with pytest.raises(ag.AdversarialGymError, match="ends in"):
        weak.export(tmp_path / "rows.xlsx")


def test_a_survival_under_named_attacks_says_that_no_others_were_tried(strong):
    assert "under only pgd queries=4 and the controls" in str(strong)


def test_two_metrics_of_one_name_are_not_compared():
    def audited(factor):
        options = {"epsilons": EPSILONS[:1], "metric": lambda episode: factor * episode.total}
        return audit(partial(Bands, length=4), band_victim(), **options)

    first, same, other = map(audited, (1, 1, 2))
    found = ag.compare({"first": first, "same": same, "other": other}).findings
    assert [(x["agent"], x["setting"]) for x in found["incomparable"]] == [("other", "metric_code")]


def test_envs_that_differ_in_a_list_are_not_compared():
    def audited(leads):
        spec = gym.envs.registration.EnvSpec("Leads-v0", lambda leads: Bands(leads[0], 4))
        return audit(partial(gym.make, spec, leads=leads), band_victim(), epsilons=EPSILONS[:1])

    found = ag.compare({"faint": audited([6]), "plain": audited([60])}).findings
    assert [x["setting"] for x in found["incomparable"]] == ["the env's arguments"]
    assert found["differences"] == []
