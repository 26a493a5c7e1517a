"""From a user's arguments to an editor, a proposer and a verifier."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from adversarial_gym.edits.back_ends.assistant import ChatProposer, ChatVerifier
from adversarial_gym.edits.back_ends.chat import Chat, TransformersChat
from adversarial_gym.edits.back_ends.diffusion_editor import MODELS, DiffusionEditor
from adversarial_gym.edits.results import SavedScenarios
from adversarial_gym.edits.scenario import Brief, EditError, Editor, Proposer, Verifier, name_of
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError
from adversarial_gym.threats.composition import Scenario

PROCEDURAL = "procedural"
DONORS = 24
"""The photos that are looked at for backgrounds."""
_BLANK_DEVIATION = 1.0  # levels
# How the phrases of format 1's procedural editor open. None of today's opens so.
_RETIRED_PHRASE = re.compile("add |change the background to |make the surroundings |give ")


@dataclass(frozen=True)
class BackEnds:
    editor: Editor
    proposer: Proposer
    verifier: Verifier

    @property
    def names(self) -> dict[str, str]:
        """By role, as every result records them."""
        return {role: name_of(each) for role, each in vars(self).items()}

    def milder(self, instruction: str) -> Iterable[str]:
        """Weaker forms of one instruction, if the editor knows any."""
        return getattr(self.editor, "milder", lambda _: ())(instruction)

    def kinds(self, scenario: Scenario) -> list[str]:
        """Of change, as finely as the editor can name them."""
        name = getattr(self.editor, "kinds", lambda _: ())
        return [kind for strategy, text in scenario.components for kind in name(text) or [strategy]]

    def gather_backdrops(self, photos: Iterable[np.ndarray], folder: Path | None = None) -> None:
        """For an editor that takes its backgrounds from photos."""
        if hasattr(self.editor, "gather_backdrops"):
            self.editor.gather_backdrops(photos, folder)

    def edit(self, photo: np.ndarray, instruction: str) -> np.ndarray:
        """Refuses what would pass for an attack, or for a robust classifier, and is neither."""
        edited = np.array(self.editor(photo.copy(), instruction))
        if edited.shape != photo.shape or edited.dtype != np.uint8:
            raise UsageError(
                f"The editor must return uint8 {photo.shape}, not {edited.dtype} {edited.shape}."
            )
        if np.array_equal(edited, photo):
            raise EditError(f"The editor changed nothing for {instruction!r}.")
        if edited.std((0, 1)).max() < _BLANK_DEVIATION:
            raise EditError(f"The editor returned a blank image for {instruction!r}.")
        return edited


def choose_back_ends(editor: Any, proposer: Any, verifier: Any, device: str) -> BackEnds:
    """Each is a name, a model, a function, or `None` for the default."""
    if editor is None:
        editor = "flux2-klein" if resolve_device(device).type == "cuda" else PROCEDURAL
    roles = {
        "editor": editor,
        "proposer": proposer or PROCEDURAL,
        "verifier": verifier or PROCEDURAL,
    }
    names = {each for role, each in roles.items() if role != "editor" and isinstance(each, str)}
    chats = {name: TransformersChat(name, device) for name in names - {PROCEDURAL}}
    for role, each in roles.items():
        if isinstance(each, str) and each == PROCEDURAL:
            roles[role] = _procedural(role, roles["editor"], device)
        elif role == "editor" and (isinstance(each, str) or hasattr(each, "components")):
            roles[role] = DiffusionEditor(each, device)
        elif isinstance(chat := chats.get(each) if isinstance(each, str) else each, Chat):
            fixed = hasattr(roles["editor"], "offers")  # it can render only its own phrases
            menu = _procedural("proposer", roles["editor"], device).draw if fixed else None
            roles[role] = ChatProposer(chat, menu) if role == "proposer" else ChatVerifier(chat)
        elif not callable(each):
            raise UsageError(f"{role} must be a name, a ChatEndpoint or a callable, not {each!r}.")
    return BackEnds(**roles)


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
    back_ends.gather_backdrops((), saved.backdrops)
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
        return HistoryProposer(getattr(editor, "offers", None))
    return ProceduralEditor(device) if role == "editor" else PlausibilityVerifier(device)
