"""The form that a request gives its answer: free text, JSON or tool calls."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from knowsteer.models.loading import end_tokens
from knowsteer_common.errors import RequestError
from knowsteer_server.engines.transformers import grammars
from knowsteer_server.engines.transformers.protocol import Chat, Completion, Tool
from knowsteer_server.engines.transformers.templating import Templating
from knowsteer_server.engines.transformers.tools import CallFormat, ForcedCalls, FreeCalls

_USE_VLLM = "serve with --engine vllm and its"


@dataclass(frozen=True)
class Form:
    grammar: grammars.Grammar | None = None
    parser: Callable[[], FreeCalls | ForcedCalls] | None = None
    skip_special: bool = True  # Some models mark a call with special tokens.


class Forms:
    def __init__(self, model: Any, tokenizer: Any, templating: Templating) -> None:
        self._model, self._tokenizer, self._templating = model, tokenizer, templating
        vocabulary = model.config.get_text_config().vocab_size
        self._grammars = grammars.Grammars(tokenizer, vocabulary, end_tokens(model, tokenizer))

    def of(self, fields: Chat | Completion) -> Form:
        shape = fields.response_format.shape()
        if isinstance(fields, Chat) and fields.callable():
            if shape is not None and fields.tool_choice == "auto":
                raise RequestError(
                    "response_format",
                    "would keep the model from calling any tool. Leave it out, or set "
                    'tool_choice to "none".',
                )
            return self._of_tools(fields)
        if shape is None:
            return Form()
        return Form(self._grammars.compile("response_format", grammars.of_schema(shape)))

    def _of_tools(self, chat: Chat) -> Form:
        schemas, several = chat.callable(), chat.parallel_tool_calls
        if chat.continue_final_message:
            cause = 'cannot begin a tool call. Leave it out, or set tool_choice to "none".'
            raise RequestError("continue_final_message", cause)
        if not self._templating.with_tools:
            raise RequestError(
                "tools",
                "this model's chat template has no place for them. Set tool_choice to "
                f'"none", use another model, or {_USE_VLLM} --chat-template.',
            )
        if isinstance(chat.tool_choice, Tool):
            ((name, schema),) = schemas.items()
            lark, parser = grammars.of_schema(schema), partial(ForcedCalls, name)
        elif chat.tool_choice == "required":
            lark, parser = grammars.of_calls(schemas, several=several), partial(ForcedCalls, None)
        elif form := self._call_format:
            free = partial(FreeCalls, form, chat.template_tools(), several=several)
            return Form(None, free, self._skips_special)
        else:
            raise RequestError(
                "tools",
                "Transformers cannot parse this model's tool calls. Name one in tool_choice, set "
                f'that to "required", or {_USE_VLLM} --tool-call-parser.',
            )
        return Form(self._grammars.compile("tools", lark), parser)

    @cached_property
    def _call_format(self) -> CallFormat | None:
        return CallFormat.of(self._model, self._tokenizer, self._templating.with_tools or "")

    @cached_property
    def _skips_special(self) -> bool:
        assert self._call_format
        added, opening = self._tokenizer.added_tokens_decoder.values(), self._call_format.opening
        return not any(t.special and opening.match(t.content, partial=True) for t in added)
