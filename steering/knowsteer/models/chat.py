"""Rendering messages with a Transformers tokenizer's chat template."""

from collections.abc import Sequence
from typing import Any

from jinja2 import TemplateError

from knowsteer.models.documents import MARK, QUESTION, TRIAL_DOCUMENTS, Shows, trial_results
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


def tried(tokenizer: Any, messages: Sequence[Message], /, **options: Any) -> str | None:
    """The prompt, if the template takes this chat and writes the mark that is in it."""
    try:
        text = chat_text(tokenizer, messages, **options)
    except RequestError:
        return None
    return text if MARK in text else None


def shows_of(tokenizer: Any, variables: dict[str, Any]) -> Shows:
    documents = tried(tokenizer, [QUESTION], **variables | {"documents": TRIAL_DOCUMENTS})
    return Shows(bool(documents), bool(tried(tokenizer, trial_results({}), **variables)))


def closing_of(tokenizer: Any, /, **options: Any) -> str:
    """What the chat template writes after the last user message, or "" if there is no template."""
    if not tokenizer.chat_template:
        return ""
    marker = "~message~"
    options |= {"tokenize": False, "add_generation_prompt": True}
    text = tokenizer.apply_chat_template([{"role": "user", "content": marker}], **options)
    return str(text.rpartition(marker)[2])
