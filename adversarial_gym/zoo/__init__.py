"""Shipped weights: `<task>/victim`, `<task>/seba` and `<task>/world-model`, each a checkpoint."""

import os
from pathlib import Path

from adversarial_gym.runtime.errors import UsageError

_ROOT = Path(__file__).parent


def names(part: str) -> list[str]:
    """The tasks that ship a `victim`, a `seba` or a `world-model`."""
    return sorted(file.parent.parent.name for file in _ROOT.glob(f"*/{part}/manifest.json"))


def locate(source: str | os.PathLike[str], part: str) -> Path:
    """The folder that `source` means: a shipped name, or else a path."""
    if isinstance(source, str) and source in names(part):
        refuse_shadowed_name(source)
        return _ROOT / source / part
    if not Path(source).exists():
        raise UsageError(
            f"{os.fspath(source)!r} is neither a folder nor a shipped {part} "
            f"({', '.join(names(part))})."
        )
    return Path(source)


def refuse_shadowed_name(name: str) -> None:
    """Using the built-in thing where the user meant their own would give a wrong verdict."""
    if Path(name, "manifest.json").is_file():
        raise UsageError(
            f"{name!r} is both a built-in name and a checkpoint in this folder. Write "
            f"'./{name}' for the checkpoint, or rename it to use the built-in one."
        )
