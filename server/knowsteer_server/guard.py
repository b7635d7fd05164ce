"""The guard: settling its threshold, judging a prompt, and abstaining."""

import time
import uuid
from collections.abc import Iterator

from knowsteer.artifacts.catalog import Catalog
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import Guard, Item
from knowsteer_server.asgi import Json

MESSAGE = "I don't know."
DECLINE = Item(direction="unknown")


def settled(asked: Guard, default: Guard | None, catalog: Catalog) -> Guard:
    """What the caller left out comes from the server's default, then from the profile."""
    manifest = catalog.profile.manifest
    if "risk" not in manifest.readouts:
        raise RequestError("guard", f"needs a profile with `risk`. {catalog.how_to_calibrate()}")
    direction = catalog.directions.get("unknown")
    if asked.action == "steer" and not (direction and direction.arrows[0].dose):
        raise RequestError(
            "guard.action",
            "'steer' needs a direction named unknown, with a dose. Valid here: abstain, flag.",
        )
    values = {"max_risk": manifest.thresholds.get("risk"), "message": MESSAGE}
    for given in filter(None, (default, asked)):
        values |= given.model_dump(exclude_none=True)
    if values["max_risk"] is None:
        raise RequestError(
            "guard.max_risk",
            "the profile has no threshold, so give one from 0 to 1, or fit one with "
            "`knowsteer calibrate --from PROFILE --stages guard`.",
        )
    return Guard.model_validate(values)


def verdict(guard: Guard, knowledge: Json, *, locked: bool) -> Json:
    """The response's `guard`."""
    risk = knowledge["risk"]
    triggered = locked if risk is None else risk > guard.max_risk
    scored = [each for each in knowledge["entities"] if each["known"] is not None]
    weakest = min(scored, key=lambda each: each["known"])["text"] if triggered and scored else None
    return {
        "triggered": triggered,
        "action": guard.action,
        "score": "risk",
        "value": risk,
        "threshold": guard.max_risk,
        "entity": weakest,
    }


def is_structured(body: Json) -> bool:
    """Whether the caller will parse the answer, so that prose would break it."""
    form = body.get("response_format")
    return bool(
        (body.get("tools") and body.get("tool_choice") != "none")
        or body.get("structured_outputs")
        or (isinstance(form, dict) and form.get("type") != "text")
    )


def abstention(
    body: Json, message: str, summary: Json, *, chat: bool, scored: bool, n_prompt: int
) -> Iterator[Json]:
    """The response to this request: a whole one, or the chunks of a stream."""
    stream, indices = bool(body.get("stream")), range(int(body.get("n") or 1))
    head = {
        "id": f"{'chatcmpl' if chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": f"chat.completion{'.chunk' * stream}" if chat else "text_completion",
        "created": int(time.time()),
        "model": body["model"],
    }
    usage = {"prompt_tokens": n_prompt, "completion_tokens": 0, "total_tokens": n_prompt}
    key, nothing = ("content", None) if chat else ("text", "")
    said: Json = {key: nothing, "refusal": message} if is_structured(body) else {key: message}
    said |= {"token_scores": []} if scored else {}
    if chat:
        own, top = {"delta" if stream else "message": {"role": "assistant", **said}}, summary
    else:
        own, top = said | summary, {}
    choices = [{"index": i, **own, "logprobs": None, "finish_reason": "stop"} for i in indices]
    if not stream:
        yield {**head, "choices": choices, "usage": usage, **top}
        return
    if chat:  # The `openai` package raises no events for what a choice's first chunk holds.
        opening = {"delta": {"role": "assistant"}, "finish_reason": None}
        yield {**head, "choices": [{"index": i, **opening} for i in indices], **top}
        choices = [choice | {"delta": said} for choice in choices]
    yield {**head, "choices": choices}
    if (body.get("stream_options") or {}).get("include_usage"):
        yield {**head, "choices": [], "usage": usage}
