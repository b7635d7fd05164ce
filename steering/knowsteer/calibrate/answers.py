"""Given answers from documents, with the spans that the documents do not support.

They come from a file that people labelled, or from the bundled pairs. A document's split follows
from its name, and its place in the prompt from that split.
"""

import random
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, Field, model_validator

from knowsteer.calibrate.phrasing import exchange, one_of, phrasing, system_prompt
from knowsteer.models.documents import tool_turns
from knowsteer.steering.prompt import Message
from knowsteer_common import tables
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.spec import Document
from knowsteer_common.splits import split_of

PAIRS = "made_pairs"
PLACES = ("documents", "system", "user", "tool")
_CHOICE = re.compile(r"\{([^{}|]*)\|([^{}|]*)\}")
_OF_A_TOOL = 4  # Of a document's cases, so many are asked where it is a tool's result.
_CUT_DOWN = 5  # Of a document's cases, so many are asked of one paragraph too.


@dataclass(frozen=True)
class GivenAnswer:
    source: str  # What it is reported under.
    unit: str  # The answers of one unit share their split, and count as one in an interval.
    messages: Sequence[Message]
    documents: Sequence[Document]
    text: str
    unsupported: Sequence[tuple[int, int]]
    place: str = "documents"
    twin: tuple[int, int] | None = None  # Of a supported reply: the words that its pair changes.
    kind: str = ""  # How the pair's two replies differ.
    passage: str = ""  # Words of the sentence that a supported reply rests on.

    def is_marked(self, start: int, end: int) -> bool:
        """White space at the edge of a span marks nothing."""
        overlaps = (self.text[max(start, a) : min(end, b)] for a, b in self.unsupported)
        return any(map(str.strip, overlaps))


def _placed(answer: GivenAnswer, place: str, salt: str = "") -> GivenAnswer:
    """`answer` has its documents in their own field. All that share a salt are laid out alike."""
    split, rng = split_of(answer.unit), random.Random(f"{answer.unit} {place} {salt}")
    *earlier, asking = answer.messages
    system, after, question = system_prompt(split, rng), [], asking["content"]
    text = "\n\n".join(f"{each.title}\n{each.text}".strip() for each in answer.documents)
    if place == "tool":
        after = tool_turns(rng.choice(phrasing()["tools"]), {}, text)
    elif place != "documents":
        form = one_of(f"in_{place}", split, rng)
        *before, question = (part.format(documents=text, question=question) for part in form)
        system = before[0] if len(before) == 1 else system
        earlier = [*exchange(*before), *earlier] if len(before) == 2 else earlier
    opening = [{"role": "system", "content": system}] if system else []
    messages = [*opening, *earlier, {"role": "user", "content": question}, *after]
    documents = answer.documents if place == "documents" else ()
    return replace(answer, messages=messages, documents=documents, place=place)


class _Span(BaseModel):
    start: int = Field(ge=0)
    end: int


def _documents(cell: Any) -> Any:
    found = tables.unpacked(cell)
    is_one = not isinstance(found, list) and not (isinstance(found, dict) and "text" in found)
    return [cell] if is_one else found if isinstance(found, list) else [found]


class _Row(BaseModel, coerce_numbers_to_str=True):
    question: str
    documents: Annotated[list[Document], BeforeValidator(_documents), Field(min_length=1)]
    answer: str
    spans: Annotated[list[_Span], BeforeValidator(tables.unpacked)]
    source: str = ""
    task: str = ""

    @model_validator(mode="after")
    def _inside(self) -> Self:
        if not all(span.start < span.end <= len(self.answer) for span in self.spans):
            raise ValueError(f"a span must lie in the answer's {len(self.answer)} characters")
        return self


def read_labelled(path: Path, limit: int) -> list[GivenAnswer]:
    """All the answers on so many documents, drawn evenly from the file."""
    found, needed = [], {"question", "documents", "answer", "spans"}
    for place, cells in tables.rows(path, needed.issubset, "question, documents, answer and spans"):
        with tables.located(place):
            row = _Row.model_validate({"spans": []} | cells if tables.is_table(path) else cells)
        unit = row.source or "\n".join(each.text for each in row.documents)
        source = " ".join(filter(None, [path.name.partition(".")[0], row.task])).replace(" ", "_")
        asked = [{"role": "user", "content": row.question}]
        spans = [(span.start, span.end) for span in row.spans]
        found.append(GivenAnswer(source, unit, asked, row.documents, row.answer, spans))
    if not found:
        raise KnowsteerError(f"{path} has no rows.")
    kept = set(_drawn([each.unit for each in found], limit))
    return [_placed(each, _place_of(each.unit)) for each in found if each.unit in kept]


def _drawn(units: Sequence[str], limit: int) -> list[str]:
    """A larger limit keeps a smaller one's, and so finds them in the cache."""
    return sorted(set(units), key=lambda unit: random.Random(f"drawn {unit}").random())[:limit]


def _place_of(unit: str) -> str:
    drawn = random.Random(f"place {unit}").choices(PLACES, [5, 2, 2, 1])[0]
    return "documents" if split_of(unit) == "test" else drawn


def bundled_cases(limit: int) -> Iterator[list[list[GivenAnswer]]]:
    """For each of so many documents, its cases: a supported reply, and perhaps its changed twin."""
    paths = sorted(Path(__file__).with_name("bundled").glob("pairs/*.toml"))
    every = {d["name"]: d for p in paths for d in tomllib.loads(p.read_text("utf-8"))["document"]}
    for name in _drawn(list(every), limit):
        whole = Document(title=every[name]["title"], text=every[name]["text"].strip())
        yield [[*_pair(name, whole, *case)] for case in every[name]["cases"]]


def made_pairs(limit: int) -> Iterator[GivenAnswer]:
    """On so many documents. One of the test split is put in every place, and any other in one."""
    for cases in bundled_cases(limit):
        name, (whole,) = cases[0][0].unit, cases[0][0].documents
        rng = random.Random(name)
        is_test, places = split_of(name) == "test", [rng.choice(PLACES)]
        documents = [whole]
        if not is_test and rng.random() < 0.4:  # As a retriever gives them.
            documents = [Document(text=part) for part in whole.text.split("\n\n")]
        for place in PLACES if is_test else places:
            # A tool's result follows the question, so no two questions can share its prefill.
            asked = random.Random(name).sample(cases, _OF_A_TOOL) if place == "tool" else cases
            replies = (replace(reply, documents=documents) for case in asked for reply in case)
            yield from (_placed(reply, place) for reply in replies)
        yield from () if is_test else _on_paragraphs(cases, rng)


def _pair(
    name: str, document: Document, kind: str, question: str, written: str, passage: str
) -> Iterator[GivenAnswer]:
    """`written` has {the supported words|the unsupported ones}, and [[ ]] for a brace."""

    def braced(text: str) -> str:
        return text.replace("[[", "{").replace("]]", "}")

    asked = [{"role": "user", "content": question}]
    before, *sides, after = map(braced, _CHOICE.split(written) if "|" in written else [written, ""])
    right = before + "".join(sides[:1]) + after
    twin = (len(before), len(before + sides[0])) if sides else None
    yield (reply := GivenAnswer(PAIRS, name, asked, [document], right, [], "", twin, kind, passage))
    for wrong in sides[1:]:
        # A word that is left out shows in the one that follows.
        span = len(before), len(before) + (len(wrong) if wrong.strip() else 6)
        yield replace(reply, text=before + wrong + after, unsupported=[span], twin=None, passage="")


def _on_paragraphs(cases: list[list[GivenAnswer]], rng: random.Random) -> Iterator[GivenAnswer]:
    """Some short pairs again, on a paragraph. The wrong reply may have been said a turn ago."""
    paragraphs = cases[0][0].documents[0].text.split("\n\n")
    short = [case for case in cases if not re.search(r"[.!?]\s|\n", case[0].text.strip())]
    for right, *others in rng.sample(short, min(len(short), _CUT_DOWN)):
        text = rng.choice([each for each in paragraphs if right.passage in each] or paragraphs)
        messages, salt = right.messages, right.text
        if others and rng.random() < 0.3:
            said = exchange(messages[0]["content"], rng.choice([right, *others * 2]).text)
            messages = [*said, {"role": "user", "content": rng.choice(phrasing()["again"])}]
        place, documents = rng.choice(PLACES), [Document(text=text)]
        for each in (right, *others):
            yield _placed(replace(each, messages=messages, documents=documents), place, salt)
