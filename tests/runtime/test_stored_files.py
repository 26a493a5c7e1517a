import json
import pickle

import pytest
import torch
from toys import untrained

import adversarial_gym as ag
from adversarial_gym.runtime import stored_files
from adversarial_gym.runtime.run_directory import RunDirectory


def weights(folder):
    (file,) = folder.glob("*.safetensors")
    return file


def truncate(file):
    file.write_bytes(file.read_bytes()[:100])


def edit(folder, **changes):
    file = folder / "manifest.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | changes))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: truncate(weights(folder)), "truncated"),
        (lambda folder: weights(folder).write_bytes(pickle.dumps({})), "checksum"),
        (lambda folder: weights(folder).unlink(), "missing"),
        (lambda folder: truncate(folder / "manifest.json"), "truncated"),
        (lambda folder: (folder / "manifest.json").unlink(), "not a checkpoint"),
        (lambda folder: (folder / "manifest.json").write_text("[]"), "not written by"),
        (lambda folder: edit(folder, format_version=99), "Upgrade"),
        (lambda folder: edit(folder, kind="victim"), "not an attack"),
        (lambda folder: edit(folder, network={"image_shape": [4, 8, 8]}), "damaged"),
    ],
)
def test_a_bad_checkpoint_is_refused_by_name(tmp_path, damage, message):
    folder = tmp_path / "my-attack"
    untrained("seba").save(folder)
    damage(folder)
    with pytest.raises(ag.AdversarialGymError, match=f"my-attack.*{message}"):
        ag.load_attack(folder)


def test_a_save_that_dies_leaves_the_previous_checkpoint(tmp_path, monkeypatch):
    stored_files.save_checkpoint(tmp_path, "test", {}, {"x": torch.zeros(1)})
    write = stored_files.write_atomically

    def die_at_the_manifest(file, data):
        if file.name == "manifest.json":
            raise KeyboardInterrupt
        write(file, data)

    monkeypatch.setattr(stored_files, "write_atomically", die_at_the_manifest)
    with pytest.raises(KeyboardInterrupt):
        stored_files.save_checkpoint(tmp_path, "test", {}, {"x": torch.ones(1)})
    assert stored_files.load_checkpoint(tmp_path, "test")[1]["x"] == 0


def test_saving_never_overwrites_something_else(tmp_path):
    (tmp_path / "manifest.json").write_text('{"name": "web app"}')
    with pytest.raises(ag.AdversarialGymError, match="not written by"):
        untrained("seba").save(tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["manifest.json"]


def test_a_folder_that_shadows_a_shipped_name_is_not_silently_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    untrained("seba").save("cheetah-run")
    with pytest.raises(ag.AdversarialGymError, match=r"'\./cheetah-run'"):
        ag.load_attack("cheetah-run")


def test_two_runs_cannot_share_a_folder(tmp_path):
    with RunDirectory(tmp_path, "test", {}), pytest.raises(ag.AdversarialGymError, match="in use"):
        RunDirectory(tmp_path, "test", {}).__enter__()
