"""Multimodal models: in this process through transformers, or behind an HTTP endpoint."""

import base64
import io
import json
import re
import urllib.error
import urllib.request
from abc import ABC, abstractmethod
from collections.abc import Sequence
from http.client import HTTPException
from time import sleep
from typing import Any

import numpy as np
import torch
from PIL import Image

from adversarial_gym.edits.scenario import EditError
from adversarial_gym.runtime.arguments import require_extra
from adversarial_gym.runtime.errors import UsageError, blame_model
from adversarial_gym.runtime.seeding import seeded_globals

_REPLY_TOKENS, _TEMPERATURE = 40, 0.9
_ATTEMPTS, _LARGEST_REPLY = 3, 2**22
_WORTH_RETRYING = (408, 409, 429)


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
                **inputs, max_new_tokens=_REPLY_TOKENS, do_sample=True, temperature=_TEMPERATURE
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


class ChatEndpoint(Chat):
    """A multimodal model behind an OpenAI-compatible server, which is sent the photos.

    Args:
        url: What comes before `/chat/completions`, usually ending in `/v1`.
        timeout: In seconds. A failed or malformed reply is asked for three times in all.
    """

    def __init__(
        self, url: str, model: str, *, api_key: str | None = None, timeout: float = 120
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError(f"The endpoint must start with http:// or https://, unlike {url!r}.")
        self._url, self._model = url.rstrip("/") + "/chat/completions", model
        self._api_key, self._timeout = api_key, timeout
        self.name = f"{model}, at an endpoint"

    def reply(self, image: np.ndarray, prompt: str, seed: int) -> str:
        return self._ask(image, prompt, r"(?s)(\S.*)", {"temperature": _TEMPERATURE, "seed": seed})

    def choose(self, image: np.ndarray, prompt: str, answers: Sequence[str]) -> str:
        # A lone "A" before more words is the article.
        pattern = rf"(?i)^\W*(?:answer\W*)?({'|'.join(answers)})\b(?!(?<=\ba) \w)"
        return self._ask(image, prompt, pattern, {"temperature": 0}).capitalize()

    def _ask(self, image: np.ndarray, prompt: str, pattern: str, options: dict[str, Any]) -> str:
        request = self._request(image, prompt, options)
        for attempt in range(_ATTEMPTS):
            try:
                with urllib.request.urlopen(request, timeout=self._timeout) as response:
                    body = json.loads(response.read(_LARGEST_REPLY))
                content = body["choices"][0]["message"]["content"]
                if found := re.search(pattern, content):
                    return found[1]
                problem = f"it said {content[:80]!r}"
            except (LookupError, TypeError, ValueError, RecursionError):
                problem = "its reply held no text"
            except (OSError, HTTPException) as error:
                self._stop_if_refused(error)
                problem = str(error)
                sleep(min(self._timeout, 2**attempt))
        raise EditError(f"{self.name} gave no usable answer: {problem}.")

    def _request(
        self, image: np.ndarray, prompt: str, options: dict[str, Any]
    ) -> urllib.request.Request:
        Image.fromarray(image).save(png := io.BytesIO(), "PNG")
        address = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
        content = [
            {"type": "image_url", "image_url": {"url": address}},
            {"type": "text", "text": prompt},
        ]
        messages = [{"role": "user", "content": content}]
        body = {"model": self._model, "messages": messages, "max_tokens": _REPLY_TOKENS, **options}
        headers = {"Content-Type": "application/json"}
        request = urllib.request.Request(self._url, json.dumps(body).encode(), headers)
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        return request

    def _stop_if_refused(self, error: Exception) -> None:
        """A wrong key, model or address would fail for every photo."""
        if isinstance(error, urllib.error.HTTPError):
            hopeless = error.code < 500 and error.code not in _WORTH_RETRYING
        else:
            hopeless = isinstance(getattr(error, "reason", None), ConnectionRefusedError)
        if hopeless:
            raise UsageError(f"{self._url} refused {self._model!r}: {error}") from error
