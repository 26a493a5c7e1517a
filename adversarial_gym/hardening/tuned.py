"""The agent's own network, hardened: a `Victim` that saves in the form that the agent came in."""

import io
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from adversarial_gym.hardening.proof import Proof
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import (
    PathLike,
    is_checkpoint,
    read_manifest,
    save_checkpoint,
    to_json,
    write_together,
)
from adversarial_gym.victims.victim import Victim

STATE_DICT = "state_dict.pt"
NO_EXPORT = "Export your own network as you did the original, from robust.module or its weights."
_HEADER = ("format", "format_version", "kind", "sha256")  # of a manifest


class TunedVictim(Victim):
    """What `harden` returns for `network="own"`. Its `module` has the agent's class and names."""

    proof: Proof

    def __init__(self, tuned: Victim, training: Mapping[str, Any], name: str) -> None:
        vars(self).update(vars(tuned))
        self.training, self.name = dict(training), name

    def save(self, out: PathLike) -> Path:
        """Write an SB3 `.zip`, a LeRobot folder, a checkpoint of this package, or a state dict.

        It returns the file with the weights, or the checkpoint. `proof.json` lies beside it.

        Args:
            out: A folder, or the name of that file.
        """
        check_destination(self, out := Path(out))
        record = {"training": self.training, "proof": asdict(self.proof)}
        if self.source is not None and is_checkpoint(self.source):
            details = {k: x for k, x in read_manifest(self.source).items() if k not in _HEADER}
            record["training"] = details.get("training", {}) | self.training
            save_checkpoint(out, "victim", details | record, self.module.state_dict())
            return out
        files = {STATE_DICT: self._state_dict()} if self.files is None else self.files(self.module)
        first, *others = files = files | {"proof.json": to_json(record).encode()}
        names = {name: out / name for name in files}
        if out.suffix.replace(".pth", ".pt") == Path(first).suffix and not out.is_dir():
            names = {first: out} | {name: out.parent / f"{out.stem}_{name}" for name in others}
        for folder in dict.fromkeys(each.parent for each in names.values()):
            own = {file.name: files[name] for name, file in names.items() if file.parent == folder}
            write_together(folder, own)
        return names[first]

    def export(self, file: PathLike) -> None:
        """Only a new network is exported."""
        raise UsageError(NO_EXPORT)

    def _state_dict(self) -> bytes:
        weights = self.module.state_dict()
        weights.update({name: x.cpu() for name, x in weights.items() if torch.is_tensor(x)})
        torch.save(weights, data := io.BytesIO())
        return data.getvalue()


def check_destination(agent: Victim, out: Path) -> None:
    """Refuse to write over the files that the agent was read from."""
    source = agent.source
    if source and out.resolve() in (source, source if source.is_dir() else source.parent):
        raise UsageError(f"{out} holds the agent itself. Name another folder.")
