"""The connection to a running knowsteer server. It waits for one that is busy or restarting."""

import logging
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import httpx
from pydantic import BaseModel, ValidationError

from knowsteer.models.loading import load_tokenizer
from knowsteer.models.shape import ModelShape
from knowsteer_common.errors import KnowsteerError

log = logging.getLogger(__name__)

PATIENCE, _PAUSE, _LONGEST_REQUEST = 900, 1, 3600  # Seconds.
_BUSY = (429, 502, 503, 504)
_RESTRICTIONS = {
    "strength": "--max-strength",
    "no_removals": "--no-removals",
    "no_vectors": "--no-vectors",
    "presets_only": "--presets-only",
}


class Served(BaseModel):
    """All that a server's activations depend on."""

    model: str
    revision: str | None = None
    shape: ModelShape
    engine: str
    dtype: str
    quantization: str | None = None
    edits: list[dict[str, Any]]


class Server:
    def __init__(self, url: str, api_key: str | None, at_once: int) -> None:
        self._at_once = at_once
        try:
            address = httpx.URL(url.rstrip("/").removesuffix("/v1"))
            self.url = str(address.copy_with(userinfo=b""))
            self._http = httpx.Client(
                base_url=address,
                headers={"Authorization": f"Bearer {api_key}"} if api_key else {},
                timeout=httpx.Timeout(_LONGEST_REQUEST, connect=10),
                limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
            )
            response = self._http.get("/v1/profile", timeout=60)
        except (httpx.InvalidURL, httpx.TransportError, UnicodeError) as error:
            raise KnowsteerError(f"Cannot reach {url}: {error}") from None
        profile = self._usable(response)
        self.served = _served(profile)
        self.context: int = profile["served"]["context"]
        self.limits: Mapping[str, int] = profile["research"]

    def tokenizer(self, name: str) -> Any:
        """From the hub or from a folder on this machine, since a server sends only numbers."""
        try:
            return load_tokenizer(name, self.served.revision if name == self.served.model else None)
        except KnowsteerError as error:
            raise KnowsteerError(
                f"{error} Only its tokenizer is needed here, and --tokenizer can name a copy."
            ) from None

    def post(self, path: str, bodies: Sequence[Mapping[str, Any]]) -> list[httpx.Response]:
        """The response to each body."""
        responses = self._answers("POST", path, bodies)
        # Another model may have taken its place, with no request failing.
        (profile,) = self._answers("GET", "/v1/profile", [None])
        if (served := _served(self._usable(profile))) != self.served:
            changed = [
                f"its {key} is now {new}" for key, new in served if new != getattr(self.served, key)
            ]
            raise KnowsteerError(
                f"{self.url} has changed: {', and '.join(changed)}. Start it as before, and run "
                "this command again."
            )
        return responses

    def _answers(self, method: str, path: str, bodies: Sequence[Any]) -> list[httpx.Response]:
        def attempt(body: Any) -> httpx.Response | None:
            with suppress(httpx.TransportError):
                response = self._http.request(method, path, json=body)
                return None if response.status_code in _BUSY else self._checked(response)
            return None

        answers: dict[int, httpx.Response] = {}
        silent_since = None
        while left := [index for index in range(len(bodies)) if index not in answers]:
            with ThreadPoolExecutor(self._at_once) as pool:
                found = pool.map(attempt, [bodies[index] for index in left])
                new = {i: each for i, each in zip(left, found, strict=True) if each is not None}
            answers |= new
            silent_since = None if new else self._wait(silent_since)
        return [answers[index] for index in range(len(bodies))]

    def _wait(self, silent_since: float | None) -> float:
        if silent_since is None:
            silent_since = time.monotonic()
            log.warning("%s does not answer. Waiting up to %d minutes.", self.url, PATIENCE // 60)
        if time.monotonic() - silent_since >= PATIENCE:
            raise KnowsteerError(
                f"{self.url} does not answer. Once it does, the same command resumes."
            )
        time.sleep(_PAUSE)
        return silent_since

    def _checked(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        try:
            cause = response.json()["error"]["message"]
        except (ValueError, KeyError, TypeError):
            cause = response.reason_phrase
        if response.status_code == 401:
            cause = "Give its key with --api-key, or in $KNOWSTEER_API_KEY."
        raise KnowsteerError(
            f"{self.url} answered {response.request.url.path} with {response.status_code}. {cause}"
        )

    def _usable(self, response: httpx.Response) -> dict[str, Any]:
        """The body of /v1/profile, if calibration can work through such a server."""
        try:
            profile: dict[str, Any] = self._checked(response).json()
            if not profile.get("research"):
                raise KnowsteerError(f"Start the server at {self.url} with --enable-research-api.")
            _served(profile)
        except (ValueError, KeyError, AttributeError, ValidationError):
            raise KnowsteerError(f"{self.url} is not a knowsteer server of this version.") from None
        flags = [flag for key, flag in _RESTRICTIONS.items() if profile["limits"][key]]
        if profile["guard"] and profile["guard"]["action"] != "flag":
            flags.append("--guard")
        if flags:
            raise KnowsteerError(
                f"Calibration must steer freely and see the model's own answers. Start the server "
                f"at {self.url} without {' and '.join(flags)}."
            )
        return profile


def _served(profile: Mapping[str, Any]) -> Served:
    return Served.model_validate({**profile["served"], "edits": profile["edits"]})
