"""`adversarial-gym list`."""

import gymnasium as gym

from adversarial_gym import zoo
from adversarial_gym.cli.options import Json
from adversarial_gym.cli.output import print_json, print_table
from adversarial_gym.core.registry import ATTACK_NAMES, TRAINED, attack_class
from adversarial_gym.envs.registration import CLEAN_IDS, attacked_id


def list_command(as_json: Json = False) -> None:
    """List the tasks, env ids, attacks and shipped weights.

    Example: adversarial-gym list --json
    """
    needs = {
        name: [str(kind.name).lower() for kind in attack_class(name).needs] for name in ATTACK_NAMES
    }
    shipped = {
        "victims": zoo.names("victim"),
        "generators": zoo.names("seba"),
        "world-models": zoo.names("world-model"),
    }
    ids = [env_id for env_id in gym.registry if env_id.startswith(("AdvDMC/", "AdvALE/"))]
    if as_json:
        attacks = {name: {"needs": needs[name], "trained": name in TRAINED} for name in needs}
        print_json({"tasks": CLEAN_IDS, "envs": ids, "attacks": attacks, **shipped})
        return
    print_table(
        ("task", "clean env", "shipped"),
        (
            (task, env_id, ", ".join(part[:-1] for part in shipped if task in shipped[part]))
            for task, env_id in CLEAN_IDS.items()
        ),
    )
    print()
    example = CLEAN_IDS["cheetah-run"]
    print_table(
        ("attack", "needs, while attacking", "env id, for cheetah-run"),
        (
            (
                name,
                ", ".join(needs[name]) or "nothing",
                env_id if (env_id := attacked_id(example, name)) in ids else "train it first",
            )
            for name in needs
        ),
    )
