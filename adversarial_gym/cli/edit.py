"""`adversarial-gym edit`."""

import os
import sys
from pathlib import Path
from typing import Annotated, Any

import typer

from adversarial_gym.cli import options
from adversarial_gym.cli.names import import_if_code
from adversarial_gym.cli.options import print_json, print_table, prints_to_stderr
from adversarial_gym.runtime.errors import UsageError

_KEY_VARIABLE = "ADVERSARIAL_GYM_API_KEY"
Model = Annotated[
    str | None,
    typer.Option(help="A multimodal model's name, or module:attribute. Default: procedural."),
]


def edit_command(
    photos: Annotated[
        Path | None,
        typer.Argument(help="A CSV file, or a folder of class folders. Default: three samples."),
    ] = None,
    classifier: Annotated[
        str, typer.Option(help="A hub name, or module:attribute naming a model or a function.")
    ] = "timm/resnet50.a1_in1k",
    out: Annotated[Path, typer.Option(help="For the PNGs, the results and the gallery.")] = Path(
        "edits"
    ),
    classes: Annotated[
        Path | None, typer.Option(help="The classifier's class names, one on each line.")
    ] = None,
    max_queries: Annotated[int, typer.Option(help="For each photo.")] = 100,
    variant: Annotated[str, typer.Option(help="full, no-greedy or no-guidance.")] = "full",
    strategy: Annotated[
        list[str] | None,
        typer.Option(help="Only these: background, weather, material or camera; repeatable."),
    ] = None,
    editor: Annotated[
        str | None,
        typer.Option(
            help="procedural, flux2-klein, instruct-pix2pix, a pipeline's hub name, or "
            "module:attribute. Default: flux2-klein on CUDA, and otherwise procedural."
        ),
    ] = None,
    proposer: Model = None,
    verifier: Model = None,
    endpoint: Annotated[
        str | None,
        typer.Option(help=f"An OpenAI-compatible URL for those models. Key: ${_KEY_VARIABLE}."),
    ] = None,
    quality: Annotated[
        list[str] | None, typer.Option(help="dinov2, fid or a pyiqa score's name; repeatable.")
    ] = None,
    replay: Annotated[
        Path | None, typer.Option(help="An earlier --out: only measure how its scenarios transfer.")
    ] = None,
    size: Annotated[int, typer.Option(help="The side that photos are cropped to.")] = 224,
    seed: options.Seed = 0,
    device: options.Device = "cpu",
    as_json: options.Json = False,
) -> None:
    """Find changes of background, weather, material or camera that fool an image classifier.

    Example: adversarial-gym edit my-photos --classifier google/vit-base-patch16-224 --out edits
    """
    from adversarial_gym.edits import job, transfer
    from adversarial_gym.edits.back_ends.choice import choose_back_ends, choose_for_replay
    from adversarial_gym.edits.classifier import Classifier
    from adversarial_gym.edits.photos.env import ImageClassificationEnv, write_samples
    from adversarial_gym.edits.quality import check_measures
    from adversarial_gym.edits.results import SavedScenarios, verdict
    from adversarial_gym.edits.search import Search, check_strategies

    check_measures(quality or ())
    if check_strategies(strategy) and replay is not None:
        raise UsageError("--replay keeps its scenarios whole, so it takes no --strategy.")
    if endpoint and not (proposer or verifier):
        raise UsageError("--endpoint needs a model's name in --proposer or --verifier.")
    with prints_to_stderr():
        scores = Classifier(import_if_code(classifier), device, name=classifier)
        names = _read_classes(classes) if classes else scores.classes
        env = ImageClassificationEnv(
            photos or write_samples(out / "samples"), size=size, classes=names
        )
        own, assistant = editor and import_if_code(editor), _assistant(verifier, endpoint)
        if replay is not None:
            saved = SavedScenarios.load(replay)
            back_ends = choose_for_replay(saved, own, assistant, device)
            found = transfer.measure_transfer(env, saved, scores, back_ends)
            found |= {"classifier": classifier, **back_ends.names}
        else:
            back_ends = choose_back_ends(own, _assistant(proposer, endpoint), assistant, device)
            search = Search(
                scores, back_ends, max_queries, variant, seed, env.assumed_classes, strategy
            )
            found = job.edit_photos(env, search, out, quality or (), device)
    if as_json:
        print_json(found)
    elif replay is not None:
        print(
            f"{found['photos']} unseen photos, {found['covered']} with a scenario for their class"
        )
        print(f"Unreadable photos: {found['unreadable']}. Failed edits: {found['failed']}.")
        print_table(
            ("photos", "share", "95% interval"), (_rate(n, found[n]) for n in transfer.RATES)
        )
        print("A replay saves nothing. To keep these rates, pass --json.")
    else:
        print(verdict(found["summary"]))
        for entry in found["summary"]["profile"][:1]:  # all classes together
            print_table(
                ("strategy", "fooled", "95% interval", "most often by"),
                (_strategy(*each) for each in entry["strategies"].items()),
            )
        for name, value in found.get("quality", {}).items():
            print(f"{name}: {value}")
        print(f"See {out / job.GALLERY}")
    for warning in found.get("summary", {}).get("warnings", ()):
        print(f"Warning: {warning}", file=sys.stderr)


def _assistant(name: str | None, endpoint: str | None) -> Any:
    from adversarial_gym.edits.back_ends.choice import PROCEDURAL

    if name in (None, PROCEDURAL):
        return None
    if endpoint:  # Ollama's names have colons, so none is taken for code
        from adversarial_gym.edits.back_ends.endpoint import ChatEndpoint

        return ChatEndpoint(endpoint, str(name), api_key=os.environ.get(_KEY_VARIABLE))
    return import_if_code(str(name))


def _read_classes(file: Path) -> list[str]:
    try:
        return [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except UnicodeError as error:
        raise UsageError(f"{file} is not UTF-8 text. Save it as that.") from error


def _strategy(name: str, row: dict[str, Any]) -> tuple[str, str, str, str]:
    fooled, kinds = f"{row['fooled']} of {row['photos']}", ", ".join(list(row["kinds"])[:3])
    return name, fooled, _interval(row), kinds


def _rate(name: str, row: dict[str, Any]) -> tuple[str, str, str]:
    return name.replace("_", " "), f"{row['rate']:.0%}", _interval(row)


def _interval(row: dict[str, Any]) -> str:
    return "{:.0%} to {:.0%}".format(*row["interval"])
