"""What a calibration is asked to do. Each field is also a flag. Importing this loads no torch."""

import os
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, Json, PositiveInt

BATCH_SIZE, REASONING_TOKENS = 192, 1024
CONTACT = "your email address or a URL, which Wikimedia asks of programs that download from it"


@dataclass(frozen=True)
class Effort:
    max_entities: int
    max_questions: int
    max_documents: int
    extra_documents: int
    exam_size: int
    grounding_documents: int
    sae_tokens: int  # With 0, no SAE is trained.
    screened: int  # Prompts on which every dose's first tokens are tried.
    finalists: int
    judged: int  # Prompts on which a finalist's whole replies are judged.
    tested: int  # Prompts in a test of steering, and steps of tuning for `refusal`.
    thorough: bool  # Whether to try every layer, and to make the papers' tables and dose curves.


FULL = Effort(1100, 1760, 400, 200, 1760, 300, 300_000, 16, 4, 40, 100, thorough=True)
QUICK = Effort(176, 264, 24, 0, 264, 32, 0, 8, 2, 12, 24, thorough=False)


def _size(name: str, meaning: str) -> Any:
    defaults = f"default: {getattr(FULL, name)}; {getattr(QUICK, name)} with --quick"
    return Field(None, title="N", description=f"{meaning} ({defaults})")


def _column(given: Any) -> Any:
    if not isinstance(given, str):
        return given
    field, equals, name = given.partition("=")
    if not equals:
        raise ValueError("write FIELD=NAME, as in question=query")
    return field.strip().lower(), name


class CalibrationConfig(BaseModel):
    """A field's title is the placeholder for its value in the help."""

    model_config = ConfigDict(frozen=True, use_attribute_docstrings=True)

    out: Path = Field(title="DIR")
    """for the profile and its report"""
    quick: bool = False
    """less data, no download, no SAE training, and no papers' tables"""
    entities: tuple[Path, ...] = Field((), title="FILE")
    """JSON Lines or CSV of type, name and attributes (default: Wikidata, or a bundled table)"""
    questions: tuple[Path, ...] = Field((), title="FILE")
    """JSON Lines or CSV of question and answers (without --entities or --quick: PopQA)"""
    text: tuple[Path, ...] = Field((), title="FILE")
    """plain text, or JSON Lines or CSV with a column text (default: Wikipedia, or bundled text)"""
    transfer: tuple[Path, ...] = Field((), title="FILE")
    """text of other kinds, a file for each, to test the epistemic probes on"""
    passages: tuple[Path, ...] = Field((), title="FILE")
    """question, context and any answers (without --entities or --quick: SQuAD 2.0)"""
    requests: tuple[Path, ...] = Field((), title="FILE")
    """prompts that ask for no fact, beside the built-in ones"""
    open_prompts: tuple[Path, ...] = Field((), title="FILE")
    """prompts that ask for facts and have no accepted answers"""
    unseen: tuple[Path, ...] = Field((), title="FILE")
    """questions that nothing is fitted on, to test answer_risk on a new source"""
    grounding: tuple[Path, ...] = Field((), title="FILE")
    """question, documents, answer and its unsupported spans (without --quick: RAGTruth)"""
    column: list[Annotated[tuple[str, str], BeforeValidator(_column)]] = Field(
        [], title="FIELD=NAME"
    )
    """the column of the question or text files that holds a field; repeatable"""
    quote_text: bool = False
    """label latents on your text and entities too, which the profile then quotes"""
    contact: str = Field("", title="TEXT", description=CONTACT)
    reference: str | None = Field(None, title="MODEL")
    """a larger model with the same tokenizer; needed for the epistemic score"""
    base: str | None = Field(None, title="MODEL")
    """find the latents on this base model"""
    sae: list[str] = Field([], title="SOURCE")
    """search this SAE: RELEASE:ID or PATH[@LAYER]; repeatable (default: published, or trained)"""
    from_: str | None = Field(None, title="PROFILE")
    """add to this folder or bundled profile (default: the profile in --out, if any)"""
    stages: tuple[str, ...] = Field((), title="STAGE")
    """only these, such as: dose guard claims"""
    max_entities: PositiveInt | None = _size("max_entities", "to label, evenly from the files")
    max_questions: PositiveInt | None = _size("max_questions", "evenly from the files")
    max_documents: PositiveInt | None = _size("max_documents", "evenly from the files")
    extra_documents: PositiveInt | None = _size("extra_documents", "these only train epistemic")
    exam_size: PositiveInt | None = _size("exam_size", "entities in the exam")
    grounding_documents: PositiveInt | None = _size("grounding_documents", "from each file")
    sae_tokens: PositiveInt | None = _size("sae_tokens", "to train an SAE on")
    url: str | None = None
    """calibrate, with no MODEL, through a server that has --enable-research-api"""
    api_key: str | None = Field(
        default_factory=lambda: os.environ.get("KNOWSTEER_API_KEY"), title="KEY", repr=False
    )
    """that server's key (default: $KNOWSTEER_API_KEY)"""
    tokenizer: str | None = Field(None, title="MODEL")
    """that server's tokenizer (default: its model's)"""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """of models in this process; auto is float32 on a CPU, else the checkpoint's"""
    batch_size: PositiveInt = Field(BATCH_SIZE, title="N")
    """short prompts that run at once"""
    chat_template_kwargs: Json[dict[str, Any]] | dict[str, Any] | None = Field(None, title="JSON")
    """the template's variables, such as '{"enable_thinking": true}' (default: thinking is off)"""
    max_reasoning_tokens: PositiveInt = Field(REASONING_TOKENS, title="N")
    """after so many, a thinking model is made to answer"""

    @property
    def effort(self) -> Effort:
        given = self.model_dump(include=set(vars(FULL)), exclude_none=True)
        return replace(QUICK if self.quick else FULL, **given)

    @property
    def files(self) -> dict[str, tuple[Path, ...]]:
        """Those that were given, by field."""
        lists = ((name, paths) for name, paths in self if paths and isinstance(paths, tuple))
        return {name: paths for name, paths in lists if isinstance(paths[0], Path)}
