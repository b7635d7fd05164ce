"""The two clients. They differ only in how they wait: `calls.py` says what is sent."""

import inspect
import logging
import ssl
import time
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import aclosing, contextmanager
from functools import cache, update_wrapper
from typing import Any, Concatenate, ParamSpec, Self, Unpack

import httpx
from tenacity import AsyncRetrying, RetryCallState, Retrying, retry_if_exception, wait_fixed

from knowsteer_client import calls, research
from knowsteer_client.calls import CHAT, Call, Messages, Options, T
from knowsteer_client.replies import Events, Json, Reply, ServerError, check_status
from knowsteer_common.errors import KnowsteerError

log = logging.getLogger(__name__)

DEFAULT_URL = "http://127.0.0.1:8000"
PAUSE = 1.0  # Seconds between tries, while a server is waited for.
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}

P = ParamSpec("P")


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
        "limits": httpx.Limits(max_connections=None, max_keepalive_connections=20),
        "verify": _tls(),
    }


def _post(http: httpx.AsyncClient, url: httpx.URL, body: Json) -> httpx.Request:
    """As `build_request` would, without merging URLs, headers and cookies anew each time."""
    return httpx.Request(
        "POST", url, headers=http.headers, json=body, extensions={"timeout": http.timeout.as_dict()}
    )


def _public(http: httpx.Client | httpx.AsyncClient) -> str:
    return str(http.base_url.copy_with(userinfo=b"")).rstrip("/")


@contextmanager
def _explained(http: httpx.Client | httpx.AsyncClient) -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise ServerError(f"No answer from {_public(http)}: {error!r}.") from None


def _waiting(url: str, patience: float) -> Json:
    """Tenacity's settings. The time counts from the first failure, however long that one took."""
    failed_at: list[float] = []

    def is_away(error: BaseException) -> bool:
        return isinstance(error, ServerError) and error.status in (None, 429, 502, 503, 504)

    def is_over(_: RetryCallState) -> bool:
        failed_at.append(time.monotonic())
        if patience and len(failed_at) == 1:
            log.warning("%s does not answer. Waiting up to %.0f seconds.", url, patience)
        return failed_at[-1] - failed_at[0] >= patience

    retry = retry_if_exception(is_away)
    return {"retry": retry, "stop": is_over, "wait": wait_fixed(PAUSE), "reraise": True}


def _blocking(make: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *args: P.args, **options: P.kwargs) -> T:
        return self._send(make(*args, **options))

    _describe(method, make)
    return method


def _awaited(
    make: Callable[P, Call[T]],
) -> Callable[Concatenate["AsyncClient", P], Coroutine[None, None, T]]:
    async def method(self: "AsyncClient", /, *args: P.args, **options: P.kwargs) -> T:
        return await self._send(make(*args, **options))

    _describe(method, make)
    return method


def _describe(method: Any, make: Callable[..., object]) -> None:
    """So that `help` shows the call's own arguments and text."""
    own = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    update_wrapper(method, make)
    method.__signature__ = inspect.Signature([own, *inspect.signature(make).parameters.values()])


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
        self.url = _public(self._http)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()

    def model(self) -> str:
        self._model = self._model or self._send(calls.FIRST_MODEL)
        return self._model

    profile = _blocking(calls.profile)
    chat = _blocking(calls.chat)
    knowledge = _blocking(calls.knowledge)
    claims = _blocking(calls.claims)
    latents = _blocking(research.latents)
    activations = _blocking(research.activations)
    put_direction = _blocking(research.put_direction)
    get_direction = _blocking(research.get_direction)
    put_readout = _blocking(research.put_readout)
    delete_direction = _blocking(research.delete_direction)
    delete_readout = _blocking(research.delete_readout)
    save_profile = _blocking(research.save_profile)

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Iterator[Reply]:
        body = {"model": self.model()} | calls.body_of(messages, options) | _STREAMED
        events = Events(body)
        with _explained(self._http), self._http.stream("POST", CHAT, json=body) as response:
            if not response.is_success:
                response.read()
            check_status(response)
            for data in response.iter_bytes():
                yield from events.feed(data)
        events.close()

    def request(
        self, method: str, path: str, body: Json | None = None, *, patience: float = 0
    ) -> bytes:
        """Any route under /v1. A busy or restarting server is waited for `patience` seconds."""
        send = Retrying(**_waiting(self.url, patience)).wraps(self._send)
        return send(Call(method, path, bytes, body))

    def _send(self, call: Call[T]) -> T:
        body = {"model": self.model()} | (call.body or {}) if call.names_model else call.body
        with _explained(self._http):
            response = self._http.request(call.method, call.path, json=body)
        check_status(response)
        return call.parse(response.content)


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
        self.url = _public(self._http)
        self._chat_url = self._http.build_request("POST", CHAT).url

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._http.aclose()

    async def model(self) -> str:
        self._model = self._model or await self._send(calls.FIRST_MODEL)
        return self._model

    profile = _awaited(calls.profile)
    chat = _awaited(calls.chat)
    knowledge = _awaited(calls.knowledge)
    claims = _awaited(calls.claims)
    latents = _awaited(research.latents)
    activations = _awaited(research.activations)
    put_direction = _awaited(research.put_direction)
    get_direction = _awaited(research.get_direction)
    put_readout = _awaited(research.put_readout)
    delete_direction = _awaited(research.delete_direction)
    delete_readout = _awaited(research.delete_readout)
    save_profile = _awaited(research.save_profile)

    async def stream(self, messages: Messages, **options: Unpack[Options]) -> AsyncIterator[Reply]:
        body = {"model": await self.model()} | calls.body_of(messages, options) | _STREAMED
        events = Events(body)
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

    async def request(
        self, method: str, path: str, body: Json | None = None, *, patience: float = 0
    ) -> bytes:
        send = AsyncRetrying(**_waiting(self.url, patience)).wraps(self._send)
        return await send(Call(method, path, bytes, body))

    async def _send(self, call: Call[T]) -> T:
        body = {"model": await self.model()} | (call.body or {}) if call.names_model else call.body
        with _explained(self._http):
            response = await self._http.request(call.method, call.path, json=body)
        check_status(response)
        return call.parse(response.content)
