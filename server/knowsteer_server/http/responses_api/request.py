"""A request to the Responses API, and the chat that it stands for."""

from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Discriminator, Field, Tag

from knowsteer_common.errors import RequestError
from knowsteer_server.generation.events import Json
from knowsteer_server.generation.request import MAX_MESSAGES

# A chat's fields, by the names under which the caller sent them.
OWN_NAMES = {
    "messages": "input",
    "continue_final_message": "input",
    "max_completion_tokens": "max_output_tokens",
    "response_format": "text.format",
    "reasoning_effort": "reasoning.effort",
    "truncate_prompt_tokens": "truncation",
}
_STATELESS = "this server keeps no state. Send the whole conversation in `input`."
_REFUSED = {
    "previous_response_id": _STATELESS,
    "previous_input_messages": _STATELESS,
    "conversation": _STATELESS,
    "background": "this server keeps no state, so it cannot answer later. Use `stream`.",
    "prompt": "this server stores no prompts. Send the text in `instructions`.",
    "messages": "is a field of a chat. Send them as `input`.",
    "enable_response_messages": "is not supported. Ask for `prompt_scores` to see the tokens.",
}
_UNFINISHED = ("in_progress", "incomplete")


class _Strict(BaseModel):
    """Other keys are ignored, since clients send our items back whole."""

    model_config = ConfigDict(strict=True)


class TextPart(_Strict):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text", "refusal"]
    text: str = ""
    refusal: str = ""


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[list[TextPart], Field(fail_fast=True), BeforeValidator(_as_parts)]


class InputMessage(_Strict):
    role: Literal["system", "developer", "user", "assistant"]
    content: Parts
    status: str | None = None


class FunctionCall(_Strict):
    call_id: str
    name: str
    arguments: str


class FunctionOutput(_Strict):
    call_id: str
    output: Parts


class Reasoning(_Strict):
    content: Parts | None = None
    summary: Parts = []
    encrypted_content: Literal[""] | None = None
    status: str | None = None


def _kind(item: Any) -> str:
    """In brackets, so that it stays out of an error's path."""
    return f"<{item.get('type') or 'message'}>" if isinstance(item, dict) else ""


InputItem = Annotated[
    Annotated[InputMessage, Tag("<message>")]
    | Annotated[FunctionCall, Tag("<function_call>")]
    | Annotated[FunctionOutput, Tag("<function_call_output>")]
    | Annotated[Reasoning, Tag("<reasoning>")],
    Discriminator(
        _kind,
        custom_error_type="item_type",
        custom_error_message="must be a message, function_call, function_call_output or reasoning",
    ),
]


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class FunctionTool(_Strict):
    """It is also how `tool_choice` names one."""

    type: Literal["function"]
    name: str
    description: str | None = None
    parameters: Json | None = None
    strict: bool | None = None

    def as_chat(self) -> Json:
        return {"type": self.type, "function": self.model_dump(exclude={"type"}, exclude_none=True)}


ToolChoice = Annotated[
    Annotated[Literal["none", "auto", "required"], Tag("<plain>")]
    | Annotated[FunctionTool, Tag("<nested>")],
    Discriminator(lambda choice: "<plain>" if isinstance(choice, str) else "<nested>"),
]


class TextOptions(_Strict):
    format: Json | None = None


class ReasoningOptions(_Strict):
    effort: str | None = None


class Responses(BaseModel):
    """Every other field, ours among them, goes to the chat as it is."""

    model_config = ConfigDict(strict=True, extra="allow")

    input: Annotated[
        list[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True),
        BeforeValidator(_as_items),
    ]
    instructions: str = ""
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    tools: Annotated[list[FunctionTool], Field(fail_fast=True)] = []
    tool_choice: ToolChoice = "auto"
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: list[str] = []
    top_logprobs: int = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    stream: bool = False
    # These have no bearing on the answer. `max_tool_calls` counts only built-in tools.
    store: bool = False
    metadata: Json = {}
    max_tool_calls: int | None = None
    stream_options: Json = {}

    def as_chat(self) -> Json:
        chat = dict(self.model_extra or {})
        for name, cause in _REFUSED.items():
            if chat.pop(name, None):
                raise RequestError(name, cause)
        if chat.pop("n", 1) != 1:
            raise RequestError("n", "a response has one answer. Use a chat for several.")
        last, choice, form = self.input[-1], self.tool_choice, self.text.format
        if self.tools or choice not in ("auto", "none"):
            chat["tool_choice"] = choice if isinstance(choice, str) else choice.as_chat()
        if form and form.get("type") == "json_schema":
            schema = {key: value for key, value in form.items() if key != "type"}
            form = {"type": "json_schema", "json_schema": schema}
        if "message.output_text.logprobs" in self.include:
            chat |= {"logprobs": True, "top_logprobs": self.top_logprobs}
        if isinstance(last, Reasoning) and last.status in _UNFINISHED:
            raise RequestError("input", "its unfinished reasoning cannot be continued.")
        if isinstance(last, InputMessage) and last.role == "assistant":
            chat.setdefault("continue_final_message", last.status in _UNFINISHED)
        translated = {
            "messages": self._messages(),
            "max_completion_tokens": self.max_output_tokens,
            "tools": [tool.as_chat() for tool in self.tools],
            "response_format": form,
            "reasoning_effort": self.reasoning.effort,
            "truncate_prompt_tokens": self.truncation == "auto" and -1,
            "stream": self.stream,
            "stream_options": self.stream and {"include_usage": True},
        }
        return chat | {name: value for name, value in translated.items() if value}

    def _messages(self) -> list[Json]:
        messages: list[Json] = []
        if self.instructions:
            messages.append({"role": "system", "content": self.instructions})
        for item in self.input:
            match item:
                case FunctionCall(call_id=call_id):
                    function = item.model_dump(include={"name", "arguments"})
                    call = {"id": call_id, "type": "function", "function": function}
                    _assistant(messages).setdefault("tool_calls", []).append(call)
                case FunctionOutput(call_id=call_id):
                    result = {"tool_call_id": call_id, "content": _text(item.output)}
                    messages.append({"role": "tool", **result})
                case Reasoning():
                    thought = _text(item.content or item.summary)
                    _assistant(messages, lacking="reasoning")["reasoning"] = thought
                case InputMessage(role="assistant"):
                    _assistant(messages, lacking="content")["content"] = _text(item.content)
                case InputMessage():
                    messages.append({"role": item.role, "content": _text(item.content)})
        return messages


def _text(parts: list[TextPart]) -> str:
    """Joined as both engines join a chat's parts."""
    return "\n".join(part.text or part.refusal for part in parts)


def _assistant(messages: list[Json], lacking: str = "") -> Json:
    """One turn of a chat holds several items: its reasoning, its words and its calls."""
    if not messages or messages[-1]["role"] != "assistant" or messages[-1].get(lacking):
        messages.append({"role": "assistant", "content": None})
    return messages[-1]
