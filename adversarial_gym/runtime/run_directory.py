"""Where a training run saves as it goes, and from which it resumes."""

import json
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from torch import Tensor

from adversarial_gym.runtime.errors import CheckpointError
from adversarial_gym.runtime.stored_files import (
    PathLike,
    check_writable,
    is_checkpoint,
    load_checkpoint,
    read_manifest,
    save_checkpoint,
    to_json,
)


class RunDirectory:
    """Settings, trainer state, replay chunks and metrics. With no path, nothing is kept.

    Use it as a context manager: it is locked against a second process while open.
    """

    def __init__(self, path: PathLike | None, kind: str, settings: Mapping[str, Any]) -> None:
        self.path = None if path is None else Path(path)
        self._kind, self._settings = kind, json.loads(to_json(settings))

    def __enter__(self) -> "RunDirectory":
        if self.path is None:
            return self
        check_writable(self.path, self._kind)
        if is_checkpoint(self.path):
            self._check_settings(read_manifest(self.path).get("settings", {}))
        elif any((self.path / name).exists() for name in ("state", "replay", "metrics.jsonl")):
            raise CheckpointError(f"{self.path} holds another program's files. Use a new folder.")
        else:
            save_checkpoint(self.path, self._kind, {"settings": self._settings}, {})
        self._lock = FileLock(self.path / "lock", timeout=0)
        try:
            self._lock.acquire()
        except Timeout as error:
            raise CheckpointError(f"{self.path} is in use by another training run.") from error
        return self

    def __exit__(self, *exception: object) -> None:
        if self.path is not None:
            self._lock.release()

    def save(self, name: str, tree: Any) -> None:
        """Store nested dicts and lists of tensors and JSON values, such as state dicts."""
        if self.path is not None:
            tensors: dict[str, Tensor] = {}
            save_checkpoint(self.path / name, "state", {"tree": _encode(tree, tensors)}, tensors)

    def has(self, name: str) -> bool:
        """Whether `save` has stored this name."""
        return self.path is not None and is_checkpoint(self.path / name)

    def load(self, name: str) -> Any:
        """The inverse of `save`."""
        assert self.path is not None
        manifest, tensors = load_checkpoint(self.path / name, "state")
        return _decode(manifest["tree"], tensors)

    def remove(self, name: str) -> None:
        """Delete what is stored under this name, if anything."""
        if self.path is not None and (self.path / name).exists():
            shutil.rmtree(self.path / name)

    def log(self, metrics: Mapping[str, Any]) -> None:
        """Add a line to `metrics.jsonl`."""
        if self.path is not None:
            with (self.path / "metrics.jsonl").open("a") as stream:
                stream.write(to_json(metrics, indent=None))

    def _check_settings(self, stored: Mapping[str, Any]) -> None:
        changes = [
            f"{key} was {value!r}, now {self._settings.get(key)!r}"
            for key, value in stored.items()
            if self._settings.get(key) != value
        ]
        if changes:
            raise CheckpointError(
                f"{self.path} holds a run with other settings ({'; '.join(changes)}). "
                "Restore them to resume it, or use a new folder."
            )


def _encode(node: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(node, Tensor):
        name = str(len(tensors))
        tensors[name] = node.clone()  # safetensors refuses tensors that share memory
        return {"tensor": name}
    if isinstance(node, Mapping):  # as pairs, because optimisers have integer keys
        return {"items": [[key, _encode(value, tensors)] for key, value in node.items()]}
    if isinstance(node, list | tuple):
        return [_encode(value, tensors) for value in node]
    return node


def _decode(node: Any, tensors: Mapping[str, Tensor]) -> Any:
    if isinstance(node, list):
        return [_decode(value, tensors) for value in node]
    if not isinstance(node, dict):
        return node
    if "tensor" in node:
        return tensors[node["tensor"]]
    return {key: _decode(value, tensors) for key, value in node["items"]}
