import json

import gymnasium as gym
import numpy as np
import photo_toys
import pytest
from gymnasium.utils.env_checker import check_env
from photo_toys import PHOTO, accept, fog_for_all, fooled_by_any_edit, read_stamp, stamp
from PIL import Image

import adversarial_gym as ag
from adversarial_gym.cli.main import main
from adversarial_gym.edits.back_ends.choice import choose_back_ends
from adversarial_gym.edits.results import SavedScenarios
from adversarial_gym.edits.transfer import measure_transfer

TOYS = {"editor": stamp, "proposer": fog_for_all, "verifier": accept}
FLAGS = [f"--{role}=photo_toys:{each.__name__}" for role, each in TOYS.items()]


@pytest.fixture
def photos(tmp_path):
    names = ("0/a.png", "0/<script>b.png", "0/c.png", "1/d.png")
    return photo_toys.write_photos(tmp_path / "photos", *names)


def edit(capsys, photos, *more):
    classifier = "--classifier=photo_toys:fooled_by_any_edit"
    out = f"--out={photos.parent / 'out'}"
    assert main(["edit", str(photos), classifier, "--size=16", out, *FLAGS, "--json", *more]) == 0
    return json.loads(capsys.readouterr().out)


def test_reset_gives_the_edit_and_the_reward_stays_the_true_classs(photos):
    env = ag.SemanticEditWrapper(
        ag.ImageClassificationEnv(photos, size=16), fooled_by_any_edit, **TOYS
    )
    observation, info = env.reset()
    assert (info["success"], info["scenario"], info["queries"]) == (
        True,
        read_stamp(observation),
        2 + 3,  # the photo twice, and its edit three times
    )
    assert info["back_ends"] == {"editor": "stamp", "proposer": "fog_for_all", "verifier": "accept"}
    last, reward, *_ = env.step(0)
    assert (reward, read_stamp(last)) == (1, info["scenario"])
    check_env(env, skip_render_check=True)


class OwnEnv(gym.Env):
    """Float, channels first, and a new photo at each step."""

    observation_space = gym.spaces.Box(-1, 1, (3, 16, 16), np.float32)
    action_space = gym.spaces.Discrete(2)

    def __init__(self, truth=0):
        self.truth, self.shown = truth, 0

    def reset(self, *, seed=None, options=None):
        return self.step(0)[0], {"truth": self.truth}

    def step(self, action):
        self.shown += 1
        photo = (PHOTO + self.shown).transpose(2, 0, 1) / 127.5 - 1
        return photo.astype(np.float32), 0.0, False, False, {"truth": self.truth}


def test_it_works_on_a_users_own_env():
    env = ag.SemanticEditWrapper(OwnEnv(), fooled_by_any_edit, label="truth", **TOYS)
    for observation, *_, info in (env.reset(), env.step(0)):
        assert observation in env.observation_space
        photo = ((observation + 1) * 127.5).round().astype(np.uint8).transpose(1, 2, 0)
        assert read_stamp(photo) == info["scenario"] == "<script>fog 0"
    with pytest.raises(ag.AdversarialGymError, match="label="):
        ag.SemanticEditWrapper(OwnEnv(), fooled_by_any_edit, **TOYS).reset()


def test_near_zero_accuracy_warns_of_a_mismatch(photos, capsys):
    env = ag.SemanticEditWrapper(OwnEnv(1), fooled_by_any_edit, label="truth", **TOYS)
    with pytest.warns(ag.AttackWarning, match="count from 0"):
        [env.reset() for _ in range(10)]
    (photos / "labels.csv").write_text("file,label\n0/a.png,1")
    assert "count from 0" in edit(capsys, photos)["summary"]["warnings"][0]


def test_the_command_saves_exact_pngs_and_a_page_that_shows_names_as_text(photos, capsys):
    (photos / "0/broken.heic").write_text("?")
    results, out = edit(capsys, photos), photos.parent / "out"
    expected = {"fooled": 3, "misclassified": 1, "unreadable": 1, "success_rate": 1}
    assert expected.items() <= results["summary"].items()
    assert json.loads((out / "results.json").read_text())["photos"] == results["photos"]
    first = results["photos"][0]
    assert read_stamp(np.array(Image.open(out / first["edited"]))) == first["scenario"]
    page = (out / "gallery.html").read_text()
    assert "<script" not in page
    assert "&lt;script&gt;b.png" in page
    assert first["edited"] in page
    assert "tench" not in page  # ImageNet's class 0, which a two-class model does not have


def test_photos_whose_edits_were_all_refused_did_not_resist(photos, capsys, monkeypatch):
    monkeypatch.setattr(photo_toys, "accept", lambda *_: "No.")
    summary = edit(capsys, photos, "--max-queries=4")["summary"]
    assert summary["success_rate"] == 0
    assert (summary["unverified"], summary["resisted"]) == (3, 0)


def test_the_command_resumes_without_repeating_work(photos, capsys, monkeypatch):
    calls = []

    def interrupted_once(photo):
        calls.append(photo)
        if len(calls) == 11:
            raise KeyboardInterrupt
        return fooled_by_any_edit(photo)

    monkeypatch.setattr(photo_toys, "fooled_by_any_edit", interrupted_once)
    with pytest.raises(AssertionError, match="130"):
        edit(capsys, photos)
    assert "2 of 4 searches" in (photos.parent / "out/gallery.html").read_text()
    assert edit(capsys, photos)["summary"]["fooled"] == 3
    assert len(calls) == 11 + 2 * 2 + 5 + 2  # two check each photo that was done
    with pytest.raises(AssertionError, match="2 == 0"):
        edit(capsys, photos, "--max-queries=9")
    assert "other settings" in capsys.readouterr().err


def test_saved_scenarios_replay_with_no_queries_and_transfer(photos, capsys):
    edit(capsys, photos)
    unseen = ag.ImageClassificationEnv(photo_toys.write_photos(photos, *"wxyz", "0/e.png"), size=16)
    env = ag.SemanticEditWrapper(unseen, scenarios=photos.parent / "out", **TOYS)
    observation, info = env.reset(options={"index": 3})
    assert (read_stamp(observation), info["queries"], info["file"]) == (
        "<script>fog 0",
        0,
        "0/e.png",
    )
    assert env.reset()[1]["status"] == "no-scenario"
    found = edit(capsys, photos, f"--replay={photos.parent / 'out'}")
    # One photo gave the scenario. The class that has none counts as not fooled, though it is wrong.
    assert (found["photos"], found["covered"]) == (4, 3)
    assert (found["transferred"]["rate"], found["wrong_unedited"]["rate"]) == (0.75, 0.25)


def test_weights_that_are_read_from_a_file_are_never_served_old_results(
    photos, capsys, monkeypatch
):
    (weights := photos.parent / "weights").write_text("0")
    monkeypatch.setattr(
        photo_toys,
        "fooled_by_any_edit",
        lambda x: [1, float(weights.read_text()) + 0.9 * bool(read_stamp(x))],
    )
    assert edit(capsys, photos, "--max-queries=4")["summary"]["resisted"] == 3
    weights.write_text("0.5")
    assert edit(capsys, photos, "--max-queries=4")["summary"]["fooled"] == 3


def test_the_profile_counts_each_strategy_and_gives_the_papers_a_figure(
    photos, capsys, monkeypatch
):
    def classify(photo):
        """The first photo falls to a material, the second to the camera, and the third to none."""
        number = [np.array_equal(photo[8:], each[8:]) for each in originals].index(True)
        text = read_stamp(photo)
        return [4, ("weather" in text) + 5 * (("material", "camera", "?", "?")[number] in text)]

    originals = [np.array(Image.open(file)) for file in sorted(photos.rglob("*.png"))]
    monkeypatch.setattr(photo_toys, "fooled_by_any_edit", classify)
    monkeypatch.setattr(photo_toys, "fog_for_all", lambda x: f"{x.strategy} {len(x.history)}")
    chosen = [f"--strategy={each}" for each in ("camera", "material", "weather")]
    results = edit(capsys, photos, "--max-queries=20", *chosen)
    assert results["settings"]["strategies"] == ["weather", "material", "camera"]
    summary = results["summary"]
    (entry,) = summary["profile"]
    counts = {name: (row["fooled"], row["photos"]) for name, row in entry["strategies"].items()}
    assert counts == {"weather": (0, 3), "material": (1, 3), "camera": (1, 2)}
    assert entry["strategies"]["weather"]["alone"] == 0.25
    material = entry["strategies"]["material"]
    assert material["interval"] == pytest.approx([0.0084, 0.9057], abs=1e-4)
    assert material["taken_for"] == {"class (1)": 1}
    assert (summary["fooled"], summary["without_camera"]["fooled"]) == (2, 1)
    page = (photos.parent / "out/gallery.html").read_text()
    assert "1% to 91%" in page
    assert "Without a camera effect, on 1 of 3" in page
    with pytest.raises(AssertionError, match="2 == 0"):
        edit(capsys, photos, "--max-queries=20", "--strategy=weather")
    assert "strategies was" in capsys.readouterr().err


def test_noisy_scores_are_reported(photos):
    rng = np.random.default_rng(0)
    env = ag.ImageClassificationEnv(photos, size=16)
    env = ag.SemanticEditWrapper(env, lambda _: [9, rng.random()], max_queries=9, **TOYS)
    with pytest.warns(ag.AttackWarning, match="different scores"):
        assert env.reset()[1]["status"] == "resisted"


def test_a_classs_best_scenario_raised_the_margin_most():
    common = {"success": True, "label": 0, "classes": 1000, "class_name": "tench", "margin": 1}
    photos = [
        common | {"scenario": text, "fingerprint": text, "clean_margin": clean}
        for text, clean in (("fog", -1), ("rust", -5), ("rain", -5))
    ]
    saved = SavedScenarios.of(photos)
    assert (saved.by_class, saved.sources) == ({0: "rust"}, {"rust"})


def test_a_class_keeps_its_scenario_when_it_is_numbered_anew():
    saved = SavedScenarios({0: "fog", 1: "rain"}, names={0: "bud", 1: "leaf"})
    assert [saved.of_class(*each) for each in ((0, "Leaf"), (1, "stem"), (1, ""))] == [
        "rain",
        None,
        "rain",
    ]


@pytest.mark.parametrize(("name", "other"), [("goldfish", "Carassius auratus"), ("sku", "SKU")])
def test_a_scenario_from_a_thousand_classes_goes_to_no_other_class(name, other):
    photo = {"success": True, "label": 1, "classes": 1000, "class_name": name, "margin": 1}
    saved = SavedScenarios.of([photo | {"scenario": "fog", "fingerprint": ""}])
    asked = (1, "", 1000), (1, name), (7, other, 9), (1, "leaf", 2), (1, "leaf")
    assert [saved.of_class(*each) for each in asked] == ["fog", "fog", "fog", None, None]
    with pytest.raises(ag.AdversarialGymError, match="1000 classes, and this one has 2"):
        saved.of_class(1, "", 2)


def test_transfer_leaves_the_source_out_at_another_size(photos, capsys):
    edit(capsys, photos)
    found = edit(capsys, photos, f"--replay={photos.parent / 'out'}", "--size=24")
    assert (found["photos"], found["covered"]) == (3, 2)


def test_transfer_checks_the_classes_and_counts_no_lucky_answer_as_new(tmp_path):
    env = ag.ImageClassificationEnv(photo_toys.write_photos(tmp_path, "bud/a.png", "x/b.png"))
    saved, back_ends = SavedScenarios({0: "fog"}), choose_back_ends(**TOYS, device="cpu")
    with pytest.raises(ag.AdversarialGymError, match="numbered for 2 classes"):
        measure_transfer(env, saved, lambda _: np.eye(3)[0], back_ends)
    margins = iter([-1, -1, 2])
    found = measure_transfer(env, saved, lambda _: np.array([0, next(margins, -1)]), back_ends)
    assert (found["transferred"]["rate"], found["newly_fooled_and_verified"]["rate"]) == (0.5, 0)


def test_splits_results_and_a_missing_first_photo_are_not_misread(tmp_path):
    photo_toys.write_photos(tmp_path, "a/seg_train/bud/1.png", "a/seg_test/bud/2.png")
    with pytest.raises(ag.AdversarialGymError, match="splits"):
        ag.ImageClassificationEnv(tmp_path / "a")
    photo_toys.write_photos(
        tmp_path, "b/0/1.png", "b/edits/photos/2.png", "b/edits/run/manifest.json"
    )
    assert ag.ImageClassificationEnv(tmp_path / "b").num_photos == 1
    (tmp_path / "b/labels.csv").write_text("gone.png,0\n1.png,0")
    assert ag.ImageClassificationEnv(tmp_path / "b").num_photos == 2
