"""How models mark their reasoning. The server, calibration and the grader all read this table."""

import re
from typing import Any, NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str  # All that leads from the reasoning to the answer, as the model writes it.


MARKS = (
    Marks("<think>", "\n</think>\n\n"),
    Marks("<thinking>", "</thinking>"),
    Marks("<mm:think>", "</mm:think>"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought", "\n<channel|>"),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)
_OPENINGS, _CLOSINGS = (
    "|".join(re.escape(mark.strip()) for mark in side) for side in zip(*MARKS, strict=True)
)
# Harmony's last channel can stand alone or name a format, and a server may skip its special tokens.
_BEFORE_ANSWER = re.compile(
    rf"{_CLOSINGS}|assistantfinal|<\|channel\|>final[^<]*(?:<\|constrain\|>\w+)?<\|message\|>"
)
_AFTER_ANSWER = re.compile(rf"{_OPENINGS}|^analysis(?=[A-Z])|<\|(?:channel|start|end|return)\|>")


def without_reasoning(reply: str) -> str:
    """What follows any reasoning. A template can open it, and a short reply can end inside it."""
    return _AFTER_ANSWER.split(_BEFORE_ANSWER.split(reply)[-1], maxsplit=1)[0]


def marks_of(tokenizer: Any) -> list[Marks]:
    """Those that the chat template or the added tokens speak of. A model need not use any."""
    if not tokenizer.chat_template:
        return []
    known = f"{tokenizer.chat_template} {' '.join(tokenizer.get_added_vocab())}"
    return [marks for marks in MARKS if re.split(r"(?<=[>\]])", marks.opening)[0] in known]
