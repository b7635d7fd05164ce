"""The request fields that knowsteer adds to OpenAI's. Nothing here depends on a model."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from knowsteer_common.errors import RequestError, first_problem, listing, shortened

MAX_ITEMS = 16
MAX_READOUTS = 16
MAX_ENTITIES = 64
MAX_DOCUMENTS = 1024
MAX_SIZE = 1e6
MAX_MESSAGE = 2000
MAX_RETRIES = 16
FIELDS = (
    "entities",
    "steering",
    "scores",
    "prompt_scores",
    "claims",
    "guard",
    "documents",
    "grounded",
)

Op = Literal["add", "ablate", "clamp", "orthogonalize"]
Action = Literal["flag", "abstain", "steer", "retry"]
Position = Literal["entity", "entity_onward", "prompt_end", "prompt", "generated", "all"]
Index = Annotated[int, Field(ge=0, lt=2**31)]
Size = Annotated[float, Field(ge=-MAX_SIZE, le=MAX_SIZE)]

# Picking the union member by JSON type yields one relevant error instead of one per member.
_BY_SHAPE = Discriminator(lambda value: "<plain>" if isinstance(value, str | bool) else "<nested>")
_PLAIN, _NESTED = Tag("<plain>"), Tag("<nested>")


class Closed(BaseModel):
    """An object with no unknown keys, no type coercion and no NaN."""

    model_config = ConfigDict(strict=True, frozen=True, allow_inf_nan=False, extra="forbid")

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, data: Any) -> Any:
        if isinstance(data, dict):
            for key in data:
                if key not in cls.model_fields:
                    raise ValueError(
                        f"unknown key {shortened(repr(key), 80)}. "
                        f"Valid keys: {listing(cls.model_fields)}."
                    )
        return data


class Span(Closed):
    """Positions `start` up to, but not including, `end`."""

    start: Index
    end: Index

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if self.end <= self.start:
            raise ValueError(f"end ({self.end}) must be greater than start ({self.start}).")
        return self


class EntitySpan(Span):
    """Characters of one message's text. A raw prompt counts as message 0."""

    message: Index = 0


Entity = Annotated[
    Annotated[str, Field(min_length=1), _PLAIN] | Annotated[EntitySpan, _NESTED], _BY_SHAPE
]
Entities = Annotated[
    Annotated[Literal["auto"], _PLAIN]
    | Annotated[list[Entity], Field(max_length=MAX_ENTITIES), _NESTED],
    _BY_SHAPE,
]
Layers = Annotated[
    Annotated[Literal["all"], _PLAIN]
    | Annotated[list[int], Field(min_length=1, fail_fast=True), _NESTED],
    _BY_SHAPE,
]
At = Annotated[Annotated[Position, _PLAIN] | Annotated[Span, _NESTED], _BY_SHAPE]
Scores = Annotated[
    Annotated[bool, _PLAIN] | Annotated[list[str], Field(max_length=MAX_READOUTS), _NESTED],
    _BY_SHAPE,
]


class When(Closed):
    """A condition on a score's highest value in the last user message, read without steering."""

    score: Annotated[str, Field(min_length=1)]
    above: float | None = None
    below: float | None = None

    @model_validator(mode="after")
    def _one_bound(self) -> Self:
        if (self.above is None) == (self.below is None):
            raise ValueError("give exactly one of above and below.")
        return self


class Item(Closed):
    """One item of `steering`: a source, and how, where and when to apply it."""

    direction: str | None = None
    sae: str | None = None
    latent: Index | None = None
    vector: Annotated[list[float], Field(fail_fast=True)] | None = None
    random: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    op: Op = "add"
    alpha: Size | None = None
    strength: Size | None = None
    value: Size | None = None
    layers: Layers | None = None
    at: At | None = None
    when: When | None = None

    @model_validator(mode="after")
    def _coherent(self) -> Self:
        sources = self._given("direction", "sae", "vector", "random")
        if len(sources) != 1:
            raise ValueError(
                f"give exactly one of direction, sae, vector and random; got {listing(sources)}."
            )
        if len(self._given("sae", "latent")) == 1:
            raise ValueError("sae and latent go together.")
        sizes = self._given("alpha", "strength")
        if len(sizes) == 2:
            raise ValueError("give alpha or strength, not both.")
        if sizes and self.op != "add":
            raise ValueError(f"{sizes[0]} applies to op 'add' only, and this op is {self.op!r}.")
        if (self.op == "clamp") != (self.value is not None):
            raise ValueError("op 'clamp' needs a value, and no other op takes one.")
        if self.op == "orthogonalize" and self.at is not None:
            raise ValueError("op 'orthogonalize' acts on every token, so it takes no 'at'.")
        return self

    def _given(self, *keys: str) -> list[str]:
        return [key for key in keys if getattr(self, key) is not None]


class Guard(Closed):
    """What to do about a prompt, or a sentence of the answer, whose score is over `max_risk`."""

    action: Action | None = None
    on: Literal["prompt", "answer"] | None = None
    score: Annotated[str, Field(min_length=1)] | None = None
    max_risk: float | None = None
    message: Annotated[str, Field(min_length=1, max_length=MAX_MESSAGE)] | None = None
    retries: Annotated[int, Field(ge=1, le=MAX_RETRIES)] | None = None
    drop_calls: bool | None = None

    @field_validator("max_risk")
    @classmethod
    def _a_chance(cls, value: float | None, info: ValidationInfo) -> float | None:
        """Only another score can be something else, such as a latent's activation."""
        is_chance = info.data.get("score") in (None, "risk", "claims")
        if value is not None and is_chance and not 0 <= value <= 1:
            raise ValueError("must be at least 0, and less than or equal to 1.")
        return value


class Document(BaseModel, strict=True, frozen=True, extra="allow"):
    """One of `documents`, or its text alone. As in vLLM, it may have other keys too."""

    title: str = ""
    text: str

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        return {"text": data} if isinstance(data, str) else data


Documents = Annotated[list[Document], Field(max_length=MAX_DOCUMENTS, fail_fast=True)]


class Spec(Closed):
    """knowsteer's part of a request."""

    entities: Entities = []
    steering: Annotated[list[Item], Field(max_length=MAX_ITEMS)] = []
    scores: Scores = False
    prompt_scores: bool = False
    claims: bool = False
    guard: Guard | None = None
    documents: Documents = []
    grounded: bool | None = None


def parse_spec(fields: Mapping[str, Any]) -> Spec:
    """Validate the fields. As in OpenAI's API, null is the same as leaving a field out."""
    given = {key: value for key, value in fields.items() if value is not None}
    try:
        return Spec.model_validate(given)
    except ValidationError as error:
        raise RequestError(*first_problem(error)) from None
