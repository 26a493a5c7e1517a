"""An audit's run folder, and the proof that an interrupted audit may go on from it."""

import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adversarial_gym import __version__
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.settings import inheritable
from adversarial_gym.playing.rollout import build_env
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.seeding import seeded_globals
from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    check_writable,
    is_checkpoint,
    read_manifest,
    save_checkpoint,
    to_json,
)
from adversarial_gym.victims.inspection import identity as inspection
from adversarial_gym.victims.inspection import object_graph

KIND, JOBS = "audit-run", "jobs"
_LIBRARIES = ("torch", "torchrl", "gymnasium", "numpy")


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
def open_run(context: Context, identity: Mapping[str, str], progress: bool) -> Iterator[None]:
    """Jobs are kept only from an unfinished audit of the same everything."""
    home, details = context.folder.parent, {"settings": vars(context.settings), **identity}
    home.mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(home / "lock", timeout=0).acquire()
    except Timeout as error:
        raise CheckpointError(f"{home} is in use by another audit.") from error
    with lock:
        stored = read_manifest(home) if is_checkpoint(home) else {"finished": True}
        now = json.loads(to_json(details))
        changed = [name for name in now if stored.get(name) != now[name]]
        if (stored.get("finished") or changed) and context.folder.exists():
            shutil.rmtree(context.folder)
        if progress and not stored.get("finished"):
            why = f"Starting afresh: not shown to be the same {', '.join(changed)}."
            print(why if changed else f"Resuming from {home}.", file=sys.stderr)
        save_checkpoint(home, KIND, details, {})
        context.folder.mkdir(exist_ok=True)
        yield
        save_checkpoint(home, KIND, {**details, "finished": True}, {})


def identify(context: Context) -> dict[str, str]:
    """Digests of the package, the agent and the env."""
    testbed = context.testbed
    with seeded_globals(context.settings.seed), closing(build_env(testbed.make_env)) as env:
        env.reset(seed=context.settings.seed)  # a new env's buffers may hold anything
        agent = [testbed.victim, context.given, context.factors]
        return {"package": _package_digest(), **inspection.identify(agent, env, testbed.make_env)}


def versions() -> dict[str, str]:
    """Of what a result depends on. A clone that was never installed has no metadata."""
    return {"adversarial-gym": __version__} | {name: version(name) for name in _LIBRARIES}


@cache
def _package_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return object_graph.digest([*versions().values(), *(file.read_bytes() for file in files)])
