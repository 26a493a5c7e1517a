import numpy as np
import photo_toys
import pytest
import stored_kinds
import timm
import torch
from gymnasium.utils.env_checker import check_env
from photo_toys import accept, fog_for_all, stamp, write_photos
from PIL import Image

import adversarial_gym as ag
from adversarial_gym.runtime.photos import read_photo

RAMP = np.add.outer(np.arange(32) * 5, np.arange(32) * 2).astype(np.uint8)
GREY = Image.fromarray(RAMP)


def labels(source, **options):
    env = ag.ImageClassificationEnv(source, **options)
    return {each["file"]: each["label"] for each in map(env.describe, range(env.num_photos))}


def rotated():
    exif = Image.Exif()
    exif[0x0112] = 6
    return GREY.transpose(Image.Transpose.ROTATE_90), {"exif": exif}


@pytest.mark.parametrize(
    ("name", "image", "options"),
    [
        ("a.JPG", *rotated()),
        ("a.jpeg", GREY.convert("CMYK"), {}),
        ("a.png", GREY.convert("RGBA"), {}),
        ("a.png", GREY.convert("LA"), {}),
        ("a.gif", GREY.convert("P"), {}),
        ("a.png", Image.fromarray(RAMP.astype(np.uint16) * 257), {}),
        ("a.tif", Image.fromarray(RAMP.astype(np.float32) / 255), {}),
        ("a.WEBP", GREY, {}),
        ("a.jpg", GREY.resize((3200, 3200)), {}),
        ("a.bmp", Image.fromarray(np.pad(RAMP, ((0, 0), (16, 16)), "edge")), {}),
    ],
)
def test_a_photo_reads_the_same_however_it_was_saved(tmp_path, name, image, options):
    (tmp_path / "pizza").mkdir()
    image.save(tmp_path / "pizza" / name, **options)
    photo, info = ag.ImageClassificationEnv(tmp_path, size=32).reset()
    assert np.abs(photo.astype(int) - RAMP[..., None]).mean() < 2
    assert (photo.shape, info["label"]) == ((32, 32, 3), 963)


def test_a_transparent_pixel_fills_the_photo_with_white(tmp_path):
    Image.new("RGBA", (1, 1)).save(tmp_path / "a.png")
    assert (read_photo(tmp_path / "a.png", 224) == np.full((224, 224, 3), 255)).all()


@pytest.mark.parametrize(
    "text",
    [
        "file,label\nin/a.png,963\nin/b.png,0\n",
        "\ufeffMy photos\r\n\r\nLabel ; File Name\r\n963.0; in\\a.png\r\n;\r\n0;in/b.png",
        "file,label\nin/a.png,963\nin/b.png,0\nTotal,963\n",
        "ImageId,Class\nin/a,963\nb,0\n",
        "in/a.png 963\nin/b.png 0\n",
        "truth;shot\n963;a.png\n0;b.png\n",
        "file,label\nin/a.png,9.63E+02\nin/b.png,0.00E+00",
        "id\timage\tclass\n1\tA.PNG\tPizza\n2\tb\tTinca_tinca\n",
        'file,label\n"in/a.png",n07873807\nin/b.png,"tench, Tinca tinca"\nin/a.png,n07873807\n',
    ],
)
def test_a_label_file_reads_the_same_however_it_was_saved(tmp_path, text):
    write_photos(tmp_path, "in/a.png", "in/b.png").joinpath("labels.csv").write_text(text)
    assert labels(tmp_path / "labels.csv") == labels(tmp_path) == {"in/a.png": 963, "in/b.png": 0}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a.png,1", "no header"),
        (b"file,label\n", "no labelled photo"),
        (b"file,label\na.png,\n", "line 2"),
        (b"file,label\na.png,1\na.png,2", "both 1 and 2"),
        (b"file,label\na.png,crane", "may be any of"),
        (b"file,label\na.png,pizza\nb.png,pitza", "'pitza' is not one of ImageNet's"),
        (b"file,label\na.png,-1", "'-1' is not"),
        ("file,label\na.png,1".encode("utf-16"), "UTF-8"),
    ],
)
def test_a_label_file_that_is_wrong_or_ambiguous_says_why(tmp_path, text, message):
    (tmp_path / "labels.csv").write_bytes(text)
    with pytest.raises(ag.AdversarialGymError, match=message):
        labels(tmp_path)


def test_class_folders_pass_over_stray_files(tmp_path):
    write_photos(tmp_path, "ripe/a.png", "raw/deep/b.png", "raw/._b.png", "__MACOSX/raw/c.png")
    (tmp_path / "raw" / "Thumbs.db").touch()
    (tmp_path / "notes.txt").touch()
    assert labels(tmp_path) == {"raw/deep/b.png": 0, "ripe/a.png": 1}
    assert labels(tmp_path, classes=["Ripe", "rotten", "Raw"]) == {
        "raw/deep/b.png": 2,
        "ripe/a.png": 0,
    }


def test_the_env_pays_for_the_class_and_skips_what_it_cannot_read(tmp_path):
    write_photos(tmp_path, "3/a.png", "7/c.png").joinpath("3/b.jpg").write_text("not a photo")
    env = ag.ImageClassificationEnv(tmp_path)
    assert env.reset(seed=1)[1]["file"] == "3/a.png"
    assert env.step(3)[1:4] == (1, True, False)
    with pytest.warns(UserWarning, match="b.jpg"):
        assert env.reset()[1]["label"] == 7
    assert env.step(3)[1] == 0
    (tmp_path / "3/b.jpg").unlink()
    check_env(ag.ImageClassificationEnv(tmp_path, render_mode="rgb_array"), skip_render_check=True)


def test_whole_names_match_in_any_case_and_unicode_form(tmp_path):
    write_photos(tmp_path, "cats/a.png", "Cats/b.png", "cafe\u0301/c.png", "butterfly fish/d.png")
    assert labels(tmp_path)["cats/a.png"] == labels(tmp_path)["Cats/b.png"]
    found = labels(tmp_path, classes=["caf\u00e9", "butterfly", "Butterfly_Fish", "CATS"])
    assert sorted(found.values()) == [0, 2, 3, 3]
    with pytest.raises(ag.AdversarialGymError, match="'butterfly fish' is not one of"):
        labels(tmp_path, classes=["caf\u00e9", "butterfly", "cats"])


def test_a_data_sets_splits_are_not_its_classes(tmp_path):
    write_photos(tmp_path, "train/raw/a.png", "val/raw/b.png")
    with pytest.raises(ag.AdversarialGymError, match="splits"):
        labels(tmp_path)


def statuses(folder, classifier):
    toys = {"editor": stamp, "proposer": fog_for_all, "verifier": accept, "max_queries": 2}
    env = ag.SemanticEditWrapper(ag.ImageClassificationEnv(folder, size=32), classifier, **toys)
    return [env.reset()[1]["status"] for _ in range(2)]


def test_a_missing_class_folder_shifts_no_index(tmp_path):
    write_photos(tmp_path, "birds/a.png", "dogs/b.png")
    with pytest.raises(ag.AdversarialGymError, match=r"numbered for 2 classes.*has 3"):
        statuses(tmp_path, lambda photo: [0, 0, 1])


def test_a_models_own_order_counts_and_one_output_is_a_probability(tmp_path):
    write_photos(tmp_path, "bad/a.png", "good/a.png")
    model = timm.create_model("test_resnet", num_classes=2)
    model.pretrained_cfg["label_names"] = ["good", "bad"]
    model.fc.weight.data.zero_()
    model.fc.bias.data.copy_(torch.tensor([1.0, 0.0]))
    assert (
        statuses(tmp_path, model)
        == statuses(tmp_path, lambda _: 0.8)
        == ["misclassified", "resisted"]
    )
    with pytest.raises(ag.AdversarialGymError, match="sigmoid"):
        statuses(tmp_path, lambda _: 3.0)


def test_a_second_run_loses_no_results_and_serves_no_stale_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert stored_kinds.edits()["summary"]["fooled"] == 3
    finished = (tmp_path / "out/results.json").read_bytes()
    monkeypatch.setattr(photo_toys, "fooled_by_any_edit", lambda photo: 1 / 0)
    with pytest.raises(KeyboardInterrupt):  # how that helper reports a failed command
        stored_kinds.edits()
    assert (tmp_path / "out/results.json").read_bytes() == finished
    monkeypatch.setattr(photo_toys, "fooled_by_any_edit", lambda photo: [0, 1])
    assert stored_kinds.edits()["summary"]["misclassified"] == 3
