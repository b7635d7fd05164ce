"""The OpenAI requests that the embedded engine takes. It refuses whatever it would get wrong."""

from inspect import signature
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    SkipValidation,
    Strict,
    ValidationError,
    model_validator,
)
from pydantic_core import from_json
from transformers import PreTrainedTokenizerBase

from knowsteer_common.errors import RequestError, first_problem, listing
from knowsteer_server.generation.events import Json

MAX_CHOICES = 128
_AN_OBJECT: Json = {"type": "object"}
_NOTHING: Json = {"additionalProperties": False}  # The arguments of a tool that states none.

# These have no bearing on the answer.
_IGNORED = {
    *("metadata", "parallel_tool_calls", "prompt_cache_key", "prompt_cache_options"),
    *("prompt_cache_retention", "safety_identifier", "service_tier", "store", "user"),
}
# These are not supported, but clients send them with the value that turns them off.
_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "function_call": ("none", "auto"),
    "functions": ([],),
    "min_tokens": (0,),
    "modalities": (["text"],),
    "suffix": ("",),
    "tool_choice": ("none", "auto"),
    "tools": ([],),
    "use_beam_search": (False,),
}
# Transformers takes these for itself, and does not hand them to the template.
_OF_TRANSFORMERS = signature(PreTrainedTokenizerBase.apply_chat_template).parameters
_NOT_VARIABLES = {*_OF_TRANSFORMERS, "messages"} - {"documents"}


def _listed(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _as_parts(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def _as_object(arguments: Json | str) -> Any:
    """OpenAI's clients send them as JSON, and chat templates take an object."""
    if not isinstance(arguments, str):
        return arguments
    try:
        return from_json(arguments or "{}", allow_inf_nan=False)
    except ValueError:  # A model may have written this, and an agent sends it back with the error.
        return arguments


class _Strict(BaseModel):
    model_config = ConfigDict(strict=True, allow_inf_nan=False)


class StreamOptions(_Strict):
    include_usage: bool | None = False


class JsonSchema(_Strict):
    shape: Json | None = Field(None, alias="schema")


class ResponseFormat(_Strict):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None

    def shape(self) -> Json | None:
        """The schema that the answer must follow, if any."""
        if self.type != "json_schema":
            return _AN_OBJECT if self.type == "json_object" else None
        if not self.json_schema or self.json_schema.shape is None:
            raise RequestError("response_format", "needs json_schema.schema, for this type.")
        return self.json_schema.shape


class Common(_Strict):
    model: str | None = None
    temperature: Annotated[float, Field(ge=0, le=2)] = 1.0
    top_p: Annotated[float, Field(ge=0, le=1)] = 1.0
    top_k: Annotated[int, Field(ge=-1)] = 0
    min_p: Annotated[float, Field(ge=0, le=1)] = 0.0
    frequency_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    presence_penalty: Annotated[float, Field(ge=-2, le=2)] = 0.0
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] = 1.0
    logit_bias: Annotated[
        dict[Annotated[int, Strict(False)], Annotated[float, Field(ge=-100, le=100)]],
        Field(max_length=1024),
    ] = {}
    response_format: ResponseFormat = ResponseFormat(type="text")
    cache_salt: str = ""
    seed: Annotated[int, Field(ge=-(2**63), lt=2**63)] | None = None
    stop: Annotated[
        list[Annotated[str, Field(min_length=1, max_length=1024)]],
        Field(max_length=64),
        BeforeValidator(_listed),
    ] = []
    n: Annotated[int, Field(ge=1, le=MAX_CHOICES)] = 1
    max_tokens: Annotated[int, Field(ge=1)] | None = None
    max_completion_tokens: Annotated[int, Field(ge=1)] | None = None
    ignore_eos: bool = False
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()

    @classmethod
    def parse(cls, body: dict[str, Any]) -> Self:
        given = {key: value for key, value in body.items() if value is not None}
        for key, value in given.items():
            if (
                key not in cls.model_fields
                and key not in _IGNORED
                and value not in _NEUTRAL.get(key, ())
            ):
                raise RequestError(
                    key,
                    "the embedded engine does not support this parameter. "
                    "Leave it out, or serve with --engine vllm.",
                )
        try:
            return cls.model_validate(given)
        except ValidationError as error:
            raise RequestError(*first_problem(error)) from None


class Part(_Strict):
    type: Literal["text"]
    text: str


class Called(_Strict):
    name: str
    arguments: Annotated[Json | str, AfterValidator(_as_object)] = {}


class Call(_Strict):
    id: str | None = None
    type: Literal["function"] = "function"
    function: Called


class Function(_Strict):
    name: Annotated[str, Field(min_length=1)]
    description: str | None = None
    parameters: Json | None = None


class Tool(_Strict):
    """It is also how `tool_choice` names one."""

    type: Literal["function"] = "function"
    function: Function


class Message(_Strict):
    """Other keys are ignored, since clients send our replies back whole."""

    role: Annotated[
        Literal["system", "user", "assistant", "tool"],
        BeforeValidator(lambda role: "system" if role == "developer" else role),
    ]
    content: Annotated[list[Part], Field(fail_fast=True), BeforeValidator(_as_parts)]
    name: str | None = None
    tool_calls: Annotated[list[Call], Field(fail_fast=True)] | None = None
    tool_call_id: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _silent_assistant(cls, message: Any) -> Any:
        """OpenAI's own replies have no content when they refuse or call a tool."""
        if isinstance(message, dict) and message.get("role") == "assistant":
            return message | {"content": ""} if message.get("content") is None else message
        return message


class Chat(Common):
    messages: Annotated[list[Message], Field(min_length=1, fail_fast=True)]
    logprobs: bool = False
    top_logprobs: Annotated[int, Field(ge=0, le=20)] = 0
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    chat_template_kwargs: dict[str, Any] = {}
    tools: Annotated[list[Tool], Field(fail_fast=True)] = []
    tool_choice: Literal["none", "auto", "required"] | Tool = "auto"
    parallel_tool_calls: bool = True

    def callable(self) -> dict[str, Json]:
        """The schema of the arguments of each tool that the model may call."""
        functions, choice = [tool.function for tool in self.tools], self.tool_choice
        schemas = {each.name: _AN_OBJECT | (each.parameters or _NOTHING) for each in functions}
        if isinstance(choice, Tool):
            if (name := choice.function.name) not in schemas:
                raise RequestError("tool_choice", f"names {name[:80]!r}, which is not in tools.")
            return {name: schemas[name]}
        if choice == "required" and not schemas:
            raise RequestError("tool_choice", 'cannot be "required" without tools.')
        return {} if choice == "none" else schemas

    def template_messages(self) -> list[Json]:
        """Some templates take even an empty list of calls for a call."""
        return [
            each.model_dump(exclude_none=True, exclude=None if each.tool_calls else {"tool_calls"})
            for each in self.messages
        ]

    def template_tools(self) -> list[Json]:
        return [tool.model_dump(exclude_none=True) for tool in self.tools]

    def template_options(self) -> dict[str, Any]:
        if taken := self.chat_template_kwargs.keys() & _NOT_VARIABLES:
            raise RequestError("chat_template_kwargs", f"cannot set {listing(taken)}.")
        own = self.model_dump(include={"continue_final_message", "add_generation_prompt"})
        own["tools"] = self.template_tools()
        return self.chat_template_kwargs | {k: v for k, v in own.items() if v not in (None, [])}

    def n_logprobs(self) -> int | None:
        """How many alternatives to list for each token, or None for no log-probabilities."""
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true.")
        return self.top_logprobs if self.logprobs else None

    def token_limit(self) -> tuple[str, int | None]:
        """The field that limits the completion, and its value."""
        name = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        return name, getattr(self, name)


class Completion(Common):
    prompt: SkipValidation[str | list[str] | list[int] | list[list[int]]]
    max_tokens: Annotated[int, Field(ge=0)] | None = 16
    logprobs: Annotated[int, Field(ge=0, le=20)] | None = None
    echo: bool = False
    return_tokens_as_token_ids: bool = False

    def n_logprobs(self) -> int | None:
        return self.logprobs

    def token_limit(self) -> tuple[str, int | None]:
        if limit := self.max_completion_tokens:  # Some gateways send both names.
            if "max_tokens" in self.model_fields_set and limit != self.max_tokens:
                cause = f"is {limit}, but max_tokens is {self.max_tokens}. Give only one."
                raise RequestError("max_completion_tokens", cause)
            return "max_completion_tokens", limit
        if self.max_tokens == 0 and not self.echo:
            raise RequestError("max_tokens", "must be at least 1, unless echo is true.")
        return "max_tokens", self.max_tokens
