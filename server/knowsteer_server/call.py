"""A request that uses knowsteer, validated, with its preset and the server's defaults filled in."""

from dataclasses import dataclass

from knowsteer_common.errors import RequestError
from knowsteer_common.spec import FIELDS, Guard, Item, Spec, parse_spec
from knowsteer_server import guard
from knowsteer_server.asgi import Json
from knowsteer_server.intake import n_prompts
from knowsteer_server.policy import check
from knowsteer_server.service import Service


@dataclass(frozen=True)
class Call:
    chat: bool
    body: Json  # The plain OpenAI request.
    spec: Spec
    items: list[Item]  # The preset's, then the caller's.
    preset_name: str | None = None
    guard: Guard | None = None

    @staticmethod
    def parse(service: Service, body: Json, *, chat: bool) -> "Call | None":
        """None if neither the request nor the operator asks for anything of ours."""
        model, preset = service.split_preset(body.get("model"))
        fields = {field: body[field] for field in FIELDS if body.get(field) is not None}
        policy = service.policy
        if not (fields or preset is not None or service.edits or policy.guard):
            return None
        spec, plain = parse_spec(fields), {k: v for k, v in body.items() if k not in FIELDS}
        check(policy, body, spec, service.catalog, preset=preset is not None)
        asked = spec.guard or policy.guard
        if asked and asked.action == "steer" and guard.is_structured(body):
            # A model that must fill in a schema has no way to decline.
            asked = asked.model_copy(update={"action": "abstain"})
        call = Call(
            chat,
            plain if preset is None else plain | {"model": model},
            spec,
            [*(preset or []), *spec.steering],
            None if preset is None else body["model"],
            asked and guard.settled(asked, policy.guard, service.catalog),
        )
        call._refuse_conflicts(edited=bool(service.edits))
        return call

    @property
    def scores_tokens(self) -> bool:
        return self.spec.scores is not False or self.spec.prompt_scores

    @property
    def reads(self) -> bool:
        """Whether the response has `knowledge`."""
        return self.scores_tokens or self.guard is not None or self.spec.entities == "auto"

    def _refuse_conflicts(self, *, edited: bool) -> None:
        body = self.body
        if body.get("use_beam_search") and (self.items or self.reads or not edited):
            raise RequestError("use_beam_search", "beam search cannot be steered or scored.")
        if self.scores_tokens and body.get("echo"):
            raise RequestError("echo", "cannot be combined with scores. Use prompt_scores.")
        if self.scores_tokens and body.get("include_reasoning") is False:
            raise RequestError("include_reasoning", "must be true, since scores show every token.")
        if self.guard and self.guard.action != "flag" and not self.chat and n_prompts(body) > 1:
            raise RequestError("prompt", "must be a single prompt, unless the guard only flags.")
