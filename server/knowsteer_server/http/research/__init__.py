"""The routes of --enable-research-api. They carry numbers, and never code or paths."""

from collections.abc import Awaitable, Callable

from starlette.requests import Request
from starlette.responses import Response

from knowsteer_common.errors import RequestError
from knowsteer_server.generation.engine import Engine
from knowsteer_server.http.paths import ACTIVATIONS, DIRECTION, PROFILE_ZIP, READOUT
from knowsteer_server.http.research.activations import Activations
from knowsteer_server.http.research.definitions import Definitions
from knowsteer_server.service import Service

Endpoint = Callable[[Request], Awaitable[Response]]


def endpoints(service: Service, engine: Engine) -> dict[tuple[str, str], Endpoint]:
    """By method and path."""
    activations = Activations(service, engine)
    definitions = Definitions(service, activations)
    table: dict[tuple[str, str], Endpoint] = {
        ("POST", ACTIVATIONS): activations.respond,
        ("GET", DIRECTION): definitions.get_direction,
        ("PUT", DIRECTION): definitions.put_direction,
        ("DELETE", DIRECTION): definitions.delete_direction,
        ("PUT", READOUT): definitions.put_readout,
        ("DELETE", READOUT): definitions.delete_readout,
        ("GET", PROFILE_ZIP): definitions.export,
    }
    if service.n_servers > 1:
        table |= {route: _unshared for route in table if route[0] in ("PUT", "DELETE")}
    return table if service.config.enable_research_api else dict.fromkeys(table, _absent)


async def _absent(http: Request) -> Response:
    cause = f"{http.method} {http.url.path} needs a server started with --enable-research-api."
    raise RequestError(None, cause, status=404)


async def _unshared(_http: Request) -> Response:
    cause = (
        "This server has several API servers, and a definition would reach only one of them. "
        "Start it with --api-server-count 1, or load yours with --directions or --profile."
    )
    raise RequestError(None, cause, status=409)
