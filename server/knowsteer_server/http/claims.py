"""POST /v1/claims: the sentences and claims of an answer that is given, whoever wrote it."""

from asyncio import to_thread
from typing import Any

from pydantic import SkipValidation, ValidationError
from pydantic_core import to_json
from starlette.requests import Request
from starlette.responses import Response

from knowsteer.models.text import tokenized
from knowsteer.steering.prompt import Message, message_text
from knowsteer_common.errors import RequestError, first_problem
from knowsteer_common.spec import Closed, Documents, Entities, Guard, Scores, parse_spec
from knowsteer_server.generation.answer import Answer
from knowsteer_server.generation.engine import Engine
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.guard_settings import check_claims, with_defaults
from knowsteer_server.generation.planning import plan_prompt
from knowsteer_server.generation.request import GenerationRequest, documents_on_top, with_some_score
from knowsteer_server.generation.stream import read_answer, recall
from knowsteer_server.guard.sentences import Review
from knowsteer_server.http.responses import json_response
from knowsteer_server.service import Service


class Answered(Closed):
    """A chat that ends with the assistant's answer. The engine validates the messages."""

    model: str | None = None
    messages: SkipValidation[list[dict[str, Any]]]
    entities: Entities | None = None
    scores: Scores | None = None
    logprobs: bool | None = None
    guard: Guard | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    tools: list[dict[str, Any]] | None = None
    documents: Documents | None = None
    grounded: bool | None = None


class _Calls:
    """Stands in for a parser, since a given answer has its tool calls apart already."""

    takes_reasoning = False

    def __init__(self, message: Message) -> None:
        self._calls = message.get("tool_calls") or ()

    def content(self, text: str, tokens: list[int], *, finished: bool = False) -> str:
        return text

    def arguments(self) -> list[str]:
        given = ((call.get("function") or {}).get("arguments", "") for call in self._calls)
        return [each if isinstance(each, str) else to_json(each).decode() for each in given]


async def judge(service: Service, engine: Engine, http: Request, body: Json) -> Response:
    try:
        given = Answered.model_validate(documents_on_top(body))
    except ValidationError as error:
        raise RequestError(*first_problem(error)) from None
    request = _request_for(service, given)
    text = message_text(given.messages[-1])
    async with engine.render(request, http) as rendered:
        plan = await plan_prompt(service, request, *rendered.prompts)
        await plan.prompt.tokens_of(given.messages)  # It refuses a long answer without tokenizing.
    tokens, pieces = await to_thread(tokenized, service.tokenizer, text)
    start, read = await read_answer(plan, tokens, pieces)
    answer = Answer(start.judge, _Calls(given.messages[-1]), plan.thinking)

    def judged() -> Json:
        answer.judge_all()
        if request.spec.claims:
            answer.judge_calls()
        sentences, claims = answer.take()
        found = {"sentences": sentences, "claims": claims, "answer_risk": answer.risk()}
        if not request.guard:
            return found
        review = Review(request)
        review.judge_all(answer)
        return found | {"guard": review.verdict(answer)}

    if request.spec.claims:
        await to_thread(answer.extend, read.steps)
        await recall(plan, answer)
    answer.finish()
    found = await to_thread(judged)
    service.metrics.count(start)
    service.metrics.count_claims(found["claims"], found["answer_risk"])
    if read.scores is not None:
        found["token_scores"] = read.scores
    if given.logprobs:
        for entry, surprise in zip(found["token_scores"], read.surprises, strict=True):
            entry["logprob"] = -surprise
    return json_response(
        found | {"knowledge": start.knowledge, "system_fingerprint": service.fingerprint}
    )


def _request_for(service: Service, given: Answered) -> GenerationRequest:
    """The chat request that the answer would have come from."""
    catalog, messages = service.catalog, given.messages
    # A profile with no claims can still give the tokens' scores and log-probabilities.
    claims = bool(catalog.profile.manifest.claims)
    if given.guard or not (given.scores or given.logprobs):
        check_claims("messages", catalog)
    if not (isinstance(messages, list) and len(messages) > 1 and _is_answer(messages[-1])):
        raise RequestError("messages", "must hold a question, and end with the assistant's answer.")
    body = given.model_dump(include={"chat_template_kwargs", "tools"}, exclude_none=True)
    if given.tools:  # The template shows them, and no parser is needed.
        body["tool_choice"] = "none"
    if given.model:
        body["model"] = service.split_preset(given.model)[0]
    scores = given.scores or (([] if claims else ["entropy"]) if given.logprobs else None)
    own = {name: getattr(given, name) for name in ("entities", "documents", "grounded")}
    spec = parse_spec(own | {"claims": claims, "scores": scores})
    body |= {"messages": messages[:-1], "max_tokens": 1}
    if guard := given.guard:
        if guard.on == "prompt" or guard.action not in (None, "flag"):
            raise RequestError("guard", 'can only have "on": "answer" and "action": "flag" here.')
        flagging = guard.model_copy(update={"on": "answer", "action": "flag"})
        guard = with_defaults(flagging, service.guard, catalog)
    return GenerationRequest(True, body, with_some_score(catalog, spec), catalog, guard=guard)


def _is_answer(message: Message) -> bool:
    return isinstance(message, dict) and message.get("role") == "assistant"
