"""A new threat is one class and one line in the registry."""

import csv
from functools import partial

import pytest
from toys import Bands, band_victim

import adversarial_gym as ag
from adversarial_gym.threats.registry import THREATS
from adversarial_gym.threats.threat import Region, Threat

# A white square lifts the top band by 8 levels at a side of 2, and by 34 at a side of 4.
make_env = partial(Bands, lead=20, length=4)


class Corner(Threat):
    """Anything may be painted on a square at the top left."""

    summary = "a square in the corner of {images} may show anything"
    symbol = "side"
    usual = (1, 2, 4, 8)

    def check(self, strength):
        return int(strength)

    def region(self, clean, strengths, rows):
        low, high = clean.clone(), clean.clone()
        for row, side in enumerate(strengths):
            low[row, :, :side, :side], high[row, :, :side, :side] = 0, 255
        return Region(low, high)

    @staticmethod
    def describe(strength):
        return f"{strength} px"


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    monkeypatch.setitem(THREATS, "corner", Corner)


@pytest.fixture(scope="module")
def report():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(THREATS, "corner", Corner)
        options = {"threat": "corner", "attacks": ["pgd"], "workers": 0, "progress": False}
        return ag.audit(make_env, band_victim(), **options)


def test_it_is_evaluated():
    evaluate = partial(ag.evaluate, make_env, band_victim(), "pgd", threat="corner", progress=False)
    assert evaluate(epsilon=2).mean == 4
    assert evaluate(epsilon=4).mean < 2


def test_a_wrapper_changes_only_its_region():
    env = ag.AdversarialObservationWrapper(
        make_env(), "pgd", victim=band_victim(), threat="corner", epsilon=4
    )
    changed = env.reset(seed=0)[0] != env.clean_observation
    assert changed[:, :4, :4].sum() == changed.sum() > 0


def test_its_audit_finds_the_true_bracket_in_its_own_words(report):
    found, text = report.findings["white_box"], str(report)
    assert (found["survives"], found["breaks_at"]) == (2, 4)
    assert "breaks at side = 4 px" in text
    assert "a square in the corner of the image may show anything" in text
    assert report.findings["failures"] == []
    passed = [report.passes(3.5, epsilon=side) for side in (1, 2, 4, 16)]
    assert passed == [True, True, False, False]


def test_its_report_is_saved_exported_and_compared(report, tmp_path):
    report.save(tmp_path)
    assert ag.load_report(tmp_path) == report
    comparison = ag.compare({"one": report, "other": tmp_path})
    comparison.save(tmp_path)
    verdicts = {
        x["condition"]: x.get("verdict") for x in comparison.findings["agents"]["one"]["rows"]
    }
    assert (verdicts["White-box, 2 px"], verdicts["White-box, 4 px"]) == ("survives", "breaks")
    for each in (comparison, report):
        each.export(tmp_path / "figures.pdf")
        each.export(tmp_path / "table.csv")
        assert "/255" not in str(each)
    with (tmp_path / "table.csv").open(newline="") as stream:
        assert {row["Strength"] for row in csv.DictReader(stream)} == {"0", "1", "2", "4", "8"}
    assert all("ε" not in page.read_text("utf-8") for page in tmp_path.glob("*.html"))


def test_its_report_opens_where_it_is_not_registered(report, tmp_path, monkeypatch):
    report.save(tmp_path)
    monkeypatch.delitem(THREATS, "corner")
    stored = ag.load_report(tmp_path)
    assert "breaks at strength = 4," in str(stored)
    assert (stored.passes(3.5, epsilon=2), stored.passes(3.5)) == (True, False)
    stored.save(tmp_path / "again")
    ag.compare({"one": stored, "other": tmp_path / "again"}).save(tmp_path)
