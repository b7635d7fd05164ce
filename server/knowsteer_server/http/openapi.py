"""GET /openapi.json: an engine's own document, with knowsteer's fields and routes added."""

from importlib.metadata import version

from pydantic import BaseModel

from knowsteer_common.spec import Spec
from knowsteer_server.generation.events import Json
from knowsteer_server.http.claims import Answered
from knowsteer_server.http.knowledge import Check
from knowsteer_server.http.paths import (
    ACTIVATIONS,
    CHAT,
    CLAIMS,
    COMPLETIONS,
    DIRECTION,
    KNOWLEDGE,
    PROFILE_ZIP,
    READOUT,
    RESPONSES,
)
from knowsteer_server.http.research.activations import Wanted
from knowsteer_server.http.research.definitions import NewDirection, NewReadout
from knowsteer_server.http.responses_api.request import Responses

_SCHEMAS = "#/components/schemas/"
_RESPONSES = {
    "200": {"description": "As docs/api.md describes it."},
    "4XX": {"description": "OpenAI's error body, with the field at fault in `param`."},
}


def document(requests: dict[str, type[BaseModel]]) -> Json:
    """For an engine that has none, from the body that it takes at each path."""
    info = {"title": "knowsteer", "version": version("knowsteer")}
    made: Json = {"openapi": "3.1.0", "info": info, "paths": {}, "components": {"schemas": {}}}
    for path, model in requests.items():
        _add_post(made, path, model)
    for path in ("/v1/models", "/health", "/metrics"):
        made["paths"][path] = {"get": {"responses": _RESPONSES}}
    return made


def extended(made: Json, *, research: bool) -> Json:
    schemas, ours = made["components"]["schemas"], _schema(made, Spec)["properties"]
    _add_post(made, RESPONSES, Responses)
    for path in (CHAT, COMPLETIONS, RESPONSES):
        body = made["paths"][path]["post"]["requestBody"]["content"]["application/json"]
        schemas[body["schema"]["$ref"].removeprefix(_SCHEMAS)]["properties"] |= ours
    _add_post(made, KNOWLEDGE, Check)
    _add_post(made, CLAIMS, Answered)
    kinds = {"q": "string", "latent": "string", "sae": "string", "limit": "integer"}
    query = [{"name": key, "in": "query", "schema": {"type": kind}} for key, kind in kinds.items()]
    made["paths"]["/v1/latents"] = {"get": {"parameters": query, "responses": _RESPONSES}}
    made["paths"]["/v1/profile"] = {"get": {"responses": _RESPONSES}}
    name = {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
    made["paths"]["/v1/models/{model}"] = {"get": {"parameters": [name], "responses": _RESPONSES}}
    if research:
        _add_post(made, ACTIVATIONS, Wanted)
        for path, model in ((DIRECTION, NewDirection), (READOUT, NewReadout)):
            made["paths"][path.replace(":path", "")] = {
                "parameters": [name | {"name": "name"}],
                "put": _with_body(made, model),
                "delete": {"responses": _RESPONSES},
            }
        made["paths"][DIRECTION.replace(":path", "")]["get"] = {"responses": _RESPONSES}
        made["paths"][PROFILE_ZIP] = {"get": {"responses": _RESPONSES}}
    return made


def _add_post(made: Json, path: str, model: type[BaseModel]) -> None:
    made["paths"][path] = {"post": _with_body(made, model)}


def _with_body(made: Json, model: type[BaseModel]) -> Json:
    _schema(made, model)
    body = {"application/json": {"schema": {"$ref": f"{_SCHEMAS}Knowsteer{model.__name__}"}}}
    return {"requestBody": {"required": True, "content": body}, "responses": _RESPONSES}


def _schema(made: Json, model: type[BaseModel]) -> Json:
    """Adds it and its parts to the document, under names that no engine uses."""
    schema = model.model_json_schema(ref_template=_SCHEMAS + "Knowsteer{model}")
    for name, each in {**schema.pop("$defs", {}), model.__name__: schema}.items():
        made["components"]["schemas"][f"Knowsteer{name}"] = each
    return schema
