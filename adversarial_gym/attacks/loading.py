"""From an object, a name or a path to an attack."""

import difflib
import inspect
import os
from typing import Any

from adversarial_gym import zoo
from adversarial_gym.attacks.attack import Attack
from adversarial_gym.attacks.patch import PatchAttack
from adversarial_gym.attacks.registry import ATTACK_NAMES, TRAINED, attack_class
from adversarial_gym.runtime.errors import CheckpointError, UsageError
from adversarial_gym.runtime.stored_files import read_manifest

AttackLike = Attack | str | os.PathLike[str]
_OPTIONS = 'In Python, options are keyword arguments, as in load_attack("pgd", queries=50).'


def load_attack(source: AttackLike, **options: Any) -> Attack:
    """Build an attack, or open a trained one.

    Args:
        source: A name (`"sign-noise"`), a shipped task (`"cheetah-run"`) or a folder.
        options: They configure an attack that is given by name.

    Examples:
        >>> load_attack("block-pattern", block_size=8)
        BlockPattern(block_size=8, pattern=0)
    """
    if isinstance(source, str) and source in ATTACK_NAMES:
        return _build(source, options)
    if not isinstance(source, Attack | str | os.PathLike):
        raise UsageError(
            f"The attack must be an Attack, a name or a path, not {source!r}. {_OPTIONS}"
        )
    if options:
        raise UsageError(
            f"Unexpected arguments {sorted(options)}: only an attack given by name takes options."
        )
    if isinstance(source, Attack):
        return source
    shipped = zoo.names("seba")
    if source not in shipped and not os.path.exists(source):
        names = [*ATTACK_NAMES, *shipped]
        close = difflib.get_close_matches(os.fspath(source).lower(), names, n=1)
        hint = f"Did you mean {close[0]!r}?" if close else f"The names are {', '.join(names)}."
        if "=" in os.fspath(source):  # as on the command line
            hint = _OPTIONS
        raise UsageError(f"{os.fspath(source)!r} is neither a folder nor an attack. {hint}")
    folder = zoo.locate(source, "seba")
    kind = read_manifest(folder)["kind"]
    if kind == PatchAttack.kind:
        return PatchAttack.load(folder)
    if kind not in TRAINED:
        raise CheckpointError(f"{folder} is of kind {kind!r}, which is not an attack.")
    return attack_class(kind).load(folder)


def _build(name: str, options: dict[str, Any]) -> Attack:
    if name in TRAINED:
        shipped = ", ".join(zoo.names(name))
        raise UsageError(
            f"{name!r} is a trained attack: pass the folder that `adversarial-gym train {name}` "
            "saved" + (f", or a shipped one ({shipped})." if shipped else ".")
        )
    zoo.refuse_shadowed_name(name)
    known = inspect.signature(kind := attack_class(name)).parameters
    if unknown := sorted(options.keys() - known):
        raise UsageError(
            f"{name!r} has no option {unknown[0]!r}. It takes {', '.join(known) or 'none'}."
        )
    try:
        return kind(**options)
    except TypeError as error:
        raise UsageError(f"Wrong options for {name!r}: {error}") from error
