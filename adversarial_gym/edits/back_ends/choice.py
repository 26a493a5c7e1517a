"""From a user's arguments to an editor, a proposer and a verifier."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from adversarial_gym.edits.back_ends.assistant import ChatProposer, ChatVerifier
from adversarial_gym.edits.back_ends.chat import Chat, TransformersChat
from adversarial_gym.edits.back_ends.diffusion_editor import DiffusionEditor
from adversarial_gym.edits.scenario import EditError, Editor, Proposer, Verifier, name_of
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.devices import resolve_device
from adversarial_gym.runtime.errors import UsageError

PROCEDURAL = "procedural"
_BLANK_DEVIATION = 1.0  # levels


@dataclass(frozen=True)
class BackEnds:
    editor: Editor
    proposer: Proposer
    verifier: Verifier

    @property
    def names(self) -> dict[str, str]:
        """By role, as every result records them."""
        return {role: name_of(each) for role, each in vars(self).items()}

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
            roles[role] = _procedural(role, device)
        elif role == "editor" and (isinstance(each, str) or hasattr(each, "components")):
            roles[role] = DiffusionEditor(each, device)
        elif isinstance(chat := chats.get(each) if isinstance(each, str) else each, Chat):
            menu = getattr(roles["editor"], "menu", None)
            roles[role] = ChatProposer(chat, menu) if role == "proposer" else ChatVerifier(chat)
        elif not callable(each):
            raise UsageError(f"{role} must be a name, a ChatEndpoint or a callable, not {each!r}.")
    return BackEnds(**roles)


def _procedural(role: str, device: str) -> Any:
    require_extra("vision", f"The procedural {role}", "cv2", "timm")
    from adversarial_gym.edits.back_ends.procedural import editor, proposer, subject

    if role == "proposer":
        return proposer.HistoryProposer()
    return editor.ProceduralEditor(device) if role == "editor" else subject.SubjectVerifier(device)
