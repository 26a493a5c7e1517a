"""A multimodal model behind an OpenAI-compatible server."""

import base64
import io
import json
import re
import time
import urllib.error
import urllib.request
from collections.abc import Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http.client import HTTPException
from time import sleep
from typing import Any

import numpy as np
from PIL import Image

from adversarial_gym.edits.back_ends.chat import TEMPERATURE, Chat, is_refusal
from adversarial_gym.edits.scenario import EditError
from adversarial_gym.runtime.errors import UsageError

_ATTEMPTS, _LARGEST_REPLY, _LONGEST_WAIT = 3, 2**22, 600
_FIRST_TOKENS, _MOST_TOKENS = 256, 16_384
_WORTH_RETRYING, _BAD_REQUEST = (408, 409, 429), (400, 422)
_MODERATION = re.compile(rb"content_(policy|filter)|flagged|moderation")
_THOUGHTS = re.compile(r"(?s)^.*</think(?:ing)?>|<think(?:ing)?>.*")


class ChatEndpoint(Chat):
    """A multimodal model behind an OpenAI-compatible server, which is sent the photos.

    It learns which parameters the model refuses, and how many tokens it needs to think.

    Args:
        url: What comes before `/chat/completions`, usually ending in `/v1`.
        timeout: In seconds. A failed or malformed reply is asked for three times in all.
    """

    def __init__(
        self, url: str, model: str, *, api_key: str | None = None, timeout: float = 120
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError(f"The endpoint must start with http:// or https://, unlike {url!r}.")
        address, mark, query = url.partition("?")
        self._url, self._model = f"{address.rstrip('/')}/chat/completions{mark}{query}", model
        self._shown_url = address  # a query may hold a key
        self._api_key, self._timeout = api_key, timeout
        self._tokens, self._refused = _FIRST_TOKENS, set[str]()
        self.name = f"{model}, at an endpoint"

    def reply(self, image: np.ndarray, prompt: str, seed: int) -> str:
        return self._ask(image, prompt, r"(?s)(\S.*)", {"temperature": TEMPERATURE, "seed": seed})

    def choose(self, image: np.ndarray, prompt: str, answers: Sequence[str]) -> str:
        # A lone "A" before more words is the article.
        pattern = rf"(?i)^\W*(?:answer\W*)?({'|'.join(answers)})\b(?!(?<=\ba) \w)"
        return self._ask(image, prompt, pattern, {"temperature": 0}).capitalize()

    def _ask(self, image: np.ndarray, prompt: str, pattern: str, options: dict[str, Any]) -> str:
        messages = _messages(image, prompt)
        for attempt in range(_ATTEMPTS):
            wait = 0.0
            try:
                text = self._complete(messages, options)
                if found := re.search(pattern, text):
                    return found[1]
                problem = f"it said {text[:80]!r}"
            except _Failure as failure:
                problem, wait = failure.problem, failure.wait or min(self._timeout, 2**attempt)
            if wait > _LONGEST_WAIT:
                raise UsageError(f"{self.name} asks for a pause of {wait:.0f} s: {problem}")
            if wait and attempt + 1 < _ATTEMPTS:
                sleep(wait)
        raise EditError(f"{self.name} gave no usable answer: {problem}.")

    def _complete(self, messages: list[Any], options: dict[str, Any]) -> str:
        """The answer without any thoughts. Each repeat drops a parameter or allows more tokens."""
        while True:
            # Most servers know only the older name, and OpenAI's reasoning models only the newer.
            limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
            sent = {
                k: x for k, x in (options | {limit: self._tokens}).items() if k not in self._refused
            }
            if (choice := self._post(messages, sent)) is None:
                continue
            text, ending = _text(choice["message"].get("content")), choice.get("finish_reason")
            refusal = choice["message"].get("refusal") or (
                ending == "content_filter" and "filtered"
            )
            if refusal or is_refusal(text):
                raise EditError(f"{self.name} declined: {str(refusal or text)[:200]!r}.")
            if ending != "length" or "\n" in text:  # only a first line is needed
                return text
            if self._tokens >= _MOST_TOKENS:
                raise EditError(f"{self.name} had not answered after {_MOST_TOKENS:,} tokens.")
            self._tokens *= 4

    def _post(self, messages: list[Any], sent: dict[str, Any]) -> dict[str, Any] | None:
        """The first choice, or `None` if the server has just refused one of the parameters."""
        body = json.dumps({"model": self._model, "messages": messages, **sent}).encode()
        request = urllib.request.Request(self._url, body, {"Content-Type": "application/json"})
        if self._api_key:
            request.add_unredirected_header("Authorization", f"Bearer {self._api_key}")
        try:
            with urllib.request.urlopen(request, timeout=self._timeout) as response:
                answer = response.read(_LARGEST_REPLY)
        except urllib.error.HTTPError as error:
            self._heed(error, sent)
            return None
        except (OSError, HTTPException) as error:
            if isinstance(getattr(error, "reason", None), ConnectionRefusedError):
                raise UsageError(f"{self._shown_url} refused {self._model!r}: {error}") from error
            raise _Failure(str(error)) from error
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            if isinstance((choice := json.loads(answer)["choices"][0])["message"], dict):
                return choice
        raise _Failure(f"its reply held no message, but {self._quote(answer)}")

    def _heed(self, error: urllib.error.HTTPError, sent: dict[str, Any]) -> None:
        """A wrong key, model or address would fail for every photo, so it stops the search."""
        body = b""
        with error, suppress(OSError, HTTPException):
            body = error.read(_LARGEST_REPLY)
        problem = f"{error}, {self._quote(body)}"
        if error.code in (*_BAD_REQUEST, 403) and _MODERATION.search(
            body
        ):  # about this photo alone
            raise EditError(f"{self.name} declined: {problem}.")
        named = [name for name in sent if re.search(rf"\b{name}\b", problem)]
        if named and error.code in _BAD_REQUEST:
            self._refused.add(named[0])
            return
        if b"insufficient_quota" in body or (
            error.code < 500 and error.code not in _WORTH_RETRYING
        ):
            raise UsageError(f"{self._shown_url} refused {self._model!r}: {problem}") from error
        raise _Failure(problem, _seconds(error.headers.get("Retry-After", ""))) from error

    def _quote(self, body: bytes) -> str:
        """Its reason goes into results, and a server may echo the key."""
        text = body.decode(errors="replace")
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            text = str(json.loads(text)["error"]["message"])
        return repr((text.replace(self._api_key, "[the key]") if self._api_key else text)[:400])


class _Failure(Exception):
    """It may pass, perhaps after the `wait` that the server asked for."""

    def __init__(self, problem: str, wait: float = 0.0) -> None:
        self.problem, self.wait = problem, wait


def _messages(image: np.ndarray, prompt: str) -> list[Any]:
    Image.fromarray(image).save(png := io.BytesIO(), "PNG")
    address = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    content = [
        {"type": "image_url", "image_url": {"url": address}},
        {"type": "text", "text": prompt},
    ]
    return [{"role": "user", "content": content}]


def _text(content: Any) -> str:
    """Some servers give a list of parts, and some leave the thoughts in."""
    if isinstance(content, list):
        parts = (x for x in content if isinstance(x, dict) and x.get("type") == "text")
        content = "".join(str(part.get("text", "")) for part in parts)
    return _THOUGHTS.sub("", content).strip() if isinstance(content, str) else ""


def _seconds(retry_after: str) -> float:
    """The header holds seconds or a date."""
    with suppress(ValueError):
        return max(0.0, float(retry_after))
    with suppress(ValueError):
        return max(0.0, parsedate_to_datetime(retry_after).timestamp() - time.time())
    return 0.0
