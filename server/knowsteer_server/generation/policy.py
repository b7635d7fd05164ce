"""Holding a request to the operator's policy."""

from typing import Any

from knowsteer.steering.plan import strength_of
from knowsteer_common.errors import RequestError
from knowsteer_common.spec import Spec
from knowsteer_server.service import Service


def check(service: Service, body: dict[str, Any], spec: Spec, *, preset: bool) -> None:
    config, catalog = service.config, service.catalog
    if config.lock_guard:
        _check_lock(body, spec, preset)
    if config.presets_only and spec.steering:
        raise RequestError("steering", "this server allows only the presets in /v1/models.")
    for index, item in enumerate(spec.steering):
        if config.no_vectors and item.vector is not None:
            raise RequestError(
                f"steering[{index}].vector", "this server takes no raw vectors. Name a source."
            )
        if config.no_removals and item.op != "add":
            raise RequestError(f"steering[{index}].op", "this server allows only 'add'.")
    most = config.max_strength
    if most is not None and (strength := strength_of(spec.steering, catalog)) > most + 1e-9:
        raise RequestError(
            "steering",
            f"the items add up to a strength of {strength:g}, and this server allows {most:g}.",
        )


def _check_lock(body: dict[str, Any], spec: Spec, preset: bool) -> None:
    """All but the first four move the prompt's end, which is where `risk` is read."""
    template = body.get("chat_template_kwargs")
    hiding = {
        "guard": spec.guard,
        "grounded": spec.grounded is not None,
        "steering": spec.steering,
        "model": preset,
        "continue_final_message": body.get("continue_final_message"),
        "add_generation_prompt": body.get("add_generation_prompt") not in (None, True),
        "truncate_prompt_tokens": body.get("truncate_prompt_tokens"),
        "chat_template_kwargs": isinstance(template, dict)
        and template.keys() & {"continue_final_message", "add_generation_prompt"},
    }
    for field, used in hiding.items():
        if used:
            what = "a preset" if field == "model" else "this field"
            raise RequestError(field, f"this server's guard is locked, so {what} is not allowed.")
