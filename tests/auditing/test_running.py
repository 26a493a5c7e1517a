"""Resuming, workers, files and the command."""

import errno
import importlib.metadata
import json
import os
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import toys
from gymnasium import spaces
from toys import BandReader, Bands, band_policy, band_victim

import adversarial_gym as ag
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.cli.main import main
from adversarial_gym.learning.loop import Trainer
from adversarial_gym.runtime import stored_files

pytestmark = pytest.mark.usefixtures("few_episodes")

SHORT = partial(Bands, length=4)
audit = partial(ag.audit, workers=0, progress=False)
SMALL = {"attacks": ["pgd"], "epsilons": [2 / 255, 8 / 255], "episodes": 2}
COMMAND = "audit toys:Bands --victim toys:victim --attack pgd:queries=4 --workers 0 --episodes 2"


@pytest.fixture
def started(monkeypatch):
    """The jobs that have begun. The one whose number is first in `started.stops` is interrupted."""
    jobs, work = type("Jobs", (list,), {"stops": []})(), Context.work

    def counted(self, share, home):
        def run(engine):
            jobs.append(share)
            if len(jobs) in jobs.stops:
                raise KeyboardInterrupt
            return work(self, share, home)(engine)

        return run

    monkeypatch.setattr(Context, "work", counted)
    return jobs


def interrupt(started, *arguments, **options):
    started.stops = [len(started) + 4]
    with pytest.raises(KeyboardInterrupt):
        audit(*arguments, **options)


def test_interruptions_lose_no_job_and_change_no_finding(tmp_path, started, monkeypatch):
    options = {**SMALL, "attacks": ["seba", "pgd"], "env_steps": 400}
    whole, save, saves = audit(SHORT, band_victim(), **options), Trainer.save, []
    needed = len(started)

    def interrupted_save(self, **more):
        saves.append(self.done)
        if len(saves) == 2:  # a round's work is done, and lost
            raise KeyboardInterrupt
        save(self, **more)

    monkeypatch.setattr(Trainer, "save", interrupted_save)
    started.stops = [needed + 2, needed + 4, needed + 6]
    for _ in range(4):  # and once within the training
        with pytest.raises(KeyboardInterrupt):
            audit(SHORT, band_victim(), run_dir=tmp_path, **options)
    assert audit(SHORT, band_victim(), run_dir=tmp_path, **options).findings == whole.findings
    assert len(started) == 2 * needed + 4


def test_a_finished_audit_measures_again(tmp_path, started):
    audit(SHORT, band_victim(), run_dir=tmp_path, **SMALL)
    needed = len(started)
    audit(SHORT, band_victim(), run_dir=tmp_path, **SMALL)
    assert len(started) == 2 * needed


def test_a_clone_that_was_never_installed_can_audit(tmp_path, monkeypatch):
    find = importlib.metadata.distribution
    monkeypatch.setattr(importlib.metadata, "distribution", lambda x: find(x.replace("-gym", "-0")))
    versions = audit(SHORT, band_victim(), run_dir=tmp_path, **SMALL).findings["versions"]
    assert versions["adversarial-gym"] == ag.__version__


@pytest.mark.parametrize("change", ["weights", "code", "env", "settings"])
def test_after_a_change_an_interrupted_audit_starts_afresh(tmp_path, started, change):
    interrupt(started, SHORT, band_victim(), run_dir=tmp_path, **SMALL)
    reader = BandReader((lambda x: x + 0) if change == "code" else None)
    reader.gain.data *= 1.001 if change == "weights" else 1  # no action changes
    make_env = partial(Bands, 7, 4) if change == "env" else SHORT
    victim, seed = ag.victim_from_module(reader, "logits"), int(change == "settings")
    audit(make_env, victim, run_dir=tmp_path, seed=seed, **SMALL)
    assert started[4] == started[0]


def test_unstated_settings_come_from_an_unfinished_folder(tmp_path, started):
    interrupt(started, SHORT, band_victim(), run_dir=tmp_path, seed=5, **SMALL)
    report = audit(SHORT, band_victim(), run_dir=tmp_path)
    assert started[4] == started[3]
    assert (report.findings["settings"]["seed"], report.findings["epsilons"]) == (
        5,
        SMALL["epsilons"],
    )
    assert "seed=5" in str(report)


def test_workers_give_the_same_findings_even_if_one_is_killed(tmp_path):
    parent, marker = os.getpid(), tmp_path / "killed"

    def policy(observation):
        if os.getpid() != parent and not marker.exists():
            marker.touch()
            os._exit(9)
        return band_policy(observation)

    options = {**SMALL, "attacks": ["steer"], "epsilons": [8 / 255]}
    one, two = (audit(SHORT, policy, **options, workers=count) for count in (0, 2))
    assert marker.exists()
    assert one.findings == two.findings


def test_a_batch_plays_every_seed_once():
    report = audit(SHORT, band_victim(), batch=3, **SMALL)
    for row in report.findings["rows"]:
        assert [each["seed"] for each in row["episodes"]] == list(range(len(row["episodes"])))
    assert report.findings["white_box"]["breaks_at"] == 8 / 255


def test_the_run_folder_keeps_no_raw_frames(tmp_path):
    class Large(Bands):
        observation_space = spaces.Box(0, 255, (3, 160, 160), np.uint8)

        def draw(self):
            return super().draw().repeat(10, 1).repeat(10, 2)

    def policy(observation):
        return band_policy(observation[:, ::10, ::10])

    audit(Large, policy, attacks=[], epsilons=[1 / 255], episodes=2, run_dir=tmp_path)
    assert sum(file.stat().st_size for file in tmp_path.rglob("*")) < 20 * 3 * 160 * 160


def test_the_page_stands_alone_and_shows_names_as_text(tmp_path):
    report = audit(type("<script>Bands", (Bands,), {}), band_victim(), **SMALL)
    report.save(tmp_path)
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "<script" not in page
    assert "&lt;script&gt;Bands" in page
    assert page.count("src=") == page.count('src="data:image/') == 8
    document = json.loads((tmp_path / "report.json").read_text())
    assert document == {
        "format": "adversarial-gym",
        "format_version": 3,
        "kind": "audit",
        **report.findings,
    }


@pytest.fixture
def command(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(toys, "victim", band_victim(), raising=False)
    return lambda more: main([*COMMAND.split(), *more.split()])


def test_the_command_gates_at_an_epsilon(command, capsys):
    assert command("--epsilon 8/255 --fail-under 9") == 1
    assert "not met: pgd queries=4 at 8/255 leaves a return of 0" in capsys.readouterr().err
    assert COMMAND in json.loads(Path("report/report.json").read_text())["command"]
    assert command("--epsilon 8/255 --fail-under 9 --at 2/255") == 0


@pytest.mark.parametrize("full", ["report.json", "jobs"])
def test_a_full_disk_is_an_error_and_the_old_report_stays(command, monkeypatch, full):
    assert command("--epsilon 8/255") == 0
    before, fsync = {file: file.read_bytes() for file in Path("report").iterdir()}, os.fsync

    def failing(descriptor):
        if full in os.readlink(f"/proc/self/fd/{descriptor}"):
            raise OSError(errno.ENOSPC, "No space left on device")
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", failing)
    assert command("--epsilon 4/255") == 2
    assert {file: file.read_bytes() for file in Path("report").iterdir()} == before


def test_an_output_that_cannot_be_written_is_refused_before_any_work(command, started, monkeypatch):
    def refuse(**_):
        raise PermissionError(errno.EACCES, "Permission denied")

    monkeypatch.setattr(stored_files, "TemporaryFile", refuse)
    assert (command(""), started) == (2, [])
