"""The settings of `knowsteer serve`. Each field is also a flag, with its docstring as the help."""

import os
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
    field_validator,
    model_validator,
)
from pydantic_core import from_json

from knowsteer_common.errors import KnowsteerError, first_problem
from knowsteer_common.spec import MAX_MESSAGE, MAX_RETRIES, Action, Guard

DRAIN = 120  # Seconds for which SIGTERM waits for running requests, by default.
MAX_BODY = 32 * 2**20
MAX_BODIES = 8 * MAX_BODY  # Of all the requests that are being read or answered.
MAX_BATCH = 256  # Prompts in one request that generates nothing.
MAX_ACTIVATION_BYTES = 256 * 2**20  # In one response.
MAX_DEFINED = 256  # Directions that callers have defined, and as many readouts.


def _named_source(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    name, _, source = given.partition("=")
    if not name or not source:
        raise ValueError("write NAME=RELEASE:ID or NAME=PATH[@LAYER]")
    return name, source


def _percent(given: Any) -> Any:
    return float(given[:-1]) / 100 if str(given).endswith("%") else given


def _json(given: Any) -> Any:
    return from_json(given) if isinstance(given, str) else given


class Config(BaseModel):
    """A field's title is the placeholder for its value in the help."""

    model_config = ConfigDict(frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


class SourceConfig(Config):
    """Where directions come from. `knowsteer orthogonalize` takes these too."""

    as_published: bool = False
    """make the paper's approximate weight edit, which ignores Gemma 2's post-norms"""
    profile: str | None = Field(None, title="NAME_OR_DIR")
    """default: the one bundled for the model, if any"""
    directions: Path | None = Field(None, title="DIR")
    """load your own vectors: a .safetensors, .json or .gguf file for each"""
    sae: list[Annotated[tuple[str, str], BeforeValidator(_named_source)]] = Field(
        [], title="NAME=SOURCE"
    )
    """load an SAE; SOURCE is sae-lens's RELEASE:ID, or PATH[@LAYER]; repeatable"""

    @field_validator("sae")
    @classmethod
    def _distinct(cls, saes: list[tuple[str, str]]) -> list[tuple[str, str]]:
        if len(dict(saes)) < len(saes):
            raise ValueError("Two --sae flags have the same NAME.")
        return saes


class ServerConfig(SourceConfig):
    engine: Literal["transformers", "vllm"] | None = None
    """default: vllm if it is installed and a GPU is present, else transformers"""
    orthogonalize: list[str] = Field([], title="DIRECTION[@FIRST-LAST]")
    """edit the weights at load: a direction or SAE/INDEX, optionally with a range of layers;
    repeatable"""
    host: str = "127.0.0.1"
    """the address to listen on"""
    port: int = 8000
    """the port to listen on"""
    api_key: str | None = Field(
        default_factory=lambda: os.environ.get("KNOWSTEER_API_KEY"), title="KEY"
    )
    """require this key (default: $KNOWSTEER_API_KEY)"""
    auth: Literal["required", "optional"] = "optional"
    """whether to refuse to start without an API key"""
    enable_research_api: bool = False
    """let callers read activations, and define directions and readouts"""
    guard: Action | None = None
    """guard every request that does not say how"""
    guard_on: Literal["prompt", "answer"] | None = None
    """judge the prompt, or each sentence of the answer (default: the answer, if the profile can)"""
    guard_score: str | None = Field(None, min_length=1, title="NAME")
    """the readout that the guard judges (default: risk, or the claims of an answer)"""
    guard_retries: Annotated[int, Field(ge=1, le=MAX_RETRIES)] | None = Field(None, title="N")
    """how often `retry` samples a sentence again (default: 3)"""
    max_risk: Annotated[float, BeforeValidator(_percent)] | None = Field(None, title="X")
    """the guard's threshold (default: the profile's)"""
    guard_message: str | None = Field(None, min_length=1, max_length=MAX_MESSAGE, title="TEXT")
    """what an abstention says"""
    guard_drop_calls: bool = False
    """stop a tool call whose arguments have a value that the conversation never gave"""
    grounded: bool | None = None
    """judge every answer against the prompt's evidence, or none (default: decide for each)"""
    lock_guard: bool = False
    """refuse callers' own guard and steering"""
    verdict_log: Path | None = Field(None, title="FILE")
    """append a JSON line for each guarded response"""
    verdict_log_text: bool = False
    """put the prompts and the answers in that log too"""
    max_strength: PositiveFloat | None = Field(None, title="X")
    """the most doses that a caller's items may add up to"""
    no_removals: bool = False
    """refuse the ops that remove a direction: ablate, clamp and orthogonalize"""
    no_vectors: bool = False
    """refuse raw vectors in requests"""
    presets_only: bool = False
    """refuse all steering but presets"""
    max_queue: PositiveInt = Field(4096, title="N")
    """the most choices that may run or wait"""
    client_timeout: PositiveFloat = Field(60, title="SECONDS")
    """drop a client that stalls for this long"""

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        if self.api_key == "":
            raise ValueError("The API key is empty. Give one, or leave the setting out.")
        if self.as_published and not self.orthogonalize:
            raise ValueError("--as-published changes --orthogonalize, which is not given.")
        if not self.guard and (self.max_risk is not None or self.guard_message or self.lock_guard):
            raise ValueError("--max-risk, --guard-message and --lock-guard need --guard.")
        if not self.guard and (self.guard_on or self.guard_score or self.guard_retries):
            raise ValueError("--guard-on, --guard-score and --guard-retries need --guard.")
        if self.verdict_log_text and not self.verdict_log:
            raise ValueError("--verdict-log-text needs --verdict-log.")
        if self.guard_drop_calls and not self.guard:
            raise ValueError("--guard-drop-calls needs --guard.")
        return self

    def default_guard(self) -> Guard | None:
        if self.guard is None:
            return None
        given = {
            "on": self.guard_on,
            "score": self.guard_score,
            "retries": self.guard_retries,
            "max_risk": self.max_risk,
            "message": self.guard_message,
            "drop_calls": self.guard_drop_calls or None,
        }
        fields = {name: value for name, value in given.items() if value is not None}
        try:
            return Guard.model_validate({"action": self.guard, **fields})
        except ValidationError as error:
            raise KnowsteerError(f"--max-risk {first_problem(error)[1]}") from None


class EmbeddedConfig(Config):
    """The few of vLLM's flags that the embedded engine shares."""

    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    revision: str | None = None
    served_model_name: tuple[str, ...] = ()
    max_model_len: PositiveInt | None = None
    max_num_seqs: PositiveInt = 64
    max_num_batched_tokens: PositiveInt = 512
    kv_cache_memory_bytes: PositiveInt | None = None
    no_enable_prefix_caching: bool = False
    enable_prompt_tokens_details: bool = False
    otlp_traces_endpoint: str | None = None
    shutdown_timeout: NonNegativeInt = DRAIN
    default_chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_json)] = {}
