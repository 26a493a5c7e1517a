"""From a user's arguments to an editor, a proposer and a verifier."""

import re
import sys
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from adversarial_gym.edits.back_ends.assistant import ChatProposer, ChatVerifier
from adversarial_gym.edits.back_ends.chat import Chat, TransformersChat
from adversarial_gym.edits.back_ends.diffusion_editor import MODELS, DiffusionEditor
from adversarial_gym.edits.results import SavedScenarios
from adversarial_gym.edits.scenario import (
    CAMERA,
    PAPERS_STRATEGIES,
    STRATEGIES,
    Brief,
    Change,
    EditError,
    Editor,
    Proposer,
    UnchangedError,
    Verifier,
    name_of,
)
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.composition import Scenario

PROCEDURAL = "procedural"
DONORS = 24
"""The photos that are looked at for backgrounds."""
# Blur fools most classifiers, and would hide all that the other strategies can tell.
_WAITS = {CAMERA: 0.5}
# Weather changes the subject and the background at once, so it hides which of them is read.
_PROCEDURAL_WAITS = _WAITS | {"weather": 0.12}
_BLANK_DEVIATION = 1.0  # levels
# How the phrases of format 1's procedural editor open. None of today's opens so.
_RETIRED_PHRASE = re.compile("add |change the background to |make the surroundings |give ")
# In free text. No procedural phrase of the paper's three strategies has one.
_CAMERA_WORDS = re.compile(
    r"(?i)\b(?:blur|bokeh|defocus|(?:out.of|soft|shallow).focus|depth.of.field|camera.shake|"
    r"(?:over|under).?expos|lens\b|fish.?eye|jpe?g|compression|sensor.noise|film.grain|pixelat)"
)


class FunctionEditor(Editor):
    """A user's `(photo, instruction) -> photo`."""

    def __init__(self, function: Callable[[np.ndarray, str], np.ndarray]) -> None:
        self.name, self._function = name_of(function), function

    def __call__(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        return self._function(photo, instruction)


@dataclass(frozen=True)
class BackEnds:
    editor: Editor
    proposer: Proposer
    verifier: Verifier
    strategies: tuple[str, ...] = PAPERS_STRATEGIES
    """Those that are searched unless the user chooses."""

    @property
    def has_fixed_phrases(self) -> bool:
        """Whether the proposer is the procedural one."""
        return self.names["proposer"].startswith(PROCEDURAL)

    @property
    def waits(self) -> dict[str, float]:
        """The share of a photo's queries that is spent before a strategy joins the search."""
        return _PROCEDURAL_WAITS if self.has_fixed_phrases else _WAITS

    @property
    def names(self) -> dict[str, str]:
        """By role, as every result records them."""
        return {role: name_of(getattr(self, role)) for role in ("editor", "proposer", "verifier")}

    def changes(self, scenario: Scenario) -> list[Change]:
        """As finely as the editor can name them, or else by what was asked for and written."""
        return [
            change
            for strategy, text in scenario.components
            for change in self.editor.changes(text) or [_change_in_words(strategy, text)]
        ]

    def edit(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        """Refuses what would pass for an attack, or for a robust classifier, and is neither."""
        edited = np.array(self.editor(photo.copy(), instruction))
        if edited.shape != photo.shape or edited.dtype != np.uint8:
            raise UsageError(
                f"The editor must return uint8 {photo.shape}, not {edited.dtype} {edited.shape}."
            )
        if np.array_equal(edited, photo):
            raise UnchangedError(f"The editor changed nothing for {instruction!r}.")
        if edited.std((0, 1)).max() < _BLANK_DEVIATION:
            raise EditError(f"The editor returned a blank image for {instruction!r}.")
        return edited


def _change_in_words(asked: str, text: str) -> Change:
    strategy = CAMERA if _CAMERA_WORDS.search(text) else asked
    return Change(strategy, strategy)


def choose_back_ends(editor: Any, proposer: Any, verifier: Any, device: str) -> BackEnds:
    """Each is a name, a model, a function, or `None` for the default."""
    if editor is None:
        editor = "flux2-klein" if resolve_device(device).type == "cuda" else PROCEDURAL
    editor, load = _choose_editor(editor, device), cache(partial(TransformersChat, device=device))
    proposer, verifier = (
        load(each) if isinstance(each, str) and each != PROCEDURAL else each or PROCEDURAL
        for each in (proposer, verifier)
    )
    strategies: tuple[str, ...] = PAPERS_STRATEGIES
    if proposer == PROCEDURAL:
        proposer, strategies = _procedural("proposer", editor, device), STRATEGIES
    elif isinstance(proposer, Chat):
        fixed = editor.name.startswith(PROCEDURAL)  # it can render only its own phrases
        menu = _procedural("proposer", editor, device).draw if fixed else None
        proposer, strategies = ChatProposer(proposer, menu), STRATEGIES
    if verifier == PROCEDURAL:
        verifier = _procedural("verifier", editor, device)
    elif isinstance(verifier, Chat):
        verifier = ChatVerifier(verifier)
    _require_callable(proposer=proposer, verifier=verifier)
    return BackEnds(editor, proposer, verifier, strategies)


def _choose_editor(editor: Any, device: str) -> Editor:
    if isinstance(editor, Editor):
        return editor
    if editor == PROCEDURAL:
        return _procedural("editor", None, device)
    diffusers = sys.modules.get("diffusers")  # whoever has a pipeline has imported it
    if isinstance(editor, str) or (diffusers and isinstance(editor, diffusers.DiffusionPipeline)):
        return DiffusionEditor(editor, device)
    _require_callable(editor=editor)
    return FunctionEditor(editor)


def _require_callable(**back_ends: Any) -> None:
    for role, each in back_ends.items():
        if not callable(each):
            raise UsageError(f"{role} must be a name, a model or a callable, not {each!r}.")


def choose_for_replay(saved: SavedScenarios, editor: Any, verifier: Any, device: str) -> BackEnds:
    """Unless another is named, the editor is the one that made the scenarios."""
    if editor is None and saved.editor is not None:
        known = (name for name, model in MODELS.items() if saved.editor.endswith(f"({model})"))
        editor = PROCEDURAL if saved.editor.startswith(PROCEDURAL) else next(known, None)
        if editor is None:
            raise UsageError(
                f"These scenarios were made by the editor {saved.editor!r}. Pass it as the editor."
            )
    back_ends = choose_back_ends(editor, none, verifier, device)
    if back_ends.names["editor"].startswith(PROCEDURAL):
        _refuse_retired([*saved.by_class.values(), *saved.by_photo.values()])
    back_ends.editor.gather_backdrops((), saved.backdrops)
    return back_ends


def none(brief: Brief) -> str:
    """The proposer of a replay."""
    raise EditError("A replay proposes nothing.")


def _refuse_retired(scenarios: Iterable[str]) -> None:
    if retired := next(filter(_RETIRED_PHRASE.match, scenarios), None):
        raise UsageError(
            f"{retired!r} was painted by an earlier procedural editor, which has been removed. "
            "Its pictures are still in the results' folder. To replay it, install commit e4c4a67 "
            "of adversarial-gym, as CHANGELOG.md describes, or search again."
        )


def _procedural(role: str, editor: Any, device: str) -> Any:
    require_extra("vision", f"The procedural {role}", "cv2", "timm", "transformers")
    from adversarial_gym.edits.back_ends.procedural.editor import ProceduralEditor
    from adversarial_gym.edits.back_ends.procedural.proposer import HistoryProposer
    from adversarial_gym.edits.back_ends.procedural.verifier import PlausibilityVerifier

    if role == "proposer":
        return HistoryProposer(editor.offers)
    return ProceduralEditor(device) if role == "editor" else PlausibilityVerifier(device)
