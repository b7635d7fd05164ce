"""The few calls that the evaluator makes, over one httpx client."""

from typing import Any

import httpx

from knowsteer.errors import KnowsteerError

Json = dict[str, Any]


class ServerError(KnowsteerError):
    """One request failed."""


class MissingReceiptError(KnowsteerError):
    """The server ignored `steering`, so none of its answers can be trusted."""


def connect(url: str, api_key: str | None, concurrency: int) -> httpx.AsyncClient:
    """`url` may end in /v1, as an OpenAI base URL does."""
    try:
        return httpx.AsyncClient(
            base_url=url.rstrip("/").removesuffix("/v1") + "/v1",
            headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
            timeout=httpx.Timeout(600, connect=10),
            limits=httpx.Limits(max_connections=concurrency),
        )
    except (httpx.InvalidURL, UnicodeError) as error:
        raise KnowsteerError(f"Cannot use this URL or key: {error}") from None


async def call(http: httpx.AsyncClient, path: str, body: Json | None = None) -> Json:
    try:
        response = await http.request("GET" if body is None else "POST", path, json=body)
    except httpx.HTTPError as error:
        raise ServerError(f"No answer from {http.base_url}: {error!r}.") from None
    if not response.is_success or "json" not in response.headers.get("content-type", ""):
        raise ServerError(f"{response.url} gave {response.status_code}: {response.text[:300]}")
    reply: Json = response.json()
    return reply


async def chat(http: httpx.AsyncClient, body: Json) -> str:
    """The reply's text. A steered request must come back with its receipt."""
    reply = await call(http, "chat/completions", body)
    applied = [item for item in reply.get("steering") or [] if not item.get("at_load")]
    if len(applied) < len(body.get("steering", [])):
        raise MissingReceiptError(
            f"{http.base_url} answered without a steering receipt, so it did not steer. "
            "Is it a knowsteer server, with no gateway dropping fields?"
        )
    return reply["choices"][0]["message"]["content"] or ""
