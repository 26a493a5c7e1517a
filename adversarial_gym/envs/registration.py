"""Env ids. Entry points are strings, so registering them imports nothing heavy."""

from typing import Any

import gymnasium as gym
from gymnasium.envs.registration import EnvSpec

from adversarial_gym import zoo
from adversarial_gym.core.registry import ATTACK_NAMES, TRAINED

DMC_TASKS = ("cheetah-run", "walker-walk", "walker-run", "reacher-hard", "hopper-stand")
ATARI_GAMES = ("pong", "freeway", "alien")
_DMC = "adversarial_gym.envs.dmc:DMCPixelEnv"
_ATARI = "adversarial_gym.envs.atari:make_atari_env"
_SPELLINGS = {"pgd": "PGD", "cw": "CW", "mad": "MAD", "seba": "SEBA", "simba": "SimBA"}


def _camel_case(name: str) -> str:
    return _SPELLINGS.get(name, "".join(filter(str.isalnum, name.title())))


CLEAN_IDS = {
    **{task: f"AdvDMC/{_camel_case(task)}-v0" for task in DMC_TASKS},
    **{game: f"AdvALE/{_camel_case(game)}-v0" for game in ATARI_GAMES},
}


def attacked_id(clean_id: str, attack: str) -> str:
    return clean_id.replace("-v0", f"-{_camel_case(attack)}-v0")


def register_envs() -> None:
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
            "adversarial_gym.envs.attacked:make_attacked_env",
            kwargs={"clean_id": CLEAN_IDS[task], "attack": attack},
            # With no wrapper above the attack, `env.epsilon = ...` reaches it.
            order_enforce=False,
            disable_env_checker=True,
        )


def make_dmc(domain: str, task: str, **arguments: Any) -> gym.Env:
    """Any dm_control task, preprocessed like the `AdvDMC` ids and with their arguments."""
    spec = EnvSpec(f"AdvDMC/{_camel_case(f'{domain}-{task}')}-v0", _DMC)
    return gym.make(spec, domain=domain, task=task, **arguments)


def make_atari(game: str, **arguments: Any) -> gym.Env:
    """Any ALE game, preprocessed like the `AdvALE` ids and with their arguments."""
    return gym.make(EnvSpec(f"AdvALE/{_camel_case(game)}-v0", _ATARI), game=game, **arguments)
