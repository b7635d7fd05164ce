"""How models mark their reasoning. The server, calibration and the grader all read this table."""

import re
from typing import Any, NamedTuple


class Marks(NamedTuple):
    opening: str
    closing: str  # All that leads from the reasoning to the answer, as the model writes it.


MARKS = (
    Marks("<think>", "\n</think>\n\n"),
    Marks("<seed:think>", "</seed:think>"),
    Marks("[THINK]", "[/THINK]"),
    Marks("<|channel>thought", "\n<channel|>"),
    Marks("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
)


def marks_of(tokenizer: Any) -> list[Marks]:
    """Those that the chat template or the added tokens speak of. A model need not use any."""
    if not tokenizer.chat_template:
        return []
    known = f"{tokenizer.chat_template} {' '.join(tokenizer.get_added_vocab())}"
    return [marks for marks in MARKS if re.split(r"(?<=[>\]])", marks.opening)[0] in known]
