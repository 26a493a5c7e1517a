"""Env ids. Entry points are strings, so registering them imports nothing heavy."""

import inspect
from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec, load_env_creator

from adversarial_gym import zoo
from adversarial_gym.attacks.registry import ATTACK_NAMES, TRAINED

DMC_TASKS = ("cheetah-run", "walker-walk", "walker-run", "reacher-hard", "hopper-stand")
ATARI_GAMES = ("pong", "freeway", "alien")
_DMC = "adversarial_gym.envs.dmc:DMCPixelEnv"
_ATARI = "adversarial_gym.envs.atari:make_atari_env"
_SPELLINGS = {
    "pgd": "PGD",
    "apgd": "APGD",
    "cw": "CW",
    "mad": "MAD",
    "seba": "SEBA",
    "simba": "SimBA",
}


def _camel_case(name: str) -> str:
    return _SPELLINGS.get(name, "".join(filter(str.isalnum, name.title())))


CLEAN_IDS = {
    **{task: f"AdvDMC/{_camel_case(task)}-v0" for task in DMC_TASKS},
    **{game: f"AdvALE/{_camel_case(game)}-v0" for game in ATARI_GAMES},
}


def attacked_id(clean_id: str, attack: str) -> str:
    """`AdvDMC/CheetahRun-v0` and `pgd` give `AdvDMC/CheetahRun-PGD-v0`."""
    return clean_id.replace("-v0", f"-{_camel_case(attack)}-v0")


def register_envs() -> None:
    """Each task's clean, attacked and imagined ids."""
    for task in DMC_TASKS:
        domain, name = task.split("-")
        _register(task, _DMC, {"domain": domain, "task": name})
    for game in ATARI_GAMES:
        _register(game, _ATARI, {"game": game})


def _register(task: str, entry_point: str, arguments: dict[str, Any]) -> None:
    gym.register(CLEAN_IDS[task], entry_point, kwargs=arguments)
    if task in zoo.names("world-model"):
        gym.register(
            CLEAN_IDS[task].replace("-v0", "-Imagined-v0"),
            "adversarial_gym.envs.imagined:WorldModelEnv",
            vector_entry_point="adversarial_gym.envs.imagined:WorldModelVectorEnv",
            kwargs={"model": task},
        )
    attacks = {name: name for name in ATTACK_NAMES if name not in TRAINED}
    if task in zoo.names("seba"):
        attacks["seba"] = task
    for name, attack in attacks.items():
        gym.register(
            attacked_id(CLEAN_IDS[task], name),
            "adversarial_gym.envs.registration:make_attacked_env",
            kwargs={"clean_id": CLEAN_IDS[task], "attack": attack},
            # With no wrapper above the attack, `env.epsilon = ...` reaches it.
            order_enforce=False,
            disable_env_checker=True,
        )


def make_dmc(domain: str, task: str, **arguments: Any) -> gym.Env:
    """Build any dm_control task, preprocessed like the `AdvDMC` ids.

    Args:
        domain: Such as `"walker"`.
        task: Such as `"walk"`.
        arguments: Those of the ids, such as `render_quality="fast"`.
    """
    spec = EnvSpec(f"AdvDMC/{_camel_case(f'{domain}-{task}')}-v0", _DMC)
    return gym.make(spec, domain=domain, task=task, **arguments)


def make_atari(game: str, **arguments: Any) -> gym.Env:
    """Build any ALE game, preprocessed like the `AdvALE` ids.

    Args:
        game: Such as `"pong"`.
        arguments: Those of the ids.
    """
    return gym.make(EnvSpec(f"AdvALE/{_camel_case(game)}-v0", _ATARI), game=game, **arguments)


def make_attacked_env(clean_id: str, **arguments: Any) -> gym.Env:
    """Arguments that the clean env names go to it, and the others to the wrapper."""
    from adversarial_gym.wrappers.observation import AdversarialObservationWrapper

    spec = gym.spec(clean_id)
    make_clean = load_env_creator(str(spec.entry_point))
    names = inspect.signature(make_clean).parameters
    for_env = {name: arguments.pop(name) for name in names if name in arguments}
    env: Any = make_clean(**{**spec.kwargs, **for_env})
    try:
        return AdversarialObservationWrapper(env, **arguments)
    except Exception:
        env.close()
        raise


# `gym.make` reads this to offer the "human" and "rgb_array_list" modes.
make_attacked_env.metadata = {"render_modes": ["rgb_array"]}  # type: ignore[attr-defined]
