"""The `adversarial-gym` command."""

import sys
from collections.abc import Sequence

import typer

from adversarial_gym.cli import audit, edit, evaluate, listing, train
from adversarial_gym.core.errors import AdversarialGymError
from adversarial_gym.core.native import load_triton_safely

app = typer.Typer(
    help="Test how robust a pixel-based RL agent or an image classifier is.\n\n"
    "Example: adversarial-gym evaluate cheetah-run --episodes 1",
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("list")(listing.list_command)
app.command("evaluate")(evaluate.evaluate_command)
app.command("audit")(audit.audit_command)
app.command("edit")(edit.edit_command)
app.add_typer(train.app, name="train")


def main(arguments: Sequence[str] | None = None) -> int:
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
