"""Rendering messages with a Transformers tokenizer's chat template."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from knowsteer.steering.prompt import Message, message_text
from knowsteer_common.errors import RequestError


def render_chat(tokenizer: Any, messages: Sequence[Message], /, **options: Any) -> list[int]:
    """The prompt's tokens. The template writes any BOS itself, so the tokenizer adds none."""
    text = chat_text(tokenizer, messages, **options)
    return list(tokenizer.encode(text, add_special_tokens=False))


def chat_text(tokenizer: Any, messages: Sequence[Message], /, **options: Any) -> str:
    if not tokenizer.chat_template:
        raise RequestError("messages", "this model has no chat template. Use /v1/completions.")
    plain = [{**message, "content": message_text(message)} for message in messages]
    options.setdefault("add_generation_prompt", True)
    try:
        return str(tokenizer.apply_chat_template(plain, tokenize=False, **options))
    except (TemplateError, TypeError, ValueError) as error:
        raise RequestError("messages", f"the chat template refuses them: {error}") from None


def closing_of(tokenizer: Any, /, **options: Any) -> str:
    """What the chat template writes after the last user message, or "" if there is no template."""
    if not tokenizer.chat_template:
        return ""
    marker = "~message~"
    options |= {"tokenize": False, "add_generation_prompt": True}
    text = tokenizer.apply_chat_template([{"role": "user", "content": marker}], **options)
    return str(text.rpartition(marker)[2])
