"""POST /v1/knowledge: what the model knows of a prompt, or of each in a batch."""

from starlette.requests import Request
from starlette.responses import Response

from knowsteer_common.spec import Documents, Scores, parse_spec
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.events import Json, Start
from knowsteer_server.generation.request import GenerationRequest, documents_on_top, with_some_score
from knowsteer_server.generation.stream import read_prompts
from knowsteer_server.http.batch import Batch, Prompts, parsed
from knowsteer_server.http.responses import json_response
from knowsteer_server.service import Service


class Check(Prompts):
    scores: Scores | None = None
    prompt_scores: bool | None = None
    documents: Documents | None = None
    grounded: bool | None = None


async def check(service: Service, engine: Engine, http: Request, body: Json) -> Response:
    request, catalog = parsed(Check, documents_on_top(body)), service.catalog
    batch = Batch(request)
    model = {"model": service.split_preset(request.model)[0]} if request.model else {}
    # An empty list still reads `risk` and the entities, but would leave `prompt_scores` bare.
    scores = request.scores if request.prompt_scores else request.scores or []
    fields = {name: getattr(request, name) for name in ("prompt_scores", "documents", "grounded")}

    async def read(index: int) -> Start:
        entities = "auto" if batch.entities[index] is None else batch.entities[index]
        spec = with_some_score(
            catalog, parse_spec(fields | {"scores": scores, "entities": entities})
        )
        one = GenerationRequest(batch.chat, batch.body(index) | model, spec, catalog)
        return (await read_prompts([await batch.plan(service, engine, one, http)]))[0]

    starts = await batch.map(read)
    for start in starts:
        service.metrics.count(start)
    found = [start.knowledge for start in starts]
    return json_response({"object": "list", "data": found} if batch.is_list else found[0])
