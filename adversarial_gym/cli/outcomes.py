"""The options that say how episodes are judged, and how many queries they may take."""

from typing import Annotated, Any

import typer

from adversarial_gym.cli.names import import_attribute

Metric = Annotated[
    str | None,
    typer.Option(help="What episodes are judged by: success, return, cost or module:function."),
]
MaxQueries = Annotated[
    int | None, typer.Option(help="The most observations that the agent may be sent.")
]


def find_metric(name: str | None) -> Any:
    """As `metric=` takes it."""
    return import_attribute(name) if name and ":" in name else name
