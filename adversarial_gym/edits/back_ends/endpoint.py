"""A multimodal model behind an OpenAI-compatible server."""

import base64
import io
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qsl

import numpy as np
import openai
from PIL import Image

from adversarial_gym.edits.back_ends.chat import TEMPERATURE, Chat, is_refusal
from adversarial_gym.edits.scenario import EditError
from adversarial_gym.runtime.errors import UsageError

_ATTEMPTS = 3
_LONGEST_WAIT = 120  # seconds, after which the client no longer waits as a server asks
_FIRST_TOKENS, _MOST_TOKENS = 256, 16_384
_MAY_PASS, _BAD_REQUEST = (408, 409, 429), (400, 422)
_MODERATION = re.compile("content_(policy|filter)|flagged|moderation")
_THOUGHTS = re.compile(r"(?s)^.*</think(?:ing)?>|<think(?:ing)?>.*")


class ChatEndpoint(Chat):
    """A multimodal model behind an OpenAI-compatible server, which is sent the photos.

    It learns which parameters the model refuses, and how many tokens it needs to think.

    Args:
        url: What comes before `/chat/completions`, usually ending in `/v1`.
        model: Its name on that server.
        api_key: The only credential that is sent. No `OPENAI_*` variable is.
        timeout: In seconds. A failed or malformed reply is asked for three times in all.
    """

    def __init__(
        self, url: str, model: str, *, api_key: str | None = None, timeout: float = 120
    ) -> None:
        if not url.startswith(("http://", "https://")):
            raise UsageError(f"The endpoint must start with http:// or https://, unlike {url!r}.")
        self._address, _, query = url.partition("?")  # a query may hold a key, so it is not shown
        self._query, self._model = dict(parse_qsl(query, keep_blank_values=True)), model
        self._api_key, self._timeout = api_key, timeout
        self._tokens, self._refused = _FIRST_TOKENS, set[str]()
        self.name = f"{model}, at an endpoint"

    def reply(self, image: np.ndarray, prompt: str, seed: int) -> str:
        return self._ask(image, prompt, r"(?s)(\S.*)", {"temperature": TEMPERATURE, "seed": seed})

    def choose(self, image: np.ndarray, prompt: str, answers: Sequence[str]) -> str:
        # Before more words, "A" is the article. So is "No image" no answer, nor "Yes or no".
        opens = r"(?<!\ba)(?= (?:it|is|there|they|both|the|this|that|i|because)\b)"
        pattern = rf"(?i)^\W*(?:answer\W*)?({'|'.join(answers)})\b(?:(?![ /-]\w)|{opens})"
        return self._ask(image, prompt, pattern, {"temperature": 0}).capitalize()

    def _ask(self, image: np.ndarray, prompt: str, pattern: str, options: dict[str, Any]) -> str:
        messages = _messages(image, prompt)
        for _ in range(_ATTEMPTS):
            if found := re.search(pattern, text := self._complete(messages, options)):
                return found[1]
        raise EditError(f"{self.name} gave no usable answer: it said {self._quote(text)}.")

    def _complete(self, messages: list[Any], options: dict[str, Any]) -> str:
        """The answer without any thoughts. Each repeat drops a parameter or allows more tokens."""
        while True:
            # Most servers know only the older name, and OpenAI's reasoning models only the newer.
            limit = "max_completion_tokens" if "max_tokens" in self._refused else "max_tokens"
            wanted = options | {limit: self._tokens}
            sent = {name: value for name, value in wanted.items() if name not in self._refused}
            if (choice := self._post(messages, sent)) is None:
                continue
            text, ending = _text(choice["message"].get("content")), choice.get("finish_reason")
            refusal = choice["message"].get("refusal")
            if ending == "content_filter" and not refusal:
                refusal = "filtered"
            if refusal or is_refusal(text):
                raise EditError(f"{self.name} declined: {self._quote(str(refusal or text))}.")
            if ending != "length" or "\n" in text:  # only a first line is needed
                return text
            if self._tokens >= _MOST_TOKENS:
                raise EditError(f"{self.name} had not answered after {_MOST_TOKENS:,} tokens.")
            self._tokens *= 4

    def _post(self, messages: list[Any], sent: dict[str, Any]) -> dict[str, Any] | None:
        """The first choice, or `None` if the server has just refused one of the parameters."""
        try:
            body = self._send(messages, sent)
        except openai.APIStatusError as error:
            problem = self._heed(error, sent)
        except openai.APIConnectionError as error:
            problem = self._lost_connection(error)
        else:
            with suppress(LookupError, TypeError, ValueError, RecursionError):
                if isinstance((choice := json.loads(body)["choices"][0])["message"], dict):
                    return choice
            return {"message": {}}
        if problem is not None:  # raised here, since the client's own error may quote the key
            raise problem
        return None

    def _send(self, messages: list[Any], sent: dict[str, Any]) -> str:
        """A client lasts one request, so that an endpoint can be copied to other processes."""
        with openai.OpenAI(
            base_url=self._address,
            api_key="unused",
            timeout=self._timeout,
            max_retries=_ATTEMPTS - 1,
            default_query=self._query,
            http_client=openai.DefaultHttpxClient(follow_redirects=False),
        ) as client:
            # Its own headers come partly from OPENAI_* variables, which were set for OpenAI.
            headers: dict[str, Any] = {name.lower(): openai.omit for name in client.default_headers}
            headers |= {
                "accept": "application/json",
                "content-type": "application/json",
                "user-agent": client.user_agent,
                "authorization": f"Bearer {self._api_key}" if self._api_key else openai.omit,
            }
            return client.chat.completions.with_raw_response.create(
                model=self._model, messages=messages, extra_headers=headers, **sent
            ).text

    def _heed(self, error: openai.APIStatusError, sent: dict[str, Any]) -> Exception | None:
        """A wrong key, model or address would fail for every photo, so it stops the search."""
        status, body = error.status_code, error.response.text
        problem = f"HTTP {status}, {self._quote(body)}"
        if status in (*_BAD_REQUEST, 403) and _MODERATION.search(body):  # about this photo alone
            return EditError(f"{self.name} declined: {problem}.")
        named = [name for name in sent if re.search(rf"\b{name}\b", problem)]
        if named and status in _BAD_REQUEST:
            self._refused.add(named[0])
            return None
        if "insufficient_quota" in body or (status < 500 and status not in _MAY_PASS):
            return UsageError(f"{self._address} refused {self._model!r}: {problem}")
        pause = error.response.headers.get("Retry-After", "")
        if pause.isdecimal() and int(pause) > _LONGEST_WAIT:
            return UsageError(f"{self.name} asks for a pause of {pause} s: {problem}")
        return EditError(f"{self.name} gave no usable answer: {problem}.")

    def _lost_connection(self, error: BaseException) -> Exception:
        cause: BaseException | None = error
        while cause is not None:
            if isinstance(cause, ConnectionRefusedError):
                return UsageError(f"{self._address} refused {self._model!r}: {cause}")
            cause = cause.__cause__ or cause.__context__
        return EditError(f"{self.name} gave no usable answer: {error}")

    def _quote(self, text: str) -> str:
        """Its reason goes into results, and a server may echo the key."""
        with suppress(LookupError, TypeError, ValueError, RecursionError):
            text = str(json.loads(text)["error"]["message"])
        return repr((text.replace(self._api_key, "[the key]") if self._api_key else text)[:400])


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
