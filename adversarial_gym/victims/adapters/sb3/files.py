"""A saved model and what lies beside it. SB3's files are pickles, so reading one runs its code."""

import base64
import io
import json
import pickle
import re
import zipfile
from collections.abc import Mapping
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import nn

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.runtime.stored_files import PathLike
from adversarial_gym.victims.adapters.sb3.version_1 import unpickle, upgrade, with_aliases

# Only training needs these, and they often fail to unpickle in another Python.
_SCHEDULES = ("learning_rate", "lr_schedule", "clip_range", "clip_range_vf", "exploration_schedule")
_SPACES = ("observation_space", "action_space")
_STATISTICS = "vecnormalize.pkl"


def is_saved_model(path: PathLike) -> bool:
    """A `.zip`, with or without its suffix, a folder with one, or an RL Zoo run folder."""
    return _find_zip(Path(path)) is not None


def load_saved(path: PathLike, device: str) -> tuple[Any, Path | None, dict[str, Any]]:
    """The policy with what the model knew of it, any `VecNormalize` file, and any RL Zoo recipe."""
    if (file := _find_zip(Path(path))) is None or not zipfile.is_zipfile(file):
        raise UsageError(
            f"The policy must be a callable, a Stable-Baselines3 .zip or an RL Zoo run folder, and "
            f"{str(path)!r} is none. For a shipped or a saved victim, pass load_victim(...)."
        )
    require_extra("sb3", "A Stable-Baselines3 model", "stable_baselines3")
    from stable_baselines3.common.save_util import load_from_zip_file

    try:
        weights: Any
        data: Any = json.loads(zipfile.Path(file, "data").read_bytes())
        spaces = {key: unpickle(base64.b64decode(data[key][":serialized:"])) for key in _SPACES}
        data, weights, _ = load_from_zip_file(
            file, device=resolve_device(device), custom_objects=dict.fromkeys(_SCHEDULES) | spaces
        )
        options = {**data["policy_kwargs"], **({"use_sde": True} if data.get("use_sde") else {})}
        options, state = upgrade(options, weights["policy"])
        policy = data["policy_class"](*spaces.values(), lambda _: 0.0, **options).to(device)
        policy.load_state_dict(with_aliases(state, policy))
    except Exception as error:  # unpickling runs the user's code
        raise UsageError(f"Cannot load {file}: {type(error).__name__}: {error}") from error
    known = {key: data.get(key) for key in ("_last_obs", "_last_original_obs", "exploration_rate")}
    model = SimpleNamespace(policy=policy, name=file.name, file=file, **known)
    return model, _find_statistics(file), read_recipe(file.parent)


def saved_like(file: Path, statistics: Path | None, policy: nn.Module) -> dict[str, bytes]:
    """The files of a saved model, and those that it needs beside it, with this policy's weights."""
    folder = file.parent
    files = {file.name: file}
    if read_recipe(folder):
        recipes = (*folder.glob("*/config.yml"), *folder.glob("*/args.yml"))
        files |= {str(each.relative_to(folder)): each for each in recipes}
    files |= {_STATISTICS: statistics} if statistics else {}
    return with_weights({name: each.read_bytes() for name, each in files.items()}, policy)


def files_of(model: Any) -> dict[str, bytes]:
    """Those that a model in memory would save."""
    model.save(archive := io.BytesIO())
    statistics = model.get_vec_normalize_env()
    files = {"model.zip": archive.getvalue()}
    return files if statistics is None else files | {_STATISTICS: pickle.dumps(statistics)}


def with_weights(files: Mapping[str, bytes], policy: nn.Module) -> dict[str, bytes]:
    """The first of them is the `.zip`. All else in it stays, so that training can go on."""
    name, result = next(iter(files)), io.BytesIO()
    torch.save(policy.state_dict(), weights := io.BytesIO())
    with zipfile.ZipFile(io.BytesIO(files[name])) as old, zipfile.ZipFile(result, "w") as new:
        for entry in old.namelist():
            new.writestr(entry, weights.getvalue() if entry == "policy.pth" else old.read(entry))
    return {**files, name: result.getvalue()}


def read_recipe(folder: Path) -> dict[str, Any]:
    """An RL Zoo run's hyperparameters, `env`, `env_kwargs` and `gym_packages`, or else nothing."""
    config = next(folder.glob("*/config.yml"), None)
    if config is None or not config.with_name("args.yml").is_file():
        return {}
    import yaml

    class Loader(yaml.SafeLoader):
        """The Zoo dumps `OrderedDict`s, and objects that no env needs."""

    def construct(loader: Any, name: str, node: Any) -> Any:
        if name.endswith(("OrderedDict", "tuple")):
            items = loader.construct_sequence(node, deep=True)
            return tuple(items) if name.endswith("tuple") else dict(*items)
        return name.removeprefix("name:")

    Loader.add_multi_constructor("tag:yaml.org,2002:python/", construct)
    try:
        recipe, arguments = (
            yaml.load(file.read_bytes(), Loader) for file in (config, config.with_name("args.yml"))
        )
        recipe |= arguments.get("hyperparams") or {}
        options = arguments.get("env_kwargs") or recipe.get("env_kwargs") or {}
        recipe["gym_packages"] = arguments.get("gym_packages") or []
        return {**recipe, "env": str(arguments["env"]), "env_kwargs": options}
    except (yaml.YAMLError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"Cannot read RL Zoo's files in {config.parent}: {error!r}") from error


def _find_zip(path: Path) -> Path | None:
    finals = (path / f"{each.parent.name}.zip" for each in path.glob("*/config.yml"))
    named = path if path.suffix.lower() == ".zip" else Path(f"{path}.zip")
    sole = inside if len(inside := list(path.glob("*.zip"))) == 1 else []
    return next(filter(Path.is_file, (named, *finals, path / "best_model.zip", *sole)), None)


def _find_statistics(model: Path) -> Path | None:
    """Beside the model, under the names that SB3's docs, its callback and RL Zoo give it."""
    folder = model.parent
    zoo = [each.with_name(_STATISTICS) for each in folder.glob("*/config.yml")]
    files = [each for each in (*sorted(folder.glob("*.pkl")), *zoo) if each.is_file()]

    def bare(file: Path) -> str:
        return "".join(filter(str.isalnum, file.stem.lower()))

    saved = [file for file in files if "norm" in bare(file) or bare(file) == bare(model)]
    own = [f for f in saved if re.sub("(vec)?norm(ali[sz]e)?", "", bare(f)) == bare(model)]
    generic = [file for file in saved if bare(file) == "vecnormalize"]
    return next(iter(own or generic), None)
