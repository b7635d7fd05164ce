"""Chats with steering and scores, through httpx."""

import ssl
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from functools import cache
from typing import Any, Self, TypedDict, Unpack

import httpx

from knowsteer_client.replies import (
    Events,
    Json,
    Knowledge,
    Reply,
    ServerError,
    check_status,
    parse_json,
    parse_knowledge,
    parse_reply,
    with_receipt,
)
from knowsteer_common.errors import KnowsteerError

DEFAULT_URL = "http://127.0.0.1:8000"
_CHAT = "chat/completions"
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

Messages = str | Sequence[Mapping[str, Any]]  # A text stands for one user message.
Entities = Sequence[str | Mapping[str, int]]  # Or "auto".


class Options(TypedDict, total=False):
    steering: Sequence[Mapping[str, Any]]
    entities: Entities
    guard: Mapping[str, Any]
    scores: bool | Sequence[str]
    prompt_scores: bool
    max_tokens: int
    temperature: float
    seed: int
    logprobs: bool
    extra: Mapping[str, Any]  # Any other field of the request, `model` included.


@cache
def _tls() -> ssl.SSLContext:
    """Loading the certificates takes longer than many requests, so clients share them."""
    return httpx.create_ssl_context()


def _settings(url: str, api_key: str | None, timeout: float) -> Json:
    """`url` may end in /v1, as an OpenAI base URL does."""
    try:
        base = httpx.URL(url.rstrip("/"))
    except httpx.InvalidURL as error:
        raise KnowsteerError(f"Cannot use this URL: {error}") from None
    if base.scheme not in ("http", "https") or not base.host:
        raise KnowsteerError(f"A URL starts with http:// or https://, as in {DEFAULT_URL}.")
    if api_key and not (api_key.isascii() and api_key.isprintable() and api_key == api_key.strip()):
        raise KnowsteerError("The API key must be printable ASCII, with no space at either end.")
    versioned = any(part[:2] == "v1" for part in base.path.split("/"))
    return {
        "base_url": base if versioned else base.copy_with(path=base.path.rstrip("/") + "/v1"),
        "headers": {"Authorization": f"Bearer {api_key}"} if api_key else {},
        "timeout": httpx.Timeout(timeout, connect=10),
        "verify": _tls(),
    }


def _request(model: str, messages: Messages, options: Options) -> Json:
    if isinstance(messages, str):
        messages = [{"role": "user", "content": messages}]
    body: Json = {"model": model, "messages": messages, **options}
    body |= body.pop("extra", {})
    if body.get("n", 1) != 1:
        raise KnowsteerError("This client reads one choice. For n above 1, use `openai`.")
    return body


def _post(http: httpx.AsyncClient, url: httpx.URL, body: Json) -> httpx.Request:
    """As `build_request` would, without merging URLs, headers and cookies anew each time."""
    return httpx.Request(
        "POST", url, headers=http.headers, json=body, extensions={"timeout": http.timeout.as_dict()}
    )


def _first_model(listing: Json) -> str:
    try:
        return str(listing["data"][0]["id"])
    except (LookupError, TypeError):
        raise ServerError("The server lists no model, so name one.", 200) from None


@contextmanager
def _explained(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        url = http.base_url.copy_with(userinfo=b"")
        raise ServerError(f"No answer from {url}: {error!r}.") from None


class Client:
    """With no `model`, it uses the first that the server lists."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float = 600,
        transport: httpx.BaseTransport | None = None,
    ) -> None:
        self._http = httpx.Client(transport=transport, **_settings(url, api_key, timeout))
        self._model = model

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def model(self) -> str:
        self._model = self._model or _first_model(parse_json(self._call("models")))
        return self._model

    def profile(self) -> Json:
        """The directions, readouts and SAEs that a request can name."""
        return parse_json(self._call("profile"))

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        body = _request(self.model(), messages, options)
        return with_receipt(parse_reply(self._call(_CHAT, body)), body)

    def knowledge(self, messages: Messages, entities: Entities = "auto") -> Knowledge:
        """The risk of a wrong answer, and each name's scores, with nothing generated."""
        body = _request(self.model(), messages, {"entities": entities})
        return parse_knowledge(self._call("knowledge", body))

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Iterator[Reply]:
        events = Events(body := _request(self.model(), messages, options) | _STREAMED)
        with _explained(self._http), self._http.stream("POST", _CHAT, json=body) as response:
            if not response.is_success:
                response.read()
            check_status(response)
            for data in response.iter_bytes():
                yield from events.feed(data)
        events.close()

    def _call(self, path: str, body: Json | None = None) -> bytes:
        with _explained(self._http):
            response = self._http.request("POST" if body else "GET", path, json=body)
        check_status(response)
        return response.content


class AsyncClient:
    """`Client`, for asyncio."""

    def __init__(
        self,
        url: str = DEFAULT_URL,
        *,
        model: str | None = None,
        api_key: str | None = None,
        timeout: float = 600,
        transport: httpx.AsyncBaseTransport | None = None,
    ) -> None:
        self._http = httpx.AsyncClient(transport=transport, **_settings(url, api_key, timeout))
        self._model = model
        self._chat_url = self._http.build_request("POST", _CHAT).url

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def model(self) -> str:
        self._model = self._model or _first_model(parse_json(await self._call("models")))
        return self._model

    async def profile(self) -> Json:
        return parse_json(await self._call("profile"))

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        body = _request(await self.model(), messages, options)
        return with_receipt(parse_reply(await self._call(_CHAT, body)), body)

    async def knowledge(self, messages: Messages, entities: Entities = "auto") -> Knowledge:
        body = _request(await self.model(), messages, {"entities": entities})
        return parse_knowledge(await self._call("knowledge", body))

    async def stream(self, messages: Messages, **options: Unpack[Options]) -> AsyncIterator[Reply]:
        events = Events(body := _request(await self.model(), messages, options) | _STREAMED)
        with _explained(self._http):
            response = await self._http.send(_post(self._http, self._chat_url, body), stream=True)
            async with aclosing(response):
                if not response.is_success:
                    await response.aread()
                check_status(response)
                async for data in response.aiter_bytes():
                    for reply in events.feed(data):
                        yield reply
        events.close()

    async def _call(self, path: str, body: Json | None = None) -> bytes:
        with _explained(self._http):
            response = await self._http.request("POST" if body else "GET", path, json=body)
        check_status(response)
        return response.content
