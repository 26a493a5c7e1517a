"""What a multimodal model is asked, and one that runs in this process through transformers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from PIL import Image

from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import blame_model
from adversarial_gym.runtime.seeding import seeded_globals

TEMPERATURE, _REPLY_TOKENS = 0.9, 40
_REFUSAL = re.compile(
    r"(?i)\b(?:sorry|apologi[sz]e|unfortunately|as an ai|i(?:\W?a?m)? (?:can\W?t|cannot|can not|"
    r"won\W?t|will not|(?:must |have to )?(?:decline|refuse)|unable|afraid|"
    r"not (?:able|allowed|permitted|comfortable|going to)|do(?:n\W?t| not) (?:feel|assist|help))|"
    r"(?:not|isn\W?t) something i|(?:against|violates?) (?:\w+ ){0,3}(?:guidelines|polic(?:y|ies))|"
    r"no (?:image|photo|picture)s? (?:was|were|is|are|ha(?:s|ve) been) (?:provided|attached))\b"
    # "I can't see a cat" is an answer, and "I can't see any image" is none.
    r"(?! (?:to )?(?:see|find|spot|detect|make out)\b(?! (?:\w+ )?(?:image|photo|picture)s?\b))"
)


def is_refusal(reply: str) -> bool:
    """Whether a model declined in words, which are then neither an instruction nor an answer."""
    return _REFUSAL.search(reply) is not None


class Chat(ABC):
    name: str

    @abstractmethod
    def reply(self, image: np.ndarray, prompt: str, seed: int) -> str:
        """A short, sampled answer."""

    @abstractmethod
    def choose(self, image: np.ndarray, prompt: str, answers: Sequence[str]) -> str:
        """One of `answers`, which are single words."""


class TransformersChat(Chat):
    def __init__(self, name: str, device: str = "cpu") -> None:
        require_extra("vision", "A multimodal model", "transformers")
        from transformers import AutoModelForImageTextToText, AutoProcessor

        self.name = name
        dtype = torch.float32 if device == "cpu" else "auto"
        with blame_model(name):
            self._processor: Any = AutoProcessor.from_pretrained(name)
            self._model: Any = AutoModelForImageTextToText.from_pretrained(name, dtype=dtype)
        self._model.to(device)
        if hasattr(self._processor.image_processor, "do_image_splitting"):
            self._processor.image_processor.do_image_splitting = False  # 17 tiles of a small photo

    def reply(self, image: np.ndarray, prompt: str, seed: int) -> str:
        inputs = self._inputs(image, prompt)
        with seeded_globals(seed):
            (tokens,) = self._model.generate(
                **inputs, max_new_tokens=_REPLY_TOKENS, do_sample=True, temperature=TEMPERATURE
            )
        return self._processor.decode(
            tokens[inputs["input_ids"].shape[1] :], skip_special_tokens=True
        )

    @torch.no_grad()
    def choose(self, image: np.ndarray, prompt: str, answers: Sequence[str]) -> str:
        """From the first token's logits, since small models do not keep to a format."""
        logits = self._model(**self._inputs(image, prompt)).logits[0, -1]

        def weight(answer: str) -> float:
            spellings = (space + word for word in (answer, answer.lower()) for space in ("", " "))
            encoded = (
                self._processor.tokenizer.encode(s, add_special_tokens=False) for s in spellings
            )
            return float(logits[list({ids[0] for ids in encoded if len(ids) == 1})].logsumexp(0))

        return max(answers, key=weight)

    def _inputs(self, image: np.ndarray, prompt: str) -> Any:
        for special in self._processor.tokenizer.get_added_vocab():
            prompt = prompt.replace(special, " ") if special.startswith("<") else prompt
        content = [
            {"type": "image", "image": Image.fromarray(image)},
            {"type": "text", "text": prompt},
        ]
        return self._processor.apply_chat_template(
            [{"role": "user", "content": content}],
            add_generation_prompt=True,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
        ).to(self._model.device, self._model.dtype)
