"""POST /v1/responses, as a translation to a chat and back. It keeps no state."""

from collections.abc import Awaitable, Callable

from pydantic_core import from_json
from starlette.responses import Response, StreamingResponse

from knowsteer_common.errors import RequestError
from knowsteer_server.generation.events import Json
from knowsteer_server.http.batch import parsed
from knowsteer_server.http.responses import json_response
from knowsteer_server.http.responses_api.output import Output
from knowsteer_server.http.responses_api.request import OWN_NAMES, Responses


async def respond(body: Json, chat: Callable[[Json], Awaitable[Response]]) -> Response:
    request = parsed(Responses, {name: each for name, each in body.items() if each is not None})
    try:
        response = await chat(request.as_chat())
    except RequestError as error:
        if (param := OWN_NAMES.get((error.param or "").partition("[")[0])) is None:
            raise
        raise RequestError(param, error.cause, status=error.status, code=error.code) from None
    output = Output(body)
    if isinstance(response, StreamingResponse):
        response.body_iterator = output.streamed(response.body_iterator)
        return response
    return json_response(output.whole(from_json(bytes(response.body))))
