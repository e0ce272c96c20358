"""A chat model behind an OpenAI-compatible URL, such as vLLM's."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple
from urllib.parse import unquote, urlsplit

from huggingface_hub import InferenceClient, get_session
from huggingface_hub.errors import HfHubHTTPError
from tenacity import retry, retry_if_exception, stop_after_attempt, wait_exponential

from ..errors import UsageError
from ..messages import printable
from .reasoning import REASONING_TOKENS, after_reasoning, thought_in
from .rows import Row

_TIMEOUT, _TRIES = 600, 6
_WAITS = wait_exponential(multiplier=2, max=60)  # add up to a minute, past a limit per minute


class Rejected(UsageError):
    """The server will not take this request, though it may take others."""


class Completion(NamedTuple):
    text: str | None  # after any reasoning. None if that never ended.
    ended: bool
    reasoning: str
    calls: list[Row]  # each with a `name` and `arguments`


def is_url(name: str) -> bool:
    return name.lower().startswith(("http://", "https://"))


class ServedModel:
    """`url` is the API's, then `#` and the model's name, which a server of one model does not need."""

    def __init__(self, url: str, api_key: str | None, key_variable: str) -> None:
        parts, self._key_variable = urlsplit(url), key_variable
        if "@" in parts.netloc or parts.query:
            raise UsageError(f"A model's URL takes no user, password or query. Put an API key in {key_variable}.")
        path = parts.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        self._url = f"{parts.scheme}://{parts.netloc}{path}"
        self._api_key = api_key or "none"  # without one, the client would send the user's Hugging Face token
        self._client = InferenceClient(
            base_url=f"{self._url}/chat/completions", api_key=self._api_key, timeout=_TIMEOUT
        )
        try:
            self.model = unquote(parts.fragment) or self._only_model()
            self._request([{"role": "user", "content": "Hello"}], None, 1)
        except UsageError:
            raise
        except Exception as error:
            raise self._failure(error) from None

    @property
    def name(self) -> str:
        return f"{self._url}#{self.model}"

    def complete(self, messages: Sequence[Row], tools: Any, max_new_tokens: int, tries: int = _TRIES) -> Completion:
        """Greedily. A server counts reasoning among the tokens, so a reply that it cut short is asked for again."""
        patiently = retry(
            retry=retry_if_exception(_may_pass), wait=_WAITS, stop=stop_after_attempt(tries), reraise=True
        )
        try:
            found = patiently(self._request)(messages, tools, max_new_tokens)
            if not found.ended and (found.text is None or found.reasoning):
                found = patiently(self._request)(messages, tools, max_new_tokens, REASONING_TOKENS)
        except Exception as error:
            raise self._failure(error) from None
        return found

    def _request(self, messages: Sequence[Row], tools: Any, limit: int, more: int = 0) -> Completion:
        options = {"model": self.model, "tools": tools, "max_tokens": limit + more, "temperature": 0}
        choice = (response := self._client.chat_completion(list(messages), **options)).choices[0]
        message, ended = choice.message, choice.finish_reason != "length"
        content, apart = message.content or "", message.get("reasoning") or message.get("reasoning_content") or ""
        calls = [
            {"name": call.function.name, "arguments": _as_object(call.function.arguments)}
            for call in message.tool_calls or ()
        ]
        if apart.strip() and not (content.strip() or calls):
            return Completion(None, ended, "", [])
        opened = content if "<think>" in content else f"<think>{content}"  # the template may have opened it
        text, reasoning = after_reasoning(content), apart.strip() or thought_in(opened)
        if more and text and response.usage:  # it may have spent the reasoning's tokens on its answer
            room = round(limit * (len(text) + len(reasoning)) / max(response.usage.completion_tokens, 1))
            text, ended = text[:room], ended and len(text) <= room
        return Completion(text, ended, reasoning, calls)

    def _only_model(self) -> str:
        response = get_session().get(f"{self._url}/models", headers={"Authorization": f"Bearer {self._api_key}"})
        if len(names := [each["id"] for each in response.raise_for_status().json()["data"]]) != 1:
            served = printable(", ".join(names[:12])) or "no model"
            raise UsageError(f"{self._url} lists {served}. Name one, as in `{self._url}#NAME`.")
        return names[0]

    def _failure(self, error: Exception) -> UsageError:
        status = _status(error)
        said = f"{status} {error.response.text}" if isinstance(error, HfHubHTTPError) else error
        cause = " ".join(f"{type(error).__name__}: {said}".split())
        cause = cause if self._api_key == "none" else cause.replace(self._api_key, "<hidden>")
        advice = f" Put its API key in {self._key_variable}." * (status in (401, 403))
        kind = Rejected if status in (400, 422) else UsageError
        return kind(printable(f"The server at {self._url} gave no answer: {cause:.400}{advice}"))


def _status(error: BaseException) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, Exception) and (
        (status := _status(error)) is None or status in (408, 429) or status >= 500
    )


def _as_object(arguments: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(arguments)
    return arguments
