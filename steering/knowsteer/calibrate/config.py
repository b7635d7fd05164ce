"""What a calibration is asked to do. Importing this loads no torch."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

STAGES = (
    "label",
    "latents",
    "dose",
    "recognition",
    "names",
    "uncertainty",
    "guard",
    "keen",
    "epistemic",
    "report",
)


@dataclass(frozen=True)
class Effort:
    entities: int
    questions: int
    documents: int
    sae_tokens: int  # With 0, no SAE is trained.
    screened: int  # Prompts on which every dose gets a glance.
    finalists: int
    judged: int  # Prompts on which a finalist's whole replies are judged.
    tested: int
    thorough: bool  # Whether to make the papers' tables, and the dose curves.


FULL = Effort(1100, 600, 400, 300_000, 16, 4, 40, 100, thorough=True)
QUICK = Effort(176, 48, 24, 0, 8, 2, 12, 24, thorough=False)


@dataclass(frozen=True)
class Settings:
    model: str
    out: Path
    effort: Effort
    entity_files: Sequence[Path]
    question_files: Sequence[Path]
    text_files: Sequence[Path]
    transfer_files: Sequence[Path]
    reference: str | None
    base: str | None
    saes: Sequence[str]
