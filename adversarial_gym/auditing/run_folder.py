"""An audit's run folder: its finished jobs, and the proof that a resumed audit may use them."""

import copy
import json
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adversarial_gym import __version__
from adversarial_gym.auditing.jobs import Context, Outcome
from adversarial_gym.auditing.settings import Settings, inheritable
from adversarial_gym.auditing.trials import Job
from adversarial_gym.playing.engine import Engine
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    check_writable,
    is_checkpoint,
    load_checkpoint,
    read_manifest,
    save_checkpoint,
    to_json,
)
from adversarial_gym.victims.inspection.identity import identify
from adversarial_gym.victims.inspection.object_graph import digest

KIND, JOBS, _JOB_KIND = "audit-run", "jobs", "audit-job"
_LIBRARIES = ("torch", "torchrl", "gymnasium", "numpy")


class JobLog:
    """The jobs of one run, whose names begin with its own. With no folder, nothing is kept."""

    def __init__(self, folder: Path | None = None, run: str = "") -> None:
        self._folder, self._run, self._threat = folder, run, ""
        self._found: dict[str, Outcome] = {}
        for saved in filter(is_checkpoint, folder.glob(f"{run}-done-*") if folder else ()):
            manifest, tensors = load_checkpoint(saved, _JOB_KIND)
            for name, result in manifest["results"].items():
                own = {k.removeprefix(name): x for k, x in tensors.items() if k.startswith(name)}
                self._found[name] = result, own

    def of(self, threat: str) -> "JobLog":
        """The same log, for the jobs of one threat."""
        (own := copy.copy(self))._threat = threat
        return own

    def find(self, job: Job) -> Outcome | None:
        """Its outcome, if an interrupted audit saved one."""
        return self._found.get(self._name(job)) if self._found else None

    def save(self, outcomes: Mapping[Job, Outcome]) -> None:
        """A checkpoint for each trial."""
        by_trial: defaultdict[Any, dict[str, Outcome]] = defaultdict(dict)
        for job, outcome in outcomes.items():
            by_trial[job.trial][self._name(job)] = outcome
        for named in by_trial.values() if self._folder else ():
            results = {name: result for name, (result, _) in named.items()}
            tensors = {name + k: x for name, (_, own) in named.items() for k, x in own.items()}
            place = Path(self._folder or "", f"{self._run}-done-{next(iter(named))}")
            save_checkpoint(place, _JOB_KIND, {"results": results}, tensors)

    def home(self, job: Job) -> Path | None:
        """Where a long job may save as it goes."""
        return self._folder and self._folder / f"{self._run}-running-{self._name(job)}"

    def _name(self, job: Job) -> str:
        return digest(repr((self._threat, job)))


def unfinished_settings(folder: PathLike | None) -> dict[str, Any]:
    """Those of an audit that was interrupted there. It also refuses a folder that will not do."""
    if folder is None:
        return {}
    check_writable(folder, KIND)
    if not is_checkpoint(folder):
        if Path(folder, JOBS).exists():
            raise CheckpointError(f"{folder} holds another program's files. Use a new folder.")
        return {}
    manifest = read_manifest(folder)
    with blame_checkpoint(folder):
        return {} if manifest.get("finished") else inheritable(manifest)


@contextmanager
def open_run(
    folder: PathLike | None,
    settings: Settings,
    contexts: Sequence[Context],
    engine: Engine,
    progress: bool,
) -> Iterator[JobLog]:
    """Jobs are taken only from an unfinished audit of the same everything.

    Those of any other stay, apart from the last finished audit's, which go when this one finishes.
    """
    if folder is None:
        yield JobLog()
        return
    (home := Path(folder).resolve()).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(home / "lock", timeout=0).acquire()
    except Timeout as error:
        raise CheckpointError(f"{home} is in use by another audit.") from error
    with lock:
        stored = read_manifest(home) if is_checkpoint(home) else {"finished": True}
        now = json.loads(to_json(_identity(settings, contexts, engine)))
        if progress and not stored.get("finished"):
            changed = ", ".join(name for name in now if stored.get(name) != now[name])
            why = f"Starting afresh: not shown to be the same {changed}."
            print(why if changed else f"Resuming from {home}.", file=sys.stderr)
        last = stored.get("last_finished")
        run = digest([to_json(now), last])[:8]
        save_checkpoint(home, KIND, now | {"last_finished": last}, {})
        (home / JOBS).mkdir(exist_ok=True)
        yield JobLog(home / JOBS, run)
        save_checkpoint(home, KIND, now | {"last_finished": run, "finished": True}, {})
        for job in (home / JOBS).iterdir():
            if job.name.partition("-")[0] == last:
                shutil.rmtree(job)


def versions() -> dict[str, str]:
    """Of what a result depends on. A clone that was never installed has no metadata."""
    return {"adversarial-gym": __version__} | {name: version(name) for name in _LIBRARIES}


def _identity(settings: Settings, contexts: Sequence[Context], engine: Engine) -> dict[str, Any]:
    testbed, starts = engine.testbed, engine.starts
    factors = [getattr(each.threat, "factors", None) for each in contexts]
    agent = [testbed.victim, contexts[0].given, contexts[0].metric, factors]
    found = identify(agent, engine.envs.env, testbed.factory.make_env)
    own = {"settings": vars(settings), "package": _package_digest()}
    return own | {"env's opening": starts.signature(), **found}


@cache
def _package_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return digest([*versions().values(), *(file.read_bytes() for file in files)])
