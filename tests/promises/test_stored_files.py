"""What a released version stored still opens, and its interrupted runs resume."""

import csv
import json
import re
import shutil
from pathlib import Path

import numpy as np
import photo_toys
import pytest
import torch
from PIL import Image
from stored_kinds import KINDS, REPORTS, TINY, main, observe
from toys import Lamps

import adversarial_gym as ag

VERSIONS = sorted((Path(__file__).parents[1] / "stored").glob("format-*"))
CHECKPOINTS = ("seba", "optimal", "pa-ad", "world-model", "rainbow", "drq-sac")
STUDENTS = ("hardening", "student")
EDITS = ("edits", "procedural-edits", "painted-edits", "backdrop-edits")
ROUNDS = {"seba": 4, "world-model": 2}  # three for the others
HEADER = ("format", "format_version", "kind")


def each_stored(*kinds):
    """Runs a test in each unpacked fixture of these kinds, of every format that has one."""
    files = [file for kind in kinds for x in VERSIONS if (file := x / f"{kind}.zip").exists()]
    names = [f"{file.parent.name}-{file.stem}" for file in files]
    return pytest.mark.parametrize("kind", files, ids=names, indirect=True)


@pytest.fixture
def kind(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.unpack_archive(request.param)
    return request.param.stem


def read(file):
    return json.loads(Path(file).read_text())


def values(file):
    return {key: each for key, each in read(file).items() if key not in HEADER}


def lost(then, now, place=""):
    """Where a stored value is gone or is another. Keys may be added, and so may warnings."""
    if isinstance(then, dict) and isinstance(now, dict):
        gone = [f"{place}/{key}" for key in then.keys() - now.keys()]
        kept = (key for key in then if key in now)
        return gone + [x for key in kept for x in lost(then[key], now[key], f"{place}/{key}")]
    if place == "/warnings":
        return [each for each in then if each not in now]
    if isinstance(then, list) and isinstance(now, list | tuple) and len(then) == len(now):
        pairs = enumerate(zip(then, now, strict=True))
        return [x for index, pair in pairs for x in lost(*pair, f"{place}/{index}")]
    return [] if then == now else [place]


def table(file):
    with Path(file).open(encoding="utf-8", newline="") as stream:
        return list(csv.DictReader(stream))


def films(page):
    """Its pictures of frames. Charts are drawn anew from the values."""
    return set(re.findall(r"image/webp;base64,([\w+/=]+)", Path(page).read_text("utf-8")))


def contents(folder, pattern):
    return {file.read_bytes() for file in Path(folder).rglob(pattern) if file.is_file()}


def test_the_latest_format_has_every_kind():
    assert {file.stem for file in VERSIONS[-1].iterdir()} == set(KINDS)


@each_stored(*CHECKPOINTS, *STUDENTS)
def test_a_checkpoint_does_what_it_did(kind):
    now, then = (
        torch.tensor(each).float()
        for each in (observe(kind, Path("finished/out")), read("finished/observed.json"))
    )
    # Another CPU may round a few pixels the other way.
    assert ((now - then).abs() > 1e-3).float().mean() < 0.01


@each_stored(*STUDENTS)
def test_a_student_keeps_its_proof_and_its_training_when_saved_again(kind):
    stored, student = read("finished/out/manifest.json"), ag.load_victim("finished/out")
    student.save("again")
    for each in (student, ag.load_victim("again")):
        proof = {name: getattr(each.proof, name) for name in ("rows", "random", "failures")}
        assert lost(stored["proof"], proof) == lost(stored["training"], each.training) == []
        assert each.proof.passed == (not stored["proof"]["failures"])
    assert observe(kind, Path("again")) == observe(kind, Path("finished/out"))


@each_stored("hardening")
def test_a_student_exports(kind):
    ag.load_victim("finished/out").export("student.pt2")
    frame = torch.tensor(Lamps(shape=TINY).reset(seed=0)[0])[None]
    action = torch.export.load("student.pt2").module()(frame)[0]
    assert action == np.argmax(read("finished/observed.json"))


@pytest.mark.filterwarnings("ignore::adversarial_gym.AttackWarning")
@pytest.mark.filterwarnings("ignore::adversarial_gym.HardeningWarning")
@each_stored(*CHECKPOINTS, "teacher", "distillation", "hardening")
def test_an_interrupted_training_goes_on_from_its_last_round(kind):
    metrics = Path("run/metrics.jsonl")
    before = metrics.read_text()
    KINDS[kind]()
    assert metrics.read_text().startswith(before)
    rounds = [line for line in metrics.read_text().splitlines() if "td_error" not in line]
    assert len(before.splitlines()) < len(rounds) == ROUNDS.get(kind, 3)
    if kind in ("seba", "optimal", "pa-ad"):
        spent, whole = (read(f"{out}/manifest.json")["training"] for out in ("out", "finished/out"))
        assert spent["spent"]["env_steps"] == whole["spent"]["env_steps"]


@each_stored("seba")
def test_an_interrupted_training_refuses_an_agent_that_answers_otherwise(kind):
    config = ag.SEBAConfig(rounds=3, generator_width=4)
    with pytest.raises(ag.AdversarialGymError, match="another agent"):
        ag.train_seba(Lamps, lambda _: 0, config=config, run_dir="run")


@each_stored(*REPORTS)
def test_a_report_keeps_its_values_and_pictures_when_saved_again(kind):
    stored, report = values("finished/out/report.json"), ag.load_report("finished/out")
    report.save("again")
    assert lost(stored, report.findings) == lost(stored, ag.load_report("again").findings) == []
    assert films("again/report.html") >= films("finished/out/report.html") != set()
    assert str(report)


@each_stored(*REPORTS)
def test_a_reports_gate_fails_what_it_did_and_otherwise_only_asks_for_episodes(kind):
    report, record = ag.load_report("finished/out"), Path("finished/gates.json")
    format_1 = [{"least": least, "within": {}, "passes": not least} for least in (0, 1)]
    for gate in read(record) if record.exists() else format_1:
        reason = report.why_not(gate["least"], **gate["within"])
        if gate["passes"]:
            assert reason is None or re.search("fail_under=|too close", reason), gate
        else:
            assert reason is not None, gate


@each_stored(*REPORTS, "comparison")
def test_the_command_exports_what_it_did(kind):
    files = ["table.csv", "table.md", "table.tex", "figures.pdf"]
    assert main(["export", "finished/out", *files]) == 0
    assert all(Path(file).stat().st_size for file in files)
    if Path("finished/table.csv").exists():
        assert lost(table("finished/table.csv"), table("table.csv")) == []
    else:
        means = [row["mean"] for row in read("finished/out/report.json")["rows"]]
        assert [float(row["Mean"]) for row in table("table.csv")[2:]] == means


@each_stored("comparison")
def test_stored_reports_compare_as_they_did(kind):
    now = ag.compare({"one": "finished/out", "other": "finished/out"}).findings
    changed = lost(values("finished/out/comparison.json"), now)
    assert [each for each in changed if not re.match(r"/differences/\d+/interval", each)] == []


@each_stored(*REPORTS)
def test_a_report_compares_with_those_of_every_format_and_with_a_new_one(kind):
    reports = {"this": "finished/out", "same": "finished/out"}
    for version in VERSIONS:
        shutil.unpack_archive(version / "audit.zip", version.name)
        reports[version.name] = f"{version.name}/finished/out"
    shutil.rmtree("run", ignore_errors=True)
    ag.compare(reports | {"new": KINDS[kind]()}).save("comparison")
    found = read("comparison/comparison.json")
    assert list(found["agents"]) == [*reports, "new"]
    clean = {x["agent"]: x["mean"] for x in found["differences"] if x["condition"] == "Clean"}
    assert clean["same"] == 0
    withheld = {each["agent"] for each in found["incomparable"] if each["withholds"]}
    if read("finished/out/report.json")["format_version"] > 1:  # which did not name its env
        assert clean["new"] == 0
    if kind != "audit":
        assert withheld == {version.name for version in VERSIONS}


@each_stored("audit", "natural-audit")
def test_an_interrupted_audit_reaches_its_report_and_loses_no_file(kind):
    jobs = contents("run", "*/*")
    found, stored = KINDS[kind]().findings, read("finished/out/report.json")
    if kind == "audit":
        assert found["white_box"]["breaks_at"] == stored["white_box"]["breaks_at"] == 8 / 255
    else:
        assert (
            found["factors"]["delay"]["breaks_at"] == stored["factors"]["delay"]["breaks_at"] == 1
        )
    assert found["clean"]["mean"] == stored["clean"]["mean"] == 4
    assert contents("run", "*") >= jobs != set()


@each_stored("edits")
def test_interrupted_edits_keep_the_photos_that_were_done(kind, monkeypatch):
    queries, classify = [], photo_toys.fooled_by_any_edit
    monkeypatch.setattr(
        photo_toys, "fooled_by_any_edit", lambda photo: queries.append(1) or classify(photo)
    )
    stored = read("finished/out/results.json")["summary"].items()
    summary = KINDS["edits"]()["summary"]
    assert [k for k, x in stored if summary[k] != x and "interval" not in k] == []
    assert len(queries) <= 2 * 2 + 5 + 2  # two to check, one to fool, and one that is wrong


@each_stored("procedural-edits")
def test_interrupted_procedural_edits_go_on(kind):
    done, stored = contents("out/photos", "*"), read("finished/out/results.json")["photos"]
    first, *others = KINDS[kind]()["photos"]
    del stored[0]["seconds"]
    assert lost(stored[0], first) == []
    assert [each["status"] for each in others] == [each["status"] for each in stored[1:]]
    assert contents("out/photos", "*") >= done != set()


@each_stored(*EDITS)
def test_finished_edits_keep_their_values_and_pictures_when_run_again(kind, monkeypatch):
    monkeypatch.chdir("finished")
    stored, pictures = read("out/results.json"), contents("out", "*.png")
    KINDS[kind]()
    assert lost(stored["photos"], read("out/results.json")["photos"]) == []
    assert contents("out", "*.png") == pictures
    gallery = Path("out/gallery.html").read_text("utf-8")
    for photo in filter(lambda each: each["success"], stored["photos"]):
        assert all(
            photo[x] in gallery and Path("out", photo[x]).exists() for x in ("original", "edited")
        )


@each_stored("painted-edits")
def test_painted_scenarios_name_the_commit_that_replays_them(kind):
    photos = ag.ImageClassificationEnv("finished/photos", size=64)
    with pytest.raises(ag.AdversarialGymError, match="e4c4a67"):
        ag.SemanticEditWrapper(photos, scenarios="finished/out", verifier=photo_toys.accept)


@each_stored("procedural-edits", "backdrop-edits")
def test_the_procedural_editors_scenarios_give_their_stored_pictures(kind):
    results = read("finished/out/results.json")
    photos = ag.ImageClassificationEnv("finished/photos", size=results["settings"]["shape"][0])
    env = ag.SemanticEditWrapper(photos, scenarios="finished/out", verifier=photo_toys.accept)
    for photo in results["photos"]:
        edited, info = env.reset(options={"index": photo["index"]})
        stored = np.array(Image.open(f"finished/out/{photo['edited']}"), float)
        assert info["scenario"] == photo["scenario"]
        assert np.abs(edited - stored).mean() < 1  # another CPU may move the mask a little


@each_stored("edits")
def test_saved_scenarios_replay(kind):
    toys = {"editor": photo_toys.stamp, "verifier": photo_toys.accept}
    photos = ag.ImageClassificationEnv("photos", size=16)
    edited, info = ag.SemanticEditWrapper(photos, scenarios="finished/out", **toys).reset()
    assert photo_toys.read_stamp(edited) == info["scenario"] == "<script>fog 0"
