"""The two clients. They differ only in how they wait: `calls.py` says what is sent."""

import logging
import ssl
import time
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import aclosing, contextmanager
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self, Unpack

import httpx
from numpy.typing import ArrayLike
from tenacity import AsyncRetrying, RetryCallState, Retrying, retry_if_exception, wait_fixed

from knowsteer_client import calls, research
from knowsteer_client.calls import CHAT, Call, Entities, Messages, Options, T
from knowsteer_client.replies import (
    AnswerCheck,
    Events,
    Json,
    Knowledge,
    Reply,
    ServerError,
    check_status,
)
from knowsteer_client.research import ActivationOptions, Activations, DirectionOptions, Latent
from knowsteer_common.errors import KnowsteerError

log = logging.getLogger(__name__)

DEFAULT_URL = "http://127.0.0.1:8000"
PAUSE = 1.0  # Seconds between tries, while a server is waited for.
_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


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

    def profile(self) -> Json:
        """The directions, readouts and SAEs that a request can name."""
        return self._send(calls.PROFILE)

    def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        return self._send(calls.chat(self.model(), messages, options))

    def knowledge(self, messages: Messages, entities: Entities = "auto") -> Knowledge:
        """The risk of a wrong answer, and each name's scores, with nothing generated."""
        return self._send(calls.knowledge(self.model(), messages, entities))

    def claims(
        self,
        messages: Messages,
        answer: str | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
    ) -> AnswerCheck:
        """The risks in an answer that exists already: `answer`, or else the last message."""
        return self._send(calls.claims(self.model(), messages, answer, extra))

    def latents(self, text: str, *, limit: int = 10, sae: str | None = None) -> list[Latent]:
        """The SAE latents that fire most distinctly on this text, best first."""
        return self._send(research.latents(text, limit, sae))

    def activations(
        self,
        messages: Messages | Sequence[Messages] | None = None,
        *,
        layers: Sequence[int] | Literal["all"],
        **options: Unpack[ActivationOptions],
    ) -> Activations:
        """The residual stream of one chat or of several: `[prompt][layer]` is an array."""
        return self._send(research.activations(self.model(), messages, layers, options))

    def put_direction(
        self,
        name: str,
        vector: ArrayLike | None = None,
        *,
        layer: int,
        **options: Unpack[DirectionOptions],
    ) -> Json:
        """Name a vector, or the mean difference of the `positive` and `negative` texts."""
        return self._send(research.put_direction(name, vector, layer, options))

    def put_readout(self, name: str, weight: ArrayLike, bias: ArrayLike = 0, *, layer: int) -> Json:
        """Name a linear probe, so that `scores` and `guard` can read it."""
        return self._send(research.put_readout(name, weight, bias, layer))

    def delete_direction(self, name: str) -> None:
        self._send(research.delete("directions", name))

    def delete_readout(self, name: str) -> None:
        self._send(research.delete("readouts", name))

    def save_profile(self, folder: str | Path) -> None:
        """Write the served profile, with what was put there since, as a folder for --profile."""
        self._send(research.save_profile(Path(folder)))

    def stream(self, messages: Messages, **options: Unpack[Options]) -> Iterator[Reply]:
        events = Events(body := calls.request(self.model(), messages, options) | _STREAMED)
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
        retrying = Retrying(**_waiting(self.url, patience))
        return retrying(self._send, Call(method, path, bytes, body))

    def _send(self, call: Call[T]) -> T:
        with _explained(self._http):
            response = self._http.request(call.method, call.path, json=call.body)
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

    async def profile(self) -> Json:
        return await self._send(calls.PROFILE)

    async def chat(self, messages: Messages, **options: Unpack[Options]) -> Reply:
        return await self._send(calls.chat(await self.model(), messages, options))

    async def knowledge(self, messages: Messages, entities: Entities = "auto") -> Knowledge:
        return await self._send(calls.knowledge(await self.model(), messages, entities))

    async def claims(
        self,
        messages: Messages,
        answer: str | None = None,
        *,
        extra: Mapping[str, Any] | None = None,
    ) -> AnswerCheck:
        return await self._send(calls.claims(await self.model(), messages, answer, extra))

    async def latents(self, text: str, *, limit: int = 10, sae: str | None = None) -> list[Latent]:
        return await self._send(research.latents(text, limit, sae))

    async def activations(
        self,
        messages: Messages | Sequence[Messages] | None = None,
        *,
        layers: Sequence[int] | Literal["all"],
        **options: Unpack[ActivationOptions],
    ) -> Activations:
        return await self._send(research.activations(await self.model(), messages, layers, options))

    async def put_direction(
        self,
        name: str,
        vector: ArrayLike | None = None,
        *,
        layer: int,
        **options: Unpack[DirectionOptions],
    ) -> Json:
        return await self._send(research.put_direction(name, vector, layer, options))

    async def put_readout(
        self, name: str, weight: ArrayLike, bias: ArrayLike = 0, *, layer: int
    ) -> Json:
        return await self._send(research.put_readout(name, weight, bias, layer))

    async def delete_direction(self, name: str) -> None:
        await self._send(research.delete("directions", name))

    async def delete_readout(self, name: str) -> None:
        await self._send(research.delete("readouts", name))

    async def save_profile(self, folder: str | Path) -> None:
        await self._send(research.save_profile(Path(folder)))

    async def stream(self, messages: Messages, **options: Unpack[Options]) -> AsyncIterator[Reply]:
        events = Events(body := calls.request(await self.model(), messages, options) | _STREAMED)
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
        retrying = AsyncRetrying(**_waiting(self.url, patience))
        return await retrying(self._send, Call(method, path, bytes, body))

    async def _send(self, call: Call[T]) -> T:
        with _explained(self._http):
            response = await self._http.request(call.method, call.path, json=call.body)
        check_status(response)
        return call.parse(response.content)
