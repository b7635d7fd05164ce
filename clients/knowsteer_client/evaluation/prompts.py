"""The rows of a batch: each a prompt, with whatever other columns its file has."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from knowsteer_client.replies import Json
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import COLUMNS, Question, question_of, read_fields

_COLUMNS = {field: COLUMNS[field] for field in ("question", "system", "history")}
_COLUMNS |= {"context": f"{COLUMNS['context']} document", "entity": "entity"}


class Prompt(Question):
    documents: list[Json] = []  # In place of a context.
    cells: Json = {}  # Its row of the file, without the prompt.


@dataclass(frozen=True)
class Prompts:
    paths: Sequence[Path]
    limit: int | None  # Rows from the top of each file.
    columns: Mapping[str, str]

    def __iter__(self) -> Iterator[Prompt]:
        for path in self.paths:
            for place, row in read_fields(path, self.limit, self.columns, _COLUMNS, cells=True):
                with tables.located(place):
                    prompt = _prompt(row)
                yield prompt


def _prompt(row: Json) -> Prompt:
    documents, question = _documents(row.pop("context", [])), question_of(row)
    if question.entity and not question.entity_as_written():
        raise KnowsteerError(
            f"the entity {question.entity!r} is not in the prompt as whole words. If that column "
            "means something else, give --column entity=."
        )
    if "system" in row:
        question.history.insert(0, {"role": "system", "content": _text(row["system"])})
    return Prompt(**dict(question), documents=documents, cells=row["cells"])


def _documents(cell: Any) -> list[Json]:
    """A list of texts, or of objects with a text, is several. Anything else is one, as written."""
    if isinstance(listed := tables.unpacked(cell), list):
        found = [{"text": _text(each)} if isinstance(each, str) else each for each in listed]
        if all(isinstance(each, dict) and isinstance(each.get("text"), str) for each in found):
            kept = (each for each in found if each["text"])
            return [{k: _text(each[k]) for k in ("title", "text") if each.get(k)} for each in kept]
    return [{"text": _text(cell)}]


def _text(cell: Any) -> str:
    text = cell if isinstance(cell, str) else json.dumps(cell, ensure_ascii=False)
    return text.replace("\r\n", "\n").strip()
