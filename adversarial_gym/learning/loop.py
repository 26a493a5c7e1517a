"""The one training loop: a round at a time, each saved, so that the same call resumes."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Mapping
from statistics import mean
from typing import Any, NamedTuple

from adversarial_gym.learning.replay import Replay
from adversarial_gym.runtime.progress import progress_bar
from adversarial_gym.runtime.run_directory import RunDirectory
from adversarial_gym.runtime.seeding import derive_seed, seeded_globals
from adversarial_gym.runtime.stored_files import PathLike, is_checkpoint, read_manifest

Metrics = dict[str, float]


class RunOptions(NamedTuple):
    """What every trainer takes from a user."""

    seed: int = 0
    run_dir: PathLike | None = None
    progress: bool = True

    def open(self, kind: str, settings: Mapping[str, Any]) -> RunDirectory:
        """The run folder of something of this kind."""
        return RunDirectory(self.run_dir, f"{kind}-run", settings)


def settle(run_dir: PathLike | None, kind: str, **stated: Any) -> dict[str, Any]:
    """The settings that are stated, or else those that a run of this kind was begun with there."""
    stated = {name: value for name, value in stated.items() if value is not None}
    if run_dir is None or not is_checkpoint(run_dir):
        return stated
    return {**read_manifest(run_dir, f"{kind}-run").get("settings", {}), **stated}


class Trainer(ABC):
    """Subclasses write `train_round`. A round's global random draws depend only on its number."""

    networks: Any
    """All that is learnt, with a `state_dict`, and an `optimiser` or a dict of `optimisers`."""
    replay: Replay | None = None
    counter, stride = "rounds", 1
    """What the saved state calls `done`, and how far a round takes it."""

    def __init__(self, folder: RunDirectory, seed: int, total: int) -> None:
        self.folder, self.seed, self.total, self.done = folder, seed, total, 0

    @abstractmethod
    def train_round(self) -> Metrics:
        """Returns the round's line of `metrics.jsonl`."""

    def train(self, title: str, progress: bool = True) -> None:
        """Run the rounds that the folder does not hold yet."""
        if self.folder.has("state"):
            self.restore(self.folder.load("state"))
        with progress_bar(title, self.total, progress) as report:
            while self.done < self.total:
                with seeded_globals(derive_seed(self.seed, "round", self.done)):
                    metrics = self.train_round()
                self.done += self.stride
                self.save()
                self.folder.log(metrics)
                report(self.done, self.describe(metrics), self.total)

    def describe(self, metrics: Metrics) -> str:
        """The note beside the progress bar. The first metric only names the round."""
        return " ".join(f"{name} {value:.3g}" for name, value in list(metrics.items())[1:])

    def save(self, **more: Any) -> None:
        """Subclasses add their own entries, and read them back in `restore`."""
        state = {self.counter: self.done, **training_state(self.networks), **more}
        self.folder.save("state", state | {"replay": self.replay.chunks if self.replay else []})
        if self.replay:
            self.replay.prune_files()

    def restore(self, state: dict[str, Any]) -> None:
        """Take up a saved state."""
        self.done = state[self.counter]
        load_training_state(self.networks, state)
        if self.replay is not None:
            self.replay.restore(state["replay"])


def training_state(networks: Any) -> dict[str, Any]:
    """The weights, and the state of their `optimiser` or `optimisers`."""
    if hasattr(networks, "optimiser"):
        return {"networks": networks.state_dict(), "optimiser": networks.optimiser.state_dict()}
    optimisers = {name: each.state_dict() for name, each in networks.optimisers.items()}
    return {"networks": networks.state_dict(), "optimisers": optimisers}


def load_training_state(networks: Any, state: dict[str, Any]) -> None:
    """The inverse of `training_state`."""
    networks.load_state_dict(state["networks"])
    if hasattr(networks, "optimiser"):
        networks.optimiser.load_state_dict(state["optimiser"])
    for name, optimiser in getattr(networks, "optimisers", {}).items():
        optimiser.load_state_dict(state["optimisers"][name])


def average(rows: Iterable[Metrics]) -> Metrics:
    """Each metric's mean over the updates that report it."""
    columns = defaultdict(list)
    for row in rows:
        for key, value in row.items():
            columns[key].append(value)
    return {key: mean(values) for key, values in columns.items()}
