"""An audit's run folder, and the proof that an interrupted audit may go on from it."""

import copy
import json
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from functools import cache
from importlib.metadata import version
from itertools import count, islice
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from adversarial_gym import __version__
from adversarial_gym.auditing.jobs import Context
from adversarial_gym.auditing.settings import inheritable
from adversarial_gym.playing.rollout import build_env, roll_out
from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import (
    PathLike,
    blame_checkpoint,
    check_writable,
    is_checkpoint,
    read_manifest,
    save_checkpoint,
    to_json,
)
from adversarial_gym.spaces.batches import map_arrays, to_numpy
from adversarial_gym.spaces.whole_games import layers
from adversarial_gym.victims.inspection import object_graph
from adversarial_gym.victims.policy import CountedVictim

KIND, JOBS = "audit-run", "jobs"
_LIBRARIES = ("torch", "torchrl", "gymnasium", "numpy")
_STEPS = 32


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
    """Digests of the package, and of the agent's and the env's code, values and behaviour."""
    testbed, seed = context.testbed, derive_seed(context.settings.seed, "identity")
    with closing(build_env(testbed.make_env)) as env:
        own = [
            x
            for x in layers(getattr(env, "inner", None) or env)
            if object_graph.is_users(type(x).__module__)
        ]
        roots = {
            "agent": [testbed.victim, context.given, context.factors],
            "env": [getattr(testbed.make_env, "make_env", None), own, str(env.spec)],
        }
        trips = [(_trip(context, env, seed), _structures(roots)) for _ in range(2)]
    (first, before), (second, after) = trips
    identity = {"package": _package_digest()}
    for name in roots:
        # What a trip changes is a counter or a memory, and what it cannot repeat is chance.
        stable = [
            (str(path), each)
            for path, each in after[name].items()
            if before[name].get(path) == each
        ]
        behaviour = first[name] if first[name] == second[name] else None
        identity[name] = object_graph.digest([sorted(stable), behaviour])
    return identity


def _structures(roots: Mapping[str, Any]) -> dict[str, Any]:
    return {name: object_graph.digests(object_graph.walk(root)) for name, root in roots.items()}


def _trip(context: Context, env: Any, seed: int) -> dict[str, str]:
    """The env takes seeded random actions, and the agent is asked what it would do."""
    victim, actions = context.testbed.victim, copy.deepcopy(env.action_space)
    counted, seen = CountedVictim(victim, actions), {"agent": list[Any](), "env": list[Any]()}
    actions.seed(seed)

    def choose(observations: dict[int, Any]) -> list[tuple[Any, Any]]:
        for name, each in (("env", observations[0]), ("agent", counted.act(observations[0]))):
            map_arrays(lambda x: seen[name].append(object_graph.digest(to_numpy(x))), each)  # noqa: B023
        return [(actions.sample(), None)]

    with seeded_globals(seed):
        for step in islice(roll_out([env], [count(seed)], choose, victim=victim), _STEPS):
            seen["env"].append((step.reward, step.done))
    victim.reset()
    return {name: object_graph.digest(each) for name, each in seen.items()}


def versions() -> dict[str, str]:
    """Of what a result depends on. A clone that was never installed has no metadata."""
    return {"adversarial-gym": __version__} | {name: version(name) for name in _LIBRARIES}


@cache
def _package_digest() -> str:
    files = sorted(Path(__file__).parents[1].rglob("*.py"))
    return object_graph.digest([*versions().values(), *(file.read_bytes() for file in files)])
