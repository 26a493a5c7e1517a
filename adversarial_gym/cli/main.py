"""The `adversarial-gym` command, and `adversarial-gym list`."""

import sys
from collections.abc import Sequence

import gymnasium as gym
import typer

from adversarial_gym import zoo
from adversarial_gym.attacks.registry import ATTACK_NAMES, TRAINED, attack_class
from adversarial_gym.cli import audit, compare, edit, evaluate, harden, train_attack, train_model
from adversarial_gym.cli.options import Json, print_json, print_table
from adversarial_gym.envs.registration import CLEAN_IDS, attacked_id
from adversarial_gym.runtime.errors import AdversarialGymError
from adversarial_gym.runtime.native import load_triton_safely

app = typer.Typer(
    help="Test how robust a pixel-based RL agent or an image classifier is.\n\n"
    "Example: adversarial-gym evaluate cheetah-run --episodes 1",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("evaluate")(evaluate.evaluate_command)
app.command("audit")(audit.audit_command)
app.command("harden")(harden.harden_command)
app.command("compare")(compare.compare_command)
app.command("export")(compare.export_command)
app.command("edit")(edit.edit_command)
train_attack.app.add_typer(train_model.app)
app.add_typer(train_attack.app, name="train")


@app.command("list")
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
    tasks = (
        (task, env_id, ", ".join(part[:-1] for part in shipped if task in shipped[part]))
        for task, env_id in CLEAN_IDS.items()
    )
    print_table(("task", "clean env", "shipped"), tasks)
    hardened = (name for name in shipped["victims"] if name not in CLEAN_IDS)
    print(f"\nHardened victims: {', '.join(hardened)}\n")
    rows = []
    for name, needed in needs.items():
        env_id = attacked_id(CLEAN_IDS["cheetah-run"], name)
        example = env_id if env_id in ids else "train it first"
        rows.append((name, ", ".join(needed) or "nothing", example))
    print_table(("attack", "needs, while attacking", "env id, for cheetah-run"), rows)


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns the exit status. A mistake is one line and status 2."""
    arguments = sys.argv[1:] if arguments is None else arguments
    load_triton_safely()  # before a user's module can import dm_control
    try:
        command = ["adversarial-gym", *(arguments or ["--help"])]
        return app(command[1:], command[0], standalone_mode=False, obj=command) or 0
    except typer.TyperException as error:
        message = error.format_message()
    except (AdversarialGymError, OSError) as error:
        message = str(error)
    print("adversarial-gym:", *message.split(), file=sys.stderr)
    return 2
