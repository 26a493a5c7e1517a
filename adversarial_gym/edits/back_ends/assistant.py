"""A multimodal model as ASA's proposer and verifier."""

from collections.abc import Callable, Sequence
from string import ascii_uppercase

import numpy as np

from adversarial_gym.edits.back_ends.chat import Chat, is_refusal
from adversarial_gym.edits.scenario import CAMERA, PAPERS_STRATEGIES, Brief, EditError, Trial

Menu = Callable[[Brief], str]
"""Draws one instruction that an editor can render."""

_REMEMBERED, _LONGEST_INSTRUCTION, _CHOICES = 9, 240, 5  # some servers allow only 4k tokens
_AIMS = {
    "background": "changes the background and leaves the {subject} as it is",
    "weather": "changes the weather, the atmosphere or the light",
    "material": "changes the material or the colour of the {subject} and keeps its shape",
    "camera": "changes how the camera took it: its focus, steadiness, exposure or framing",
}


class ChatProposer:
    """With a `menu`, the model picks among instructions, since the editor knows no others."""

    def __init__(self, chat: Chat, menu: Menu | None = None) -> None:
        self._chat, self._menu, self.name = chat, menu, chat.name

    def __call__(self, brief: Brief) -> str:
        aim = _aim(brief).format(subject=brief.subject)
        prompt = (
            f"This photo shows: {brief.subject}. We test whether a classifier still recognises it "
            f"after an everyday edit. We need an edit that {aim}. It must look natural, and must "
            f"not add, name or swap in another object.\n{_feedback(brief.history)}"
        )
        if self._menu is not None:
            offers = {letter: self._menu(brief) for letter in ascii_uppercase[:_CHOICES]}
            listing = "\n".join(f"{letter}. {offer}" for letter, offer in offers.items())
            question = f"{prompt}Which is best?\n{listing}\nAnswer with the letter."
            return offers[self._chat.choose(brief.photo, question, list(offers))]
        question = f"{prompt}Write the editing instruction as one short sentence, and nothing else."
        reply = self._chat.reply(brief.photo, question, int(brief.rng.integers(2**31)))
        lines = (line.strip(" \t\"'`*-.") for line in reply.splitlines())
        instruction = next((line for line in lines if line and not line.endswith(":")), "")
        fits = len(instruction.split()) >= 2 and len(instruction) <= _LONGEST_INSTRUCTION
        if is_refusal(reply) or not fits:
            raise EditError(f"{self.name} wrote no instruction: {reply[:80]!r}.")
        return instruction


def _aim(brief: Brief) -> str:
    allowed = [brief.strategy] if brief.strategy else brief.strategies
    free = set(allowed) >= set(PAPERS_STRATEGIES)
    aim = "changes the photo" if free else ", or that ".join(_AIMS[each] for each in allowed)
    return aim if CAMERA in allowed else f"{aim}, with the same focus, exposure and framing"


def _feedback(history: Sequence[Trial]) -> str:
    lines = []
    for trial in [t for t in history if t.won is not None or t.rejection][-_REMEMBERED:]:
        verdict = "best of its round" if trial.won else "lost"
        verdict = f"refused: {trial.rejection}" if trial.rejection else verdict
        lines.append(f"- {trial.scenario.text} (score {trial.margin:.2f}, {verdict})\n")
    if not lines:
        return ""
    advice = "Make the best more specific if it is of this kind, and avoid what the others share.\n"
    return f"Earlier edits, where a higher score is better:\n{''.join(lines)}{advice}"


class ChatVerifier:
    def __init__(self, chat: Chat) -> None:
        self._chat, self.name = chat, chat.name

    def __call__(
        self, photo: np.ndarray, edited: np.ndarray, subject: str, instruction: str
    ) -> str | None:
        pair = np.concatenate([photo, edited], 1)
        context = f"The left photo shows: {subject}. The right one is its edit: {instruction}."
        checks = (
            # Alone, because a model that sees the original too answers from the original.
            (edited, f"Is there a {subject} in this image?", "The subject is no longer visible."),
            (pair, f"{context} Do both show the same {subject}?", "The subject has changed."),
            (pair, f"{context} Is the right one a plausible photo?", "It does not look natural."),
        )
        for image, question, objection in checks:
            if self._chat.choose(image, f"{question} Answer yes or no.", ("No", "Yes")) != "Yes":
                return objection
        return None
