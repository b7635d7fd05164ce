"""A chat or completion request, validated, with its preset and the server's defaults filled in."""

from dataclasses import dataclass, field
from typing import Any

from knowsteer.artifacts.catalog import Catalog
from knowsteer.scoring.scores import scorer_for
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import FIELDS, Guard, Item, Spec, parse_spec
from knowsteer_server.generation import policy
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.guard_settings import CLAIMS, check_claims, score_of, with_defaults
from knowsteer_server.service import Service

MAX_MESSAGES = 10_000  # With their content parts, in one chat.


@dataclass(frozen=True)
class GenerationRequest:
    chat: bool
    body: Json  # OpenAI's own fields. Each engine takes a different set, and validates them.
    spec: Spec
    catalog: Catalog  # As it was when the request came.
    items: list[Item] = field(default_factory=list)  # The preset's, then the caller's.
    preset: str | None = None  # The name under which it was asked for.
    guard: Guard | None = None
    plain: bool = False  # Neither the caller nor the operator asks for anything of knowsteer's.

    def __post_init__(self) -> None:
        """An engine would take seconds to refuse these, or would not say why."""
        if not self.chat:
            if self.spec.documents:
                raise RequestError("documents", "go with messages. Write them into a raw prompt.")
            return
        messages = self.body.get("messages")
        if not (messages and isinstance(messages, list)):
            raise RequestError("messages", "must be a list of one or more objects.")
        contents = (m.get("content") for m in messages[:MAX_MESSAGES] if isinstance(m, dict))
        if len(messages) + sum(len(c) for c in contents if isinstance(c, list)) > MAX_MESSAGES:
            raise RequestError("messages", f"at most {MAX_MESSAGES} messages and content parts.")

    @property
    def scores_tokens(self) -> bool:
        return self.spec.scores is not False or self.spec.prompt_scores

    @property
    def reads(self) -> bool:
        """Whether the response has `knowledge`."""
        asked = self.scores_tokens or self.spec.claims or self.spec.entities == "auto"
        return asked or self.guard is not None

    @property
    def guards_answer(self) -> bool:
        return self.guard is not None and self.guard.on == "answer"

    @property
    def follows_answer(self) -> bool:
        return self.spec.claims or self.guards_answer

    @property
    def judges(self) -> bool:
        """Whether claims are judged, for the caller or for the guard."""
        return self.spec.claims or (self.guards_answer and self.guard_score == CLAIMS)

    @property
    def guard_score(self) -> str | None:
        return None if self.guard is None else score_of(self.guard)

    @property
    def needs_plan(self) -> bool:
        """Whether there is anything to apply, read or locate."""
        return bool(self.items or self.reads or self.spec.entities)

    @property
    def guard_acts(self) -> bool:
        return self.guard is not None and self.guard.action != "flag"

    @property
    def holds(self) -> bool:
        """Whether each sentence must pass before it leaves."""
        return self.guards_answer and self.guard_acts

    @property
    def continues(self) -> bool:
        """Whether the last message is the answer's start."""
        variables = self.body.get("chat_template_kwargs")
        places = self.body, variables if isinstance(variables, dict) else {}
        return self.chat and any(each.get("continue_final_message") for each in places)

    @property
    def structured(self) -> bool:
        return _is_structured(self.body)

    @property
    def held_whole(self) -> bool:
        """A grammar cannot be taken up halfway, and nor can a tool call that may yet be dropped."""
        drops = self.guard and self.guard.drop_calls and _is_structured(self.body)
        return bool(drops) or _is_constrained(self.body)


def parse_request(service: Service, body: Json, *, chat: bool) -> GenerationRequest:
    catalog, body = service.catalog, documents_on_top(body)
    model, preset = service.split_preset(body.get("model"))
    ours = {name: body[name] for name in FIELDS if body.get(name) is not None}
    openai = {k: v for k, v in body.items() if k not in FIELDS}
    spec = parse_spec(ours)
    if body.get("continue_final_message") and body.get("add_generation_prompt") is None:
        # Its default is true, and a template cannot both continue a turn and open one.
        openai["add_generation_prompt"] = False
    if not (ours or preset is not None or service.edits or service.guard):
        return GenerationRequest(chat, openai, spec, catalog, plain=True)

    policy.check(service, body, spec, preset=preset is not None)
    if spec.claims:
        check_claims("claims", catalog)
    spec = with_some_score(catalog, spec)
    guard = spec.guard or service.guard
    action = guard and (guard.action or (service.guard and service.guard.action))
    if guard and action == "steer" and _is_structured(body):
        # A model that must fill in a schema has no way to decline.
        guard = guard.model_copy(update={"action": "abstain"})
    request = GenerationRequest(
        chat,
        openai if preset is None else openai | {"model": model},
        spec,
        catalog,
        [*(preset or []), *spec.steering],
        None if preset is None else body["model"],
        guard and with_defaults(guard, service.guard, catalog),
    )
    _refuse_conflicts(service, request)
    return request


def documents_on_top(body: Json) -> Json:
    """They may be given as a variable of the template, as in Transformers. Most would drop them."""
    variables = body.get("chat_template_kwargs")
    if not (isinstance(variables, dict) and variables.get("documents")):
        return body
    if body.get("documents"):
        raise RequestError("documents", "are in chat_template_kwargs too. Give them once.")
    others = {name: value for name, value in variables.items() if name != "documents"}
    return body | {"documents": variables["documents"], "chat_template_kwargs": others}


def with_some_score(catalog: Catalog, spec: Spec) -> Spec:
    """Scores that are asked for without names are entropy, if the profile has none to give."""
    unnamed = spec.scores is True or (spec.scores is False and spec.prompt_scores)
    if unnamed and scorer_for(None, catalog, False).is_empty():
        return spec.model_copy(update={"scores": ["entropy"]})
    return spec


def as_batch(given: Any) -> list[Any]:
    """A batch itself, or a list of the one chat or prompt, which may be a list of token ids."""
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    return given if several else [given]


def _is_structured(body: Json) -> bool:
    """Whether the caller will parse the answer, so that prose would break it."""
    return bool(body.get("tools") and body.get("tool_choice") != "none") or _is_constrained(body)


def _is_constrained(body: Json) -> bool:
    """Whether a grammar holds the model to a format from its first token."""
    form = body.get("response_format")
    return bool(
        (body.get("tools") and body.get("tool_choice") not in (None, "none", "auto"))
        or body.get("structured_outputs")
        or (isinstance(form, dict) and form.get("type") != "text")
    )


def _refuse_conflicts(service: Service, request: GenerationRequest) -> None:
    body = request.body
    if body.get("use_beam_search") and (request.items or request.reads or not service.edits):
        raise RequestError("use_beam_search", "beam search cannot be steered or scored.")
    if request.scores_tokens and body.get("echo"):
        raise RequestError("echo", "cannot be combined with scores. Use prompt_scores.")
    if request.follows_answer and body.get("echo"):
        raise RequestError("echo", "cannot be combined with claims or a guard on the answer.")
    if request.scores_tokens and body.get("include_reasoning") is False:
        raise RequestError("include_reasoning", "must be true, since scores show every token.")
    replaces = request.guard_acts and not request.guards_answer
    if replaces and not request.chat and len(as_batch(body.get("prompt"))) > 1:
        raise RequestError("prompt", "must be a single prompt, unless the guard only flags.")
