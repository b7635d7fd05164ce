"""GET /v1/latents: the SAE latents that fire most distinctly on a text, or one by its name.

Latents are ranked as words are in a search engine: by how much they fire on the text, times how
rare they are among some sentences on other things.
"""

import asyncio
import math
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from starlette.requests import Request
from starlette.responses import Response

from knowsteer.artifacts.sae_words import word_spans
from knowsteer.models.text import pieces_of
from knowsteer.scoring.scores import MAX_TOP
from knowsteer_common.errors import RequestError, first_problem
from knowsteer_common.spec import Spec
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.planning import plan_prompt
from knowsteer_server.generation.request import GenerationRequest
from knowsteer_server.generation.stream import read_prompts
from knowsteer_server.http.responses import json_response
from knowsteer_server.service import Service

# It goes before every text, since a prompt's first token is an attention sink.
LEAD_IN = "Note:"
BACKGROUND = (
    "The committee met twice last month, and nothing was decided.",
    "Could you send me that again when you have a moment?",
    "Mix the flour with 2 eggs, then leave it to rest.",
    "Alice Morgan moved to Leeds in 1987.",
    "prices rose more slowly than expected",
    "if (count > 0) { return total / count; }",
    "She laughed, but he did not know why.",
    "Cells divide when they reach a certain size.",
    "Weather",
    "We lost the match by one point!",
    "How to choose a good chair",
    "This section describes the terms of the agreement.",
    # A query is often a list, and some latents fire on the items of any list.
    "buttons, ladders and envelopes",
    "patience, habits and manners",
    "shelves, corners and edges",
    "knitting, puzzles and errands",
    "size, shape and weight",
    "neighbours, visitors and strangers",
    "forms, receipts and labels",
    "mornings, weekends and holidays",
)

Key = tuple[str, int]  # An SAE's name, and one of its latents.


class Query(BaseModel):
    model_config = ConfigDict(extra="forbid", str_strip_whitespace=True)

    q: str | None = Field(None, min_length=1, max_length=2000)
    latent: str | None = None
    limit: int = Field(10, ge=1, le=100)
    sae: str | None = None


class Firing(NamedTuple):
    activation: float
    token: str
    word: str


def is_nonsense(pieces: Sequence[str]) -> bool:
    """Whether the tokens spell nothing but strings of small letters that are no words.

    Latents fire as strongly on those as on words. But a tokenizer has long pieces for what is
    common, and cuts a random string into three or more, of a letter or two each.
    """
    text = "".join(pieces)
    spans = Counter((span.start, span.stop) for span in word_spans(pieces))
    words = [(text[start:stop], n_tokens) for (start, stop), n_tokens in spans.items()]
    cut_up = [
        bool(re.fullmatch("[a-z]+", word)) and n_tokens >= max(3, len(word) / 2)
        for word, n_tokens in words
        if word[:1].isalnum()
    ]
    return bool(cut_up) and all(cut_up)


class LatentSearch:
    def __init__(self, service: Service, engine: Engine) -> None:
        self._service, self._engine = service, engine
        self._turns = asyncio.Lock()  # A GET takes no place in the queue, so one runs at a time.
        self._background: Counter[Key] | None = None  # On how many of its sentences each fires.

    async def respond(self, http: Request) -> Response:
        query = self._parse(http)
        found = await self._search(query.q, query, http) if query.q else [self._look_up(query)]
        return json_response({"object": "list", "data": found})

    def _look_up(self, query: Query) -> Json:
        if not (named := re.fullmatch(r"(.+)/([0-9]{1,9})", query.latent or "")):
            raise RequestError("latent", "write SAE/INDEX. GET /v1/profile lists the SAEs.")
        self._service.catalog.sae(named[1], int(named[2]), "latent")
        return self._entry((named[1], int(named[2])))

    async def _search(self, text: str, query: Query, http: Request) -> list[Json]:
        tokenizer = self._service.tokenizer
        if is_nonsense(
            pieces_of(tokenizer, tokenizer.encode(f" {text}", add_special_tokens=False))
        ):
            return []
        async with self._turns:
            try:
                fired = await self._read(text, http)
            except RequestError as error:
                param = "q" if error.status == 400 else error.param
                raise RequestError(param, error.cause, status=error.status) from None
            if self._background is None:
                read = await asyncio.gather(*(self._read(each, http) for each in BACKGROUND))
                self._background = Counter(key for each in read for key in each)
        counts = self._background

        def distinctness(key: Key) -> float:
            rarity = math.log((len(BACKGROUND) + 2) / (counts[key] + 1))
            return sum(each.activation for each in fired[key]) * self._length(key) * rarity

        keys = [key for key in fired if query.sae in (None, key[0])]
        best = sorted(keys, key=distinctness, reverse=True)[: query.limit]
        return [self._entry(key, max(fired[key])) for key in best]

    def _parse(self, http: Request) -> Query:
        try:
            query = Query.model_validate(dict(http.query_params))
        except ValidationError as error:
            raise RequestError(*first_problem(error)) from None
        if not (query.q or query.latent):
            raise RequestError("q", "give a text to search for, or look one up with `latent`.")
        if query.latent is not None and (query.q or query.sae):
            raise RequestError("latent", "names its SAE and its index, so give no `q` or `sae`.")
        catalog = self._service.catalog
        if not catalog.saes:
            raise RequestError(None, "No SAE is loaded. Load one at start with --sae.")
        if query.sae is not None and query.sae not in catalog.saes:
            catalog.sae(query.sae, None, "sae")  # It raises, and names those that are loaded.
        return query

    async def _read(self, text: str, http: Request) -> dict[Key, list[Firing]]:
        """Where each latent fires. Of a whole SAE, only a token's strongest latents are read."""
        service, scores = self._service, list[str]()
        for name, sae in service.catalog.saes.items():
            kept = [f"{name}/{latent}" for latent in sae.kept or ()]
            scores += kept or [f"{name}/top:{min(MAX_TOP, sae.n_latents)}"]
        # A copy is not validated, and these may be more scores than a request can name.
        spec = Spec(prompt_scores=True).model_copy(update={"scores": scores})
        body = {"prompt": f"{LEAD_IN} {text}", "max_tokens": 1}
        request = GenerationRequest(False, body, spec, service.catalog)
        async with self._engine.render(request, http) as rendered:
            plan = await plan_prompt(service, request, rendered.prompts[0])
        (start,) = await read_prompts([plan])
        assert start.knowledge

        fired = defaultdict[Key, list[Firing]](list)
        tokens = start.knowledge["prompt_scores"][len(service.tokenizer.encode(LEAD_IN)) :]
        pieces = [token["token"] for token in tokens]
        for token, span in zip(tokens, word_spans(pieces), strict=True):
            where = token["token"], "".join(pieces)[span]
            for score in scores:
                name, _, part = score.rpartition("/")
                found = token[score] or []
                if isinstance(found, float):
                    found = [{"latent": int(part), "activation": found}]
                for each in found:
                    fired[name, each["latent"]].append(Firing(each["activation"], *where))
        return fired

    def _length(self, key: Key) -> float:
        """How far an activation of 1 moves the stream."""
        sae = self._service.catalog.saes[key[0]]
        return float(sae.decoder[sae.row(key[1])].norm())

    def _entry(self, key: Key, peak: Firing | None = None) -> Json:
        (name, latent), catalog = key, self._service.catalog
        label, examples, dose = "", list[str](), catalog.latent_dose(name, latent)
        if rows := catalog.profile.manifest.saes.get(name):
            row = rows.latents.index(latent)
            label = rows.labels[row] if rows.labels else ""
            examples = rows.examples[row] if rows.examples else []
        if peak:
            label = label or peak.word
            if catalog.saes[name].input_norm == "none":  # Or its activations have another scale.
                dose = dose or peak.activation * self._length(key)
        found = {"sae": name, "latent": latent, "label": label, "examples": examples, "dose": dose}
        return found | (peak._asdict() if peak else dict.fromkeys(Firing._fields))
