"""The options that name an env and an agent, which most commands take as one argument."""

import inspect
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from functools import wraps
from typing import Annotated, Any

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.names import NamedEnv, find_env, find_victim


@dataclass(frozen=True)
class Subject:
    """A command's help lists its own options between `victim` and the rest."""

    env: options.Env
    victim: Annotated[
        str | None,
        typer.Option(
            help="A shipped victim or its folder, a LeRobot folder or hub name, an .onnx file, an "
            "SB3 .zip, an RL Zoo folder, a DrQ-v2 snapshot, or module:attribute naming any agent. "
            "Default: the task's shipped victim."
        ),
    ] = None
    _: KW_ONLY
    render_quality: options.RenderQuality = None
    layout: options.Layout = None
    key: Annotated[
        list[str] | None, typer.Option(help="An image to attack; repeatable. Default: all of them.")
    ] = None
    pixel_range: Annotated[
        tuple[float, float] | None,
        typer.Option(metavar="LOW HIGH", help="The pixels' true range, if the space's is wrong."),
    ] = None
    device: Annotated[str | None, typer.Option(help="A torch device. Default: the victim's.")] = (
        None
    )

    def find(self) -> tuple[NamedEnv, Any]:
        """The env and the agent."""
        source = find_env(self.env, self.render_quality, self.victim)
        return source, find_victim(self.victim, source, self.device)

    @property
    def placement(self) -> dict[str, Any]:
        """As `audit`, `harden` and the trainers take it."""
        return {
            "layout": self.layout,
            "key": self.key or None,
            "pixel_range": self.pixel_range,
            "device": self.device,
        }


def with_subject(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the fields of the command's first argument, a `Subject`, in its place."""
    subject, *own = inspect.signature(command).parameters.values()
    fields = inspect.signature(subject.annotation).parameters

    @wraps(command)
    def run(**values: Any) -> None:
        shared = {name: values.pop(name) for name in fields}
        command(subject.annotation(**shared), **values)

    # What is required comes first, and the fields that are keyword-only last.
    ordered = sorted([*fields.values(), *own], key=lambda x: (x.default is not x.empty, x.kind))
    parameters = [each.replace(kind=each.KEYWORD_ONLY) for each in ordered]
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run
