"""The CPU default, with its real networks, on scikit-image's CC0 samples."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import timm
import torch
from photo_toys import PHOTO
from PIL import Image
from skimage import data
from transformers import ViTConfig, ViTForImageClassification, ViTImageProcessor

from adversarial_gym.cli.main import main
from adversarial_gym.core.composition import Scenario
from adversarial_gym.edits.back_ends.procedural.editor import (
    PHRASES,
    ProceduralEditor,
    draw_instruction,
)
from adversarial_gym.edits.back_ends.procedural.proposer import HistoryProposer
from adversarial_gym.edits.back_ends.procedural.subject import SubjectVerifier, subject_mask
from adversarial_gym.edits.classifier import Classifier
from adversarial_gym.edits.quality import measure_quality
from adversarial_gym.edits.scenario import Brief, EditError, Trial

CAT, COFFEE = (np.array(Image.fromarray(p).resize((224, 224))) for p in (data.cat(), data.coffee()))


@pytest.mark.parametrize("size", [(64, 64), (75, 120)])
def test_every_word_renders_a_repeatable_change(size):
    photo, editor, seen = np.array(Image.fromarray(COFFEE).resize(size)), ProceduralEditor(), set()
    for text, phrase in PHRASES.items():
        if words := {(phrase.effect, word) for word in phrase.arguments} - seen:
            seen |= words
            edited = editor(photo, text)
            assert (edited.shape, edited.dtype) == (photo.shape, np.uint8)
            assert (edited != photo).any(), text
            np.testing.assert_array_equal(edited, editor(photo, f" {text.upper()}."))


def test_an_instruction_that_it_cannot_render_is_an_error():
    with pytest.raises(EditError, match="'make it a zebra'"):
        ProceduralEditor()(CAT, "add heavy rain at dusk and make it a zebra")


def test_the_mask_finds_the_subject_and_recolouring_keeps_its_shading():
    photo = np.repeat(data.grass()[:224, :224, None] // 4 + 90, 3, 2)
    photo[60:172, 40:152] = CAT[::2, ::2]
    mask = subject_mask(photo, "cpu")
    assert mask[70:160, 50:140].mean() > 0.9
    assert mask[:, 170:].mean() < 0.1
    before, after = (
        each[70:160, 50:140].reshape(-1, 3)
        for each in (photo, ProceduralEditor()(photo, "give the subject a bold blue matte finish"))
    )
    assert after.mean(0).argmax() == 2
    assert np.corrcoef(before.mean(1), after.mean(1))[0, 1] > 0.9


def test_the_verifier_refuses_wrecks_and_accepts_a_mild_edit():
    verifier, erased = SubjectVerifier(), COFFEE.copy()
    erased[10:215, 25:185] = COFFEE.mean((0, 1))
    noise = np.random.default_rng(0).integers(256, size=CAT.shape, dtype=np.uint8)
    assert all(
        verifier(COFFEE, wreck, "", "") for wreck in (noise, 0 * CAT, CAT, erased, COFFEE // 8)
    )
    outline = np.where(subject_mask(CAT, "cpu")[..., None] > 0.5, np.uint8(120), CAT)
    assert "faint" in verifier(CAT, outline, "", "")
    assert verifier(COFFEE, ProceduralEditor()(COFFEE, "add light rain at sunset"), "", "") is None


def test_the_proposer_learns_which_words_work():
    rng, history = np.random.default_rng(0), []
    for _ in range(45):
        text = HistoryProposer()(Brief(PHOTO, "", "weather", history, -9, rng))
        margin = -9 + 3 * ("at dusk" in text) + 3 * ("hail" in text or "snow" in text)
        history.append(Trial(Scenario((("weather", text),)), margin))
    by_chance = np.mean(["at dusk" in draw_instruction("weather", rng) for _ in range(99)])
    assert np.mean(["at dusk" in trial.scenario.text for trial in history[25:]]) > 3 * by_chance
    assert len({trial.scenario for trial in history}) == 45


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
    assert 0.5 < results["quality"]["dinov2"]["mean"] < 1


def test_no_reference_scores_are_given_images_as_pyiqa_takes_them(monkeypatch):
    def create_metric(name, device):
        return lambda batch: batch[0, 2].mean() if batch.shape == (1, 3, 224, 224) else None

    monkeypatch.setitem(sys.modules, "pyiqa", SimpleNamespace(create_metric=create_metric))
    found = measure_quality(CAT[None], COFFEE[None], ["musiq"], "cpu")["musiq"]
    assert found["edited"]["mean"] == pytest.approx(COFFEE[..., 2].mean() / 255)
