"""What a calibration is asked to do. Importing this loads no torch."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

# Each stage in order, with its heading in the report and its key in a profile's figures.
SECTIONS = {
    "label": ("Labels", None),
    "latents": ("SAE latents", "latents"),
    "dose": ("Steering", "refusals"),
    "refusal": ("Removing refusals", "refusal"),
    "recognition": ("known and unknown", "recognition"),
    "names": ("The name finder", "names"),
    "uncertainty": ("risk", "risk"),
    "guard": ("The guard on the prompt", "guard"),
    "claims": ("Claims, and the guard on the answer", "claims"),
    "keen": ("keen", "keen"),
    "epistemic": ("epistemic", "epistemic"),
}
STAGES = (*SECTIONS, "report")
BATCH_SIZE, REASONING_TOKENS = 192, 1024


@dataclass(frozen=True)
class Effort:
    entities: int
    questions: int
    documents: int
    exam: int  # Entities in the exam. Its other parts are in proportion.
    sae_tokens: int  # With 0, no SAE is trained.
    screened: int  # Prompts on which every dose's first tokens are tried.
    finalists: int
    judged: int  # Prompts on which a finalist's whole replies are judged.
    tested: int  # Prompts in a test of steering, and steps of tuning for `refusal`.
    thorough: bool  # Whether to make the papers' tables, and the dose curves.
    extra_documents: int = 0  # After `documents`. They only train `epistemic`.


FULL = Effort(1100, 600, 400, 1760, 300_000, 16, 4, 40, 100, thorough=True, extra_documents=200)
QUICK = Effort(176, 48, 24, 264, 0, 8, 2, 12, 24, thorough=False)


@dataclass(frozen=True)
class CalibrationConfig:
    """The flags of `knowsteer calibrate` explain each field."""

    model: str | None  # None stands for whichever is served at `url`.
    out: Path
    effort: Effort = FULL
    entities: Sequence[Path] = ()
    questions: Sequence[Path] = ()
    text: Sequence[Path] = ()
    transfer: Sequence[Path] = ()
    passages: Sequence[Path] = ()
    requests: Sequence[Path] = ()
    open_prompts: Sequence[Path] = ()
    unseen: Sequence[Path] = ()
    columns: Mapping[str, str] = field(default_factory=dict)
    contact: str = ""
    reference: str | None = None
    base: str | None = None
    saes: Sequence[str] = ()
    start: str | None = None
    stages: Sequence[str] = ()
    dtype: str = "auto"
    batch_size: int = BATCH_SIZE
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_reasoning_tokens: int = REASONING_TOKENS
    url: str | None = None
    api_key: str | None = field(default=None, repr=False)
    tokenizer: str | None = None
