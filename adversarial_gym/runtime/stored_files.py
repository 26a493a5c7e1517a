"""What is stored: checkpoints (a JSON manifest and safetensors weights) and JSON documents.

Each says its `kind`, and docs/checkpoints.md lists the kinds. Nothing is unpickled.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import safetensors.torch
from torch import Tensor

from adversarial_gym.runtime.errors import CheckpointError, UsageError

FORMAT = "adversarial-gym"
FORMAT_VERSION = 3
MANIFEST = "manifest.json"
PathLike = str | os.PathLike[str]


def save_checkpoint(
    folder: PathLike, kind: str, details: Mapping[str, Any], tensors: Mapping[str, Tensor]
) -> None:
    """Write a checkpoint so that a kill at any moment leaves the old one or the new one.

    The weights are named after their hash, so replacing the manifest is the only commit point.
    """
    folder = Path(folder)
    check_writable(folder, kind)
    weights = safetensors.torch.save(
        {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    )
    checksum = {"sha256": hashlib.sha256(weights).hexdigest()}
    manifest = document_bytes(kind, {**checksum, **details})
    previous = _weights_file(folder, read_manifest(folder)) if is_checkpoint(folder) else None
    current = _weights_file(folder, checksum)
    write_atomically(current, weights)
    write_atomically(folder / MANIFEST, manifest)
    if previous not in (None, current):
        previous.unlink(missing_ok=True)


def load_checkpoint(folder: PathLike, kind: str) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """The manifest and the weights, whose checksum is verified."""
    folder = Path(folder)
    manifest = read_manifest(folder, kind)
    file = _weights_file(folder, manifest)
    if not file.is_file():
        raise CheckpointError(f"{folder} is incomplete: {file.name} is missing.")
    weights = file.read_bytes()
    if hashlib.sha256(weights).hexdigest() != manifest["sha256"]:
        raise CheckpointError(f"{file} is truncated or altered: its checksum is wrong.")
    return manifest, safetensors.torch.load(weights)


def read_manifest(folder: PathLike, kind: str | None = None) -> dict[str, Any]:
    """With a `kind`, any other is refused."""
    file = Path(folder) / MANIFEST
    if not file.is_file():
        raise CheckpointError(
            f"{folder} is not a checkpoint: expected a folder with a {MANIFEST} in it."
        )
    return read_document(file, kind, folder)


def document_bytes(kind: str, details: Mapping[str, Any]) -> bytes:
    """A JSON file that says what it is. A manifest is one."""
    header = {"format": FORMAT, "format_version": FORMAT_VERSION, "kind": kind}
    return to_json({**header, **details}).encode()


def read_document(file: Path, kind: str | None, owner: PathLike | None = None) -> dict[str, Any]:
    """The inverse of `document_bytes`. Errors name `owner`, or else the file."""
    folder = owner or file
    try:
        manifest = json.loads(file.read_bytes())
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from error
    except (ValueError, RecursionError) as error:
        raise CheckpointError(f"{file} is truncated or not JSON: {error}") from error
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise CheckpointError(f"{file} was not written by adversarial-gym.")
    with blame_checkpoint(folder):
        if manifest["format_version"] > FORMAT_VERSION:
            raise CheckpointError(
                f"{folder} has format version {manifest['format_version']}, and this release "
                f"reads up to {FORMAT_VERSION}. Upgrade adversarial-gym."
            )
        if kind not in (None, manifest["kind"]):
            raise CheckpointError(f"{folder} is of kind {manifest['kind']!r}, not {kind!r}.")
    return manifest


def find_document(path: PathLike, name: str) -> Path:
    """The JSON file that a user means by its folder, by itself, or by the page beside it."""
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"Expected a folder or its {name}, not {path!r}.")
    path = Path(path)
    if path.is_dir():
        return path / name
    return path.with_suffix(".json") if path.suffix.lower() == ".html" else path


def is_checkpoint(folder: PathLike) -> bool:
    """Whether it has a manifest, of any kind."""
    return (Path(folder) / MANIFEST).is_file()


def check_writable(folder: PathLike, kind: str) -> None:
    """Refuse a destination that is closed or holds something else, before any work for it."""
    nearest = next(path for path in (Path(folder), *Path(folder).parents) if path.exists())
    if not nearest.is_dir():
        raise CheckpointError(f"Cannot save to {folder}: {nearest} is a file, not a folder.")
    try:
        with TemporaryFile(dir=nearest, buffering=0) as trial:
            trial.write(b"-")
    except OSError as error:
        raise CheckpointError(f"Cannot write to {folder}: {error.strerror}.") from error
    if is_checkpoint(folder):
        read_manifest(folder, kind)


@contextmanager
def blame_checkpoint(folder: PathLike) -> Iterator[None]:
    """Name the checkpoint when its contents do not fit what is being built from them."""
    try:
        yield
    except CheckpointError:
        raise
    except (LookupError, AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise CheckpointError(f"{folder} is damaged: {error!r}") from error


def file_digest(file: Path) -> str:
    """Its SHA-256."""
    try:
        return hashlib.sha256(file.read_bytes()).hexdigest()
    except OSError as error:
        raise CheckpointError(f"Cannot read {file}: {error.strerror}.") from error


def to_json(value: Any, indent: int | None = 2) -> str:
    """With a final newline, and NumPy's numbers as plain ones."""
    return json.dumps(value, indent=indent, default=lambda each: each.tolist()) + "\n"


def write_atomically(file: Path, data: bytes) -> None:
    """A kill leaves the old file or the new one."""
    write_together(file.parent, {file.name: data})


def write_together(folder: Path, files: Mapping[str, bytes]) -> None:
    """No file is replaced until all are written, so a full disk leaves the old ones."""
    folder.mkdir(parents=True, exist_ok=True)
    partials = {name: folder / f".{name}.partial" for name in files}
    try:
        for name, data in files.items():
            with partials[name].open("wb") as stream:
                stream.write(data)
                stream.flush()
                os.fsync(stream.fileno())
        for name, written in partials.items():
            written.replace(folder / name)
    finally:
        for written in partials.values():
            written.unlink(missing_ok=True)


def _weights_file(folder: Path, manifest: Mapping[str, Any]) -> Path:
    with blame_checkpoint(folder):
        return folder / f"weights-{bytes.fromhex(manifest['sha256'])[:6].hex()}.safetensors"
