"""A chat or completion request, validated, with its preset and the server's defaults filled in."""

from dataclasses import dataclass, field
from typing import Any

from knowsteer.scoring.scores import scorer_for
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import FIELDS, Guard, Item, Spec, parse_spec
from knowsteer_server.generation import policy
from knowsteer_server.generation.events import Json
from knowsteer_server.guard.defaults import with_defaults
from knowsteer_server.service import Service

MAX_MESSAGES = 10_000  # With their content parts, in one chat.


@dataclass(frozen=True)
class GenerationRequest:
    chat: bool
    body: Json  # OpenAI's own fields. Each engine takes a different set, and validates them.
    spec: Spec
    items: list[Item] = field(default_factory=list)  # The preset's, then the caller's.
    preset: str | None = None  # The name under which it was asked for.
    guard: Guard | None = None
    plain: bool = False  # Neither the caller nor the operator asks for anything of knowsteer's.

    def __post_init__(self) -> None:
        """An engine would take seconds to refuse these, or would not say why."""
        if not self.chat:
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
        return self.scores_tokens or self.guard is not None or self.spec.entities == "auto"

    @property
    def needs_plan(self) -> bool:
        """Whether there is anything to apply, read or locate."""
        return bool(self.items or self.reads or self.spec.entities)

    @property
    def guard_acts(self) -> bool:
        return self.guard is not None and self.guard.action != "flag"

    @property
    def structured(self) -> bool:
        return _is_structured(self.body)


def parse_request(service: Service, body: Json, *, chat: bool) -> GenerationRequest:
    model, preset = service.split_preset(body.get("model"))
    ours = {name: body[name] for name in FIELDS if body.get(name) is not None}
    spec, openai = parse_spec(ours), {k: v for k, v in body.items() if k not in FIELDS}
    if body.get("continue_final_message") and body.get("add_generation_prompt") is None:
        # Its default is true, and a template cannot both continue a turn and open one.
        openai["add_generation_prompt"] = False
    if not (ours or preset is not None or service.edits or service.guard):
        return GenerationRequest(chat, openai, spec, plain=True)

    policy.check(service, body, spec, preset=preset is not None)
    spec = with_some_score(service, spec)
    guard = spec.guard or service.guard
    if guard and guard.action == "steer" and _is_structured(body):
        # A model that must fill in a schema has no way to decline.
        guard = guard.model_copy(update={"action": "abstain"})
    request = GenerationRequest(
        chat,
        openai if preset is None else openai | {"model": model},
        spec,
        [*(preset or []), *spec.steering],
        None if preset is None else body["model"],
        guard and with_defaults(guard, service.guard, service.catalog),
    )
    _refuse_conflicts(service, request)
    return request


def with_some_score(service: Service, spec: Spec) -> Spec:
    """Scores that are asked for without names are entropy, if the profile has none to give."""
    unnamed = spec.scores is True or (spec.scores is False and spec.prompt_scores)
    if unnamed and scorer_for(None, service.catalog, False).is_empty():
        return spec.model_copy(update={"scores": ["entropy"]})
    return spec


def as_batch(given: Any) -> list[Any]:
    """A batch itself, or a list of the one chat or prompt, which may be a list of token ids."""
    several = isinstance(given, list) and given and isinstance(given[0], str | list)
    return given if several else [given]


def _is_structured(body: Json) -> bool:
    """Whether the caller will parse the answer, so that prose would break it."""
    form = body.get("response_format")
    return bool(
        (body.get("tools") and body.get("tool_choice") != "none")
        or body.get("structured_outputs")
        or (isinstance(form, dict) and form.get("type") != "text")
    )


def _refuse_conflicts(service: Service, request: GenerationRequest) -> None:
    body = request.body
    if body.get("use_beam_search") and (request.items or request.reads or not service.edits):
        raise RequestError("use_beam_search", "beam search cannot be steered or scored.")
    if request.scores_tokens and body.get("echo"):
        raise RequestError("echo", "cannot be combined with scores. Use prompt_scores.")
    if request.scores_tokens and body.get("include_reasoning") is False:
        raise RequestError("include_reasoning", "must be true, since scores show every token.")
    if request.guard_acts and not request.chat and len(as_batch(body.get("prompt"))) > 1:
        raise RequestError("prompt", "must be a single prompt, unless the guard only flags.")
