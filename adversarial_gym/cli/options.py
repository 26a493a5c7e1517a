"""Options that several commands share, and how commands print their results."""

import ast
import json
import sys
import tomllib
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, redirect_stdout
from fractions import Fraction
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.table import Table


def parse_fraction(text: str) -> float:
    """A fraction such as 8/255, a percentage, or a decimal."""
    numerator, _, denominator = str(text).replace("%", "/100").partition("/")
    try:
        return float(Fraction(numerator) / Fraction(denominator or 1))
    except (ValueError, ArithmeticError) as error:
        raise typer.BadParameter(f"{text!r} is not a number such as 8/255 or 0.03.") from error


def fraction(help: str, metavar: str = "FRACTION") -> Any:
    """An option that `parse_fraction` reads."""
    return typer.Option(parser=parse_fraction, metavar=metavar, help=help)


def parse_target(text: str) -> Any:
    """`ACTION` or `DIMENSION:LOW:HIGH`."""
    from adversarial_gym.spaces.target import Target

    try:
        first, *interval = text.split(":")
        if not interval:
            return Target(action=int(first))
        low, high = map(float, interval)
        return Target(dimension=int(first), low=low, high=high)
    except ValueError as error:
        raise typer.BadParameter(
            f"{text!r} is neither an action, such as 2, nor a dimension with a rising interval, "
            "such as 3:0.3:0.5."
        ) from error


def parse_value(text: str) -> Any:
    """A number or a tuple of them as Python reads it. Anything else is a word."""
    try:
        return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError):
        return text.strip()


def parse_factors(entries: list[str] | None) -> Any:
    """Names such as `blur`, or strengths such as `exposure=0.7`."""
    strengths: dict[str, list[Any]] = {}
    for name, stated, strength in (each.partition("=") for each in entries or ()):
        strengths.setdefault(name.strip(), []).extend([parse_value(strength)] if stated else [])
    if any(strengths.values()):
        return {name: each or None for name, each in strengths.items()}
    return list(strengths) or None


def parse_settings(lines: list[str] | None) -> dict[str, Any]:
    """Each `--set` is a line of TOML."""
    try:
        return tomllib.loads("\n".join(lines or ()))
    except tomllib.TOMLDecodeError as error:
        raise typer.BadParameter(
            f"--set takes each name once, with a number, true, false or a quoted word, not {lines}."
        ) from error


def choose_run_dir(out: Path, run_dir: Path | None) -> Path:
    """By default, beside `out`."""
    if run_dir is not None and run_dir.resolve() == out.resolve():
        raise typer.BadParameter("--run-dir and --out must be different folders.")
    return run_dir or Path(f"{out.resolve()}.run")


Env = Annotated[
    str,
    typer.Argument(
        help="A task (cheetah-run), a Gymnasium id, module:function that builds an env, or an "
        "RL Zoo run folder."
    ),
]
Epsilon = Annotated[
    float | None, fraction("The budget, as a fraction of the pixel range. Default: 8/255.")
]
ActionTarget = Annotated[
    Any,
    typer.Option(
        "--target",
        parser=parse_target,
        metavar="ACTION|DIMENSION:LOW:HIGH",
        help="A discrete action, or an interval for one dimension, counted from 0.",
    ),
]
RenderQuality = Annotated[str | None, typer.Option(help="For DMC tasks: default or fast.")]
Layout = Annotated[str | None, typer.Option(help="CHW, HWC and so on, if the shape is ambiguous.")]
Scene = Annotated[
    str | None,
    typer.Option(help="Where the env keeps its MuJoCo model, if it is not found: sim.model."),
]
Threat = Annotated[
    str | None,
    typer.Option(help="observation, the default, or camera, which changes each frame once."),
]
Place = Annotated[
    tuple[int, int] | None,
    typer.Option(metavar="ROW COLUMN", help="A patch's top left corner. Default: searched for."),
]
Pictures = Annotated[
    list[Path] | None,
    typer.Option(
        "--pictures", help="A file or a folder, for distractors and textures; repeatable."
    ),
]
Seed = Annotated[int, typer.Option(min=0, help="Seeds everything that is random.")]
Device = Annotated[str, typer.Option(help="A torch device, such as cuda.")]
SeedOrStored = Annotated[
    int | None, typer.Option("--seed", min=0, help="Default: 0, or the resumed run's.")
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
MaxSteps = Annotated[int | None, typer.Option(min=1, help="Cut episodes off here.")]
Out = Annotated[Path, typer.Option(help="The folder for the finished checkpoint.")]
RunDir = Annotated[
    Path | None, typer.Option(help="For state and metrics.jsonl. Default: OUT with .run added.")
]
EnvSteps = Annotated[int, typer.Option(help="The most env steps to spend.")]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="NAME=VALUE", help="Change a setting; repeatable."),
]
Batch = Annotated[int | None, typer.Option(help="The most episodes in step, in each process.")]
Workers = Annotated[
    int | None, typer.Option(help="The most processes. Default: the cores, up to 8. 0: none.")
]
Metric = Annotated[
    str | None,
    typer.Option(help="What episodes are judged by: success, return, cost or module:function."),
]
MaxQueries = Annotated[
    int | None, typer.Option(help="The most observations that the agent may be sent.")
]


def print_json(result: Any) -> None:
    """Indented, on standard output."""
    print(json.dumps(result, indent=2))


def print_result(as_json: bool, result: Any, text: str) -> None:
    """The result for a program, or the text for a reader."""
    if as_json:
        print_json(result)
    else:
        print(text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    """Cells stay text: rich's markup is off."""
    table = Table(*header, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*row)
    Console(markup=False, emoji=False, highlight=False, width=500).print(table)


def prints_to_stderr() -> AbstractContextManager[Any]:
    """Whatever a user's env or policy prints must not land in the result."""
    return redirect_stdout(sys.stderr)
