"""What a released version stored still opens, and its interrupted runs resume."""

import json
import shutil
from pathlib import Path

import photo_toys
import pytest
import torch
from stored_kinds import KINDS, observe
from toys import Lamps, lamp_policy

import adversarial_gym as ag

VERSIONS = sorted((Path(__file__).parents[1] / "stored").glob("format-*"))
CHECKPOINTS = ("seba", "optimal", "pa-ad", "world-model", "rainbow", "drq-sac")
ROUNDS = {"seba": 4, "world-model": 2}  # three for the others


@pytest.fixture(params=VERSIONS, ids=lambda folder: folder.name)
def unpack(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return lambda kind: shutil.unpack_archive(request.param / f"{kind}.zip")


def read(file):
    return json.loads(Path(file).read_text())


@pytest.mark.parametrize("kind", CHECKPOINTS)
def test_a_checkpoint_does_what_it_did(unpack, kind):
    unpack(kind)
    now, then = (
        torch.tensor(each).float()
        for each in (observe(kind, Path("finished/out")), read("finished/observed.json"))
    )
    # Another CPU may round a few pixels the other way.
    assert ((now - then).abs() > 1e-3).float().mean() < 0.01


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.parametrize("kind", [*CHECKPOINTS, "teacher", "distillation"])
def test_an_interrupted_training_goes_on_from_its_last_round(unpack, kind):
    unpack(kind)
    metrics = Path("run/metrics.jsonl")
    before = metrics.read_text()
    KINDS[kind]()
    assert metrics.read_text().startswith(before)
    rounds = [line for line in metrics.read_text().splitlines() if "td_error" not in line]
    assert len(before.splitlines()) < len(rounds) == ROUNDS.get(kind, 3)
    if kind in ("seba", "optimal", "pa-ad"):
        spent, whole = (read(f"{out}/manifest.json")["training"] for out in ("out", "finished/out"))
        assert spent["spent"]["env_steps"] == whole["spent"]["env_steps"]


def test_an_interrupted_training_refuses_an_agent_that_answers_otherwise(unpack):
    unpack("seba")
    config = ag.SEBAConfig(rounds=3, generator_width=4)
    with pytest.raises(ag.AdversarialGymError, match="another agent"):
        ag.train_seba(Lamps, lambda x: 1 - lamp_policy(x), config=config, run_dir="run")


def test_an_interrupted_audit_reaches_its_report(unpack):
    unpack("audit")
    found, stored = KINDS["audit"]().findings, read("finished/out/report.json")
    assert found["white_box"]["breaks_at"] == stored["white_box"]["breaks_at"] == 8 / 255
    assert found["clean"]["mean"] == stored["clean"]["mean"] == 4


def test_interrupted_edits_keep_the_photos_that_were_done(unpack, monkeypatch):
    unpack("edits")
    queries, classify = [], photo_toys.fooled_by_any_edit
    monkeypatch.setattr(
        photo_toys, "fooled_by_any_edit", lambda photo: queries.append(1) or classify(photo)
    )
    assert (
        KINDS["edits"]()["summary"].items() >= read("finished/out/results.json")["summary"].items()
    )
    assert len(queries) == 2 * 2 + 2 + 1  # two to check, one to fool, and one that is wrong


def test_saved_scenarios_replay(unpack):
    unpack("edits")
    toys = {"editor": photo_toys.stamp, "verifier": photo_toys.accept}
    photos = ag.ImageClassificationEnv("photos", size=16)
    edited, info = ag.SemanticEditWrapper(photos, scenarios="finished/out", **toys).reset()
    assert photo_toys.read_stamp(edited) == info["scenario"] == "<script>fog 0"
