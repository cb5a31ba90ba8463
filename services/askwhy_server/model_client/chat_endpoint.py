"""HTTP calls to `/chat/completions`: credentials, concurrency, retries and error translation."""

import asyncio
import math
import os
import re
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from email.utils import parsedate_to_datetime
from typing import Any
from urllib.parse import urlsplit

import httpx2
import msgspec
import openai

from askwhy import errors
from askwhy.channel import is_loopback_host
from askwhy.formatting import shorten_text
from askwhy_server.inference.config import ModelSettings
from askwhy_server.model_client.chat_reply import FILTERED_MESSAGE, ChatReply, TokenCounts
from askwhy_server.model_client.usage import Usage

API_KEY_VARIABLE = "ASKWHY_API_KEY"
MAX_RETRIES = 3
# The `openai` package does not wait longer than this either.
_MAX_RETRY_AFTER_SECONDS = 120
_MAX_DETAIL_CHARACTERS = 300
# None is `Unavailable`, which each gRPC hop would retry again.
_ERROR_TYPES: dict[int, type[errors.AskwhyError]] = {
    **dict.fromkeys((400, 413, 422), errors.InvalidInput),
    **dict.fromkeys((429, 503), errors.Overloaded),
    404: errors.UnknownModel,
    408: errors.TimedOut,
}


class ChatEndpoint:
    """The endpoint at `settings.base_url`. Every request is counted in `usage`.

    The `openai` package retries each request. A `Retry-After` header also delays all others.
    """

    def __init__(self, settings: ModelSettings, usage: Usage) -> None:
        self.url, self._settings, self._usage = _parse_base_url(settings.base_url), settings, usage
        self._api_key = _read_api_key()
        self._request_slots = asyncio.Semaphore(settings.max_requests)
        self._resume_time = 0.0
        # Credentials in the OPENAI_* variables are meant for OpenAI, and not for this URL.
        self._headers: dict[str, str | openai.Omit] = {
            "Authorization": f"Bearer {self._api_key}" if self._api_key else openai.omit,
            "OpenAI-Organization": openai.omit,
            "OpenAI-Project": openai.omit,
        }
        parts = urlsplit(self.url)
        # A proxy from the environment could read plaintext, and cannot reach this host's loopback.
        is_direct = parts.scheme == "http" or is_loopback_host(parts.hostname or "")
        self._client = openai.AsyncOpenAI(
            base_url=self.url,
            api_key="unused",
            max_retries=MAX_RETRIES,
            timeout=httpx2.Timeout(settings.request_timeout, connect=5),
            http_client=openai.DefaultAsyncHttpxClient(
                follow_redirects=False,
                mounts={f"{parts.scheme}://": None} if is_direct else None,
                event_hooks={"request": [self._start_request], "response": [self._record_delay]},
            ),
        )

    async def complete(self, messages: Sequence[Mapping[str, str]]) -> ChatReply:
        """Request a greedy reply to `messages`. No error's message or cause holds the key."""
        defaults = {"temperature": 0, "max_completion_tokens": self._settings.max_answer_tokens}
        fields = defaults | dict(self._settings.extra_body or {})
        chat: Any = messages
        async with self._request_slots:
            try:
                response = await self._client.chat.completions.with_raw_response.create(
                    model=self._settings.model or "",
                    messages=chat,
                    extra_body={name: value for name, value in fields.items() if value is not None},
                    extra_headers=self._headers,
                )
            except openai.APIError as error:
                failure = self._translate_error(error)
            else:
                return self._parse_reply(response.content)
        raise failure

    async def aclose(self) -> None:
        await self._client.close()

    def _redact_key(self, text: str) -> str:
        """Remove each word of `text` that has either end of the key, as a masked key does."""
        if not (key := self._api_key):
            return text
        return re.sub(
            r"\S+",
            lambda word: "[key]" if key[:8] in word[0] or key[-4:] in word[0] else word[0],
            text,
        )

    async def _start_request(self, _: httpx2.Request) -> None:
        while (seconds := self._resume_time - time.monotonic()) > 0:
            if seconds > _MAX_RETRY_AFTER_SECONDS:
                raise errors.Overloaded(f"{self.url} asks for no requests for {seconds:,.0f} s")
            await asyncio.sleep(seconds)
        self._usage.request_count += 1

    async def _record_delay(self, response: httpx2.Response) -> None:
        if response.is_error:
            seconds = _parse_retry_after(response.headers.get("retry-after", ""))
            self._resume_time = max(self._resume_time, time.monotonic() + seconds)

    def _parse_reply(self, body: bytes) -> ChatReply:
        try:
            reply = msgspec.json.decode(body, type=ChatReply)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            raise errors.InternalError(f"{self.url} sent no chat completion: {error}") from None
        counts = reply.usage or TokenCounts()
        self._usage.prompt_tokens += counts.prompt_tokens or 0
        self._usage.completion_tokens += counts.completion_tokens or 0
        return reply

    def _translate_error(self, error: openai.APIError) -> errors.AskwhyError:
        if isinstance(error, openai.APITimeoutError):
            seconds = self._settings.request_timeout
            return errors.TimedOut(f"{self.url} timed out (--request-timeout is {seconds:g} s)")
        if not isinstance(error, openai.APIStatusError):
            return errors.InternalError(f"no connection to {self.url}; check --base-url")
        summary = f"{self.url} returned HTTP {(status := error.status_code)}"
        if status in {401, 403}:
            return errors.Unauthenticated(f"{summary}; check {API_KEY_VARIABLE}")
        if 300 <= status < 400:
            return errors.Unsupported(f"{summary}, a redirect; set --base-url to its target")
        if error.code == "content_filter":
            return errors.ModelFailed(FILTERED_MESSAGE)
        body = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        detail = shorten_text(
            " ".join(self._redact_key(str(body or "")).split()), _MAX_DETAIL_CHARACTERS
        )
        hint = "; check --model, and --base-url, which usually ends in /v1" * (status == 404)
        message = f"{summary} ({detail}){hint}" if detail else summary + hint
        return _ERROR_TYPES.get(status, errors.InternalError)(message)


def _parse_base_url(url: str | None) -> str:
    """No error repeats `url`, because it may hold a secret."""
    with suppress(ValueError):  # `port` raises it for an invalid port.
        parts = urlsplit(url or "")
        is_plain = not (re.search(r"[\s?#]", url or "") or "@" in parts.netloc)
        if parts.scheme in {"http", "https"} and parts.hostname and parts.port != 0 and is_plain:
            return parts.geturl().rstrip("/")
    raise errors.InvalidInput(
        "--base-url must be an http or https URL without a password or a query, such as "
        f"http://localhost:8000/v1; the key belongs in {API_KEY_VARIABLE}"
    )


def _read_api_key() -> str:
    key = os.environ.get(API_KEY_VARIABLE, "").strip()
    if not re.fullmatch(r"[!-~]*", key):  # The HTTP library's error would repeat the header.
        raise errors.InvalidInput(f"{API_KEY_VARIABLE} must be printable ASCII without spaces")
    return key


def _parse_retry_after(value: str) -> float:
    """Return the delay in seconds of a header with seconds or a date, or 0 if it is malformed."""
    with suppress(ValueError):
        return seconds if math.isfinite(seconds := float(value)) else 0
    with suppress(ValueError, OverflowError):
        return parsedate_to_datetime(value).timestamp() - time.time()
    return 0
