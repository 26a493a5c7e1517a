"""The CPU default, with its real networks, on scikit-image's CC0 samples."""

import json
import sys
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
import torchvision
from hypothesis import given
from hypothesis import strategies as st
from photo_toys import PHOTO, accept
from PIL import Image
from scipy.ndimage import binary_dilation, binary_erosion
from skimage import data
from torchvision.transforms.functional import to_tensor
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

from adversarial_gym.cli.main import main
from adversarial_gym.edits.back_ends.choice import choose_back_ends, choose_for_replay
from adversarial_gym.edits.back_ends.procedural.backdrops import NAMES
from adversarial_gym.edits.back_ends.procedural.canvas import decode
from adversarial_gym.edits.back_ends.procedural.editor import ProceduralEditor
from adversarial_gym.edits.back_ends.procedural.kinds import KINDS
from adversarial_gym.edits.back_ends.procedural.phrases import (
    Clause,
    milder_phrases,
    read_phrase,
    write_phrase,
)
from adversarial_gym.edits.back_ends.procedural.proposer import HistoryProposer
from adversarial_gym.edits.back_ends.procedural.scene import Scene
from adversarial_gym.edits.back_ends.procedural.subject import rough_mask
from adversarial_gym.edits.back_ends.procedural.verifier import PlausibilityVerifier
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.photos.labels import resolve_labels
from adversarial_gym.edits.profile import profile
from adversarial_gym.edits.quality import dino_similarity, measure_quality
from adversarial_gym.edits.results import SavedScenarios
from adversarial_gym.edits.scenario import STRATEGIES, Brief, EditError, Trial
from adversarial_gym.edits.search import Search
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.composition import Scenario

CAT, COFFEE = (np.array(Image.fromarray(p).resize((224, 224))) for p in (data.cat(), data.coffee()))


def landscape(width=64, height=64):
    """A red block on grass under a sky, and what is known of it."""
    photo = np.full((height, width, 3), (70, 140, 50))
    photo[: height // 3] = 150, 180, 230
    mask = np.zeros((height, width), np.float32)
    mask[height * 4 // 9 : -height // 5, width // 4 : -width // 4] = 1
    photo[mask > 0] = 190, 50, 40
    shading = np.ones((height, width, 1))
    shading[:, ::2] = 0.8
    shading[: height // 3] = 1
    photo = (photo * shading).astype(np.uint8)
    return photo, Scene(decode(photo), mask, True, True, "a vehicle")


def editor_for(scene):
    editor = ProceduralEditor()
    editor._study, editor.backdrops = lambda _: scene, dict.fromkeys(NAMES, CAT[:100])
    return editor


@pytest.mark.parametrize("size", [(64, 64), (75, 120)])
def test_every_clause_renders_a_repeatable_change_that_grows(size):
    photo, scene = landscape(*size)
    editor = editor_for(scene)
    for kind in KINDS:
        texts = [write_phrase([Clause(kind, rung)]) for rung in (1, len(kind.words))]
        mild, harsh = (editor(photo, text) for text in texts)
        assert (harsh.shape, harsh.dtype) == (photo.shape, np.uint8)
        assert 0 < np.abs(mild - 1.0 * photo).mean() <= np.abs(harsh - 1.0 * photo).mean(), texts
        np.testing.assert_array_equal(mild, editor(photo, f" {texts[0].upper()}."))
        choose_for_replay(SavedScenarios(dict(enumerate(texts))), "procedural", len, "cpu")


def test_materials_and_backgrounds_keep_to_their_own_part_and_the_subjects_shading():
    photo, scene = landscape(128, 128)
    editor, inside = editor_for(scene), binary_erosion(scene.mask, iterations=6)
    for kind in (each for each in KINDS if each.strategy in ("material", "background")):
        edited = editor(photo, write_phrase([Clause(kind, 1)])).astype(int)
        spared = ~binary_dilation(scene.mask) if kind.strategy == "material" else inside
        assert np.abs(edited - photo)[spared].max() <= 1, kind.name
        dark, lit = (edited[:, first::2][inside[:, first::2]].mean() for first in (0, 1))
        assert dark < 0.92 * lit, kind.name


def test_a_backdrop_is_in_focus_and_takes_the_subjects_light():
    photo, scene = landscape(128, 128)
    stripes = np.where(np.arange(128)[None, :, None] % 4 < 2, 220, np.full((128, 1, 3), 120))
    tops = []
    for dimming in (1, 3):
        editor = editor_for(replace(scene, light=decode(photo // dimming)))
        editor.backdrops = {"a wall": stripes.astype(np.uint8)}
        tops.append(editor(photo // dimming, "show it with a wall behind it")[:30])
    assert tops[0].mean(2).std() > 15
    assert tops[1].mean() < 0.75 * tops[0].mean()


def test_another_editor_counts_each_phrase_under_its_own_strategy():
    back_ends = choose_back_ends(lambda photo, _: photo, None, accept, "cpu")
    for kind in KINDS:
        scenario = Scenario(((kind.strategy, write_phrase([Clause(kind, 1)])),))
        assert back_ends.changes(scenario) == [(kind.strategy, kind.strategy)]


def test_a_phrase_that_mixes_weather_and_camera_is_told_apart():
    text = "show it against a very blurred background and shoot it in light fog, with slight glare"
    assert ProceduralEditor().changes(text) == [
        ("camera", "shallow focus"),
        ("weather", "fog"),
        ("camera", "glare"),
    ]


@pytest.mark.parametrize(
    ("strategy", "part"), [("background", np.s_[22:28]), ("material", np.s_[32:48, 20:44])]
)
def test_the_profile_names_what_a_toy_classifier_reads(strategy, part):
    photo, scene = landscape()

    def classify(image):
        now, then = (each[part].mean((0, 1)) / each[part].mean() for each in (image, photo))
        return np.array([0.6, np.linalg.norm(now - then)])

    back_ends = choose_back_ends(editor_for(scene), None, accept, "cpu")
    names = {"label": 0, "class_name": "block", "predicted_name": "other"}
    results = [Search(classify, back_ends, seed=seed).run(photo, 0, "") for seed in range(4)]
    (entry,) = profile([each.summary() | names for each in results])
    assert entry["weakest"] == strategy
    other = "material" if strategy == "background" else "background"
    alone = Search(classify, back_ends, 20, strategies=[other]).run(photo, 0, "")
    assert alone.status == "resisted"
    assert alone.strategies[other]["alone"] < 0.05


@pytest.mark.parametrize("variant", ["full", "no-guidance"])
def test_a_search_without_the_camera_renders_no_camera_effect(variant):
    photo, scene = landscape()
    editor, used = editor_for(scene), set()
    back_ends = choose_back_ends(editor, None, accept, "cpu")

    def propose(brief):
        text = back_ends.proposer(brief)
        used.update(each.strategy for each in editor.changes(text))
        return text

    spied = replace(back_ends, proposer=propose)
    Search(lambda _: np.eye(2)[0], spied, 30, variant, strategies=STRATEGIES[:3]).run(photo, 0, "")
    assert used == {"background", "weather", "material"}


def test_a_photo_that_outlasts_all_phrases_of_a_strategy_resisted():
    photo, scene = landscape()
    editor = editor_for(replace(scene, outdoors=False, has_edges=False))
    back_ends = choose_back_ends(editor, None, accept, "cpu")
    result = Search(lambda _: np.eye(2)[0], back_ends, strategies=["background"]).run(photo, 0, "")
    assert (result.status, result.errors) == ("resisted", [])
    assert result.queries < 10


@given(st.sampled_from(STRATEGIES), st.integers(0, 999))
def test_a_phrase_reads_back_and_its_milder_forms_are_milder(strategy, seed):
    text = HistoryProposer().draw(Brief(PHOTO, "", strategy, [], 0, np.random.default_rng(seed)))
    assert write_phrase(clauses := read_phrase(text)) == text
    for milder in map(read_phrase, milder_phrases(text)):
        assert 0 < sum(each.rung for each in milder) < sum(each.rung for each in clauses)


@pytest.mark.parametrize(
    "text",
    [
        "add heavy rain at dusk",
        "give the subject a soft blue woven finish",
        "change the background to a sharp forest",
        "make the surroundings very dark",
    ],
)
def test_a_painted_scenario_of_format_1_names_the_commit_that_replays_it(text):
    saved = SavedScenarios({0: text}, editor="procedural")
    with pytest.raises(UsageError, match="e4c4a67"):
        choose_for_replay(saved, None, len, "cpu")
    choose_for_replay(saved, lambda photo, _: photo, len, "cpu")  # another editor may know it


def test_an_instruction_that_it_cannot_render_is_an_error():
    with pytest.raises(EditError, match="'make it a zebra'"):
        ProceduralEditor()(CAT, "shoot it in heavy fog and make it a zebra")


def test_the_mask_finds_the_subject_whose_surroundings_become_a_backdrop(tmp_path):
    photo = np.repeat(data.grass()[:224, :224, None] // 4 + 90, 3, 2)
    photo[90:202, 10:122] = CAT[::2, ::2]
    editor = ProceduralEditor()
    editor.gather_backdrops([photo], tmp_path / "backdrops")
    ((place, backdrop),) = editor.backdrops.items()
    assert np.ptp(backdrop, 2).max() == 0  # grey, so none of the cat
    scene = editor._study(photo)
    assert scene.has_edges
    assert scene.mask[100:190, 20:110].mean() > 0.9 > 0.02 > scene.mask[:, 130:].mean()
    dusty = editor(photo, "make the subject very dusty")
    assert np.array_equal(dusty[:, 130:], photo[:, 130:])
    assert np.corrcoef(*(x[100:190, 20:110].mean(2).ravel() for x in (photo, dusty)))[0, 1] > 0.9
    saved = SavedScenarios({0: (text := f"show it with {place} behind it")}, editor=editor.name)
    replay = choose_for_replay(replace(saved, backdrops=tmp_path / "backdrops"), None, len, "cpu")
    assert np.array_equal(replay.edit(photo, text), editor(photo, text))


def test_the_verifier_refuses_wrecks_and_accepts_a_mild_edit():
    verifier, erased = PlausibilityVerifier(), COFFEE.copy()
    erased[10:215, 25:185] = COFFEE.mean((0, 1))
    noise = np.random.default_rng(0).integers(256, size=CAT.shape, dtype=np.uint8)
    assert all(
        verifier(COFFEE, wreck, "", "") for wreck in (noise, 0 * CAT, CAT, erased, COFFEE // 8)
    )
    outline = np.where(rough_mask(CAT, "cpu")[..., None] > 0.5, np.uint8(120), CAT)
    assert "faint" in verifier(CAT, outline, "", "")
    editor = ProceduralEditor()
    stripes = np.where(np.arange(224)[:, None, None] % 16 < 8, (20, 200, 40), (10, 90, 20))
    painted = np.where(rough_mask(COFFEE, "cpu")[..., None] > 0.5, stripes, COFFEE)
    assert verifier(COFFEE, painted.astype(np.uint8), "flat white", "")
    assert (
        verifier(COFFEE, editor(COFFEE, "shoot it slightly out of focus"), "flat white", "") is None
    )


def test_the_proposer_starts_mild_and_learns_which_changes_work():
    rng, history = np.random.default_rng(0), []
    for _ in range(45):
        text = HistoryProposer()(Brief(PHOTO, "", "weather", history, -9, rng, ["weather"]))
        margin = -9 + 4 * sum(x.amount for x in read_phrase(text) if x.kind.name == "haze")
        history.append(Trial(Scenario((("weather", text),)), margin))
    assert sum(each.rung for each in read_phrase(history[0].scenario.text)) <= 3
    assert np.mean(["haze" in trial.scenario.text for trial in history[25:]]) > 0.8
    assert len({trial.scenario for trial in history}) > 35


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_plain_torchvision_model_gets_imagenets_normalisation(dtype):
    model = torchvision.models.shufflenet_v2_x0_5(num_classes=3).to(dtype)
    seen = []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    assert Classifier(model)(np.full((50, 50, 3), 255, np.uint8)).shape == (3,)
    assert seen[0].shape == (1, 3, 224, 224)
    np.testing.assert_allclose(seen[0][0, :, 0, 0].float(), [2.249, 2.429, 2.64], atol=0.01)


@pytest.mark.parametrize("ending", [torch.nn.Identity(), torch.nn.Sigmoid()])
def test_one_output_is_read_as_the_logit_or_the_probability_that_it_is(ending):
    model = torch.nn.Sequential(torch.nn.AdaptiveMaxPool3d(1), ending, torch.nn.Flatten(0))
    classifier = Classifier((model, lambda image: to_tensor(image) - 0.5))
    assert [classifier(np.full((9, 9, 3), x, np.uint8)).argmax() for x in (100, 150)] == [0, 1]


def test_a_head_for_imagenet_21k_numbers_the_labels():
    classes = Classifier(timm.create_model("test_resnet", num_classes=21841)).classes
    found = resolve_labels(["n02123045", "Espresso"], classes).indices
    assert classes[found["n02123045"]].startswith("n02123045 tabby")
    assert classes[found["Espresso"]] == "n07920052 espresso"


def test_a_saved_model_in_half_precision_runs_and_one_without_a_head_is_refused(tmp_path):
    config = ViTConfig(hidden_size=8, num_attention_heads=1, num_hidden_layers=1, image_size=32)
    ViTImageProcessor(size=32).save_pretrained(tmp_path)
    (model := ViTForImageClassification(config).half()).save_pretrained(tmp_path)
    assert Classifier(str(tmp_path))(CAT).shape == (2,)
    model.vit.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="no trained head"):
        Classifier(str(tmp_path))


def test_models_get_their_own_preprocessing():
    size = {"hidden_size": 8, "num_attention_heads": 1, "num_hidden_layers": 1, "image_size": 32}
    model = ViTForImageClassification(ViTConfig(id2label={0: "raw", 1: "ripe"}, **size))
    classifier = Classifier((model, ViTImageProcessor(size=32)))
    grey = np.full((50, 50, 3), 51, np.uint8)
    expected = model.eval()(torch.full((1, 3, 32, 32), -0.6)).logits[0].detach()
    np.testing.assert_allclose(classifier(grey), expected, atol=1e-5)
    assert classifier.classes == ["raw", "ripe"]
    model = timm.create_model("test_resnet")
    scores, side = Classifier(model)(grey), model.pretrained_cfg["input_size"][1]
    assert model.training
    expected = model.eval()(torch.full((1, 3, side, side), -0.6))[0].detach()
    np.testing.assert_allclose(scores, expected, atol=1e-4)


def test_a_model_from_the_hub_scores_as_it_would_unaccelerated():
    name = "resnet18.a1_in1k"
    plain = Classifier(timm.create_model(name, pretrained=True))
    np.testing.assert_allclose(Classifier(f"timm/{name}")(CAT), plain(CAT), atol=1e-3)


def test_the_readmes_example_fools_a_real_classifier_on_the_saved_pixels(tmp_path, capsys):
    name = "timm/resnet18.a1_in1k"
    options = [f"--classifier={name}", "--max-queries=60", "--quality=dinov2"]
    assert main(["edit", f"--out={tmp_path}", *options, "--json"]) == 0
    results, classifier = json.loads(capsys.readouterr().out), Classifier(name)
    fooled = [photo for photo in results["photos"] if photo["success"]]
    assert fooled
    for photo in fooled:
        assert (
            classifier(np.array(Image.open(tmp_path / photo["edited"]))).argmax() != photo["label"]
        )
    assert all(photo["first_success"] <= photo["queries"] and photo["kinds"] for photo in fooled)
    originals, edits = (
        np.stack([Image.open(tmp_path / photo[side]) for photo in fooled])
        for side in ("original", "edited")
    )
    similarity = results["quality"]["dinov2"]["mean"]
    assert similarity == pytest.approx(np.mean(dino_similarity(originals, edits)), abs=1e-3)
    assert 0.5 < similarity < 1


def test_no_reference_scores_are_given_images_as_pyiqa_takes_them(monkeypatch):
    def create_metric(name, device):
        return lambda batch: batch[0, 2].mean() if batch.shape == (1, 3, 224, 224) else None

    monkeypatch.setitem(sys.modules, "pyiqa", SimpleNamespace(create_metric=create_metric))
    found = measure_quality(CAT[None], COFFEE[None], ["musiq"], "cpu")["musiq"]
    assert found["edited"]["mean"] == pytest.approx(COFFEE[..., 2].mean() / 255)
