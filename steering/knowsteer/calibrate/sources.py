"""A calibration's data: the user's files, else what can be downloaded, else what is bundled."""

import logging
import re
import sysconfig
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import islice
from pathlib import Path
from typing import Any

from knowsteer.calibrate import exam
from knowsteer.calibrate.answers import GivenAnswer, read_labelled
from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.downloads import Downloads
from knowsteer.calibrate.exam import Task
from knowsteer_common import entities, questions, tables
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question

log = logging.getLogger(__name__)

BUNDLED = Path(__file__).with_name("bundled")
_STAND_INS = {"entities": [BUNDLED / "entities.jsonl"], "text": [BUNDLED / "text.txt"]}
_DOCUMENT_CHARACTERS = 500


class Data:
    """Nothing is downloaded until it is needed."""

    def __init__(self, config: CalibrationConfig) -> None:
        self._config, self._effort = config, config.effort
        self._columns = dict(config.column)
        self._text_column = self._columns.pop("text", "text")
        self.provenance: dict[str, Any] = {"files": {}, "unreached": {}}
        self.paths = cache(self._paths)
        downloads, effort = Downloads(config.out / "data", config.contact), self._effort
        n_leads = effort.max_documents + max(2 * effort.extra_documents, effort.sae_tokens // 300)
        self._fetches: dict[str, Callable[[], list[Path]]] = {}
        if not config.quick:
            self._fetches = {"entities": downloads.wikidata}
            self._fetches["text"] = lambda: downloads.wikipedia(n_leads)
            self._fetches["grounding"] = downloads.ragtruth
            if not config.entities:
                self._fetches |= {"questions": downloads.popqa, "passages": downloads.squad}

    def check(self) -> list[Task]:
        """Reads the user's files, so that a mistake shows before any work. Gives their prompts."""
        config = self._config
        read_entities(config.entities, self._effort.exam_size)
        self.documents([*config.text, *config.transfer], self._effort.max_documents)
        self._answers(config.grounding)
        return [task for flag, paths in config.files.items() for task in self._tasks(flag, paths)]

    def _paths(self, flag: str) -> Sequence[Path]:
        paths: Sequence[Path] = getattr(self._config, flag)
        if not paths and flag in self._fetches:
            try:
                paths = self._fetches[flag]()
            except KnowsteerError as error:
                log.warning("%s This run goes on without it; see --%s.", error, flag)
                self.provenance["unreached"][flag] = str(error)
        if paths := paths or _STAND_INS.get(flag, []):
            names = [Path(*path.parts[-2:]).as_posix() for path in paths]
            self.provenance["files"][flag] = names
            log.info("For --%s, it uses %s", flag.replace("_", "-"), ", ".join(names))
        return paths

    def entities(self, limit: int) -> list[Entity]:
        return read_entities(self.paths("entities"), limit)

    def texts(self, limit: int) -> list[str]:
        column = self._text_column if self._config.text else "text"
        return read_documents(self.paths("text"), limit, column)

    def documents(self, paths: Sequence[Path], limit: int) -> list[str]:
        return read_documents(paths, limit, self._text_column)

    def questions(self, limit: int) -> list[Question]:
        """The user's own."""
        return read_questions(self._config.questions, limit, self._columns)

    def answers(self) -> list[GivenAnswer]:
        """Those that people labelled."""
        return self._answers(self.paths("grounding"))

    def _answers(self, paths: Sequence[Path]) -> list[GivenAnswer]:
        limit = self._effort.grounding_documents
        return [answer for path in paths for answer in read_labelled(path, limit)]

    @cached_property
    def tasks(self) -> list[Task]:
        """The exam's prompts from files. Each file is a source of its own in the figures."""
        flags = ("questions", "unseen", "passages", "requests", "open_prompts")
        return [task for flag in flags for task in self._tasks(flag, self.paths(flag))]

    def _tasks(self, flag: str, paths: Sequence[Path]) -> Iterator[Task]:
        size = self._effort.exam_size
        columns = self._columns if flag in self._config.files else None
        for path in paths:
            source = path.name if path.stem in exam.BUILT_IN else path.stem
            if flag == "questions":
                rows = read_questions([path], _share(self._effort.max_questions, paths), columns)
                yield from (exam.on_question(row, source) for row in rows)
            elif flag == "unseen":
                rows = read_questions([path], size // 6, columns)
                yield from (exam.on_question(row, source, unseen=True) for row in rows)
            elif flag == "passages":
                rows = read_questions([path], _share(size * 4 // 5, paths), columns, "context")
                yield from (exam.on_question(row, source) for row in rows)
            elif flag in ("requests", "open_prompts"):
                make, part = (
                    (exam.on_request, 4) if flag == "requests" else (exam.on_open_prompt, 20)
                )
                found = questions.read_questions(
                    [path], _share(size // part, paths), {"answers": ""}
                )
                yield from (make(row.message()["content"]) for row in found)


def _share(limit: int, paths: Sequence[Path]) -> int:
    return max(limit // max(len(paths), 1), 1)


def read_entities(paths: Sequence[Path], limit: int) -> list[Entity]:
    """Each file gives an equal share of the limit. A repeated name is kept once."""
    by_name: dict[str, Entity] = {}
    for path in paths:
        if not (found := list(entities.read_entities(path, _share(limit, paths)))):
            raise KnowsteerError(f"{path} has no rows.")
        for entity in found:
            by_name.setdefault(entity.name.casefold(), entity)
    return list(by_name.values())


def read_questions(
    paths: Sequence[Path],
    limit: int,
    columns: Mapping[str, str] | None = None,
    needed: str = "answers",
) -> list[Question]:
    def check(question: Question) -> None:
        if not getattr(question, needed):
            raise KnowsteerError(
                f"it has no {needed}. Name the column with --column {needed}=NAME."
            )

    return questions.distinct(questions.read_questions(paths, _share(limit, paths), columns, check))


def read_documents(paths: Sequence[Path], limit: int, column: str = "text") -> list[str]:
    texts = []
    for path in paths:
        if not (
            found := list(islice(_texts(path, tables.column_name(column)), _share(limit, paths)))
        ):
            raise KnowsteerError(f"{path} has no rows.")
        texts += [text.replace("\r\n", "\n").strip() for text in found]
    return list(dict.fromkeys(texts))


def _texts(path: Path, name: str) -> Iterator[str]:
    """A pipe has no suffix to go by, so it is a table if its first line names the column."""
    with tables.opened(path) as lines:
        first = next(filter(None, map(str.strip, lines)), "")
    is_json = path.suffix.lower() in (".jsonl", ".json") or re.match(r'\[?\s*\{\s*"|\[$', first)
    named = name in map(tables.column_name, re.split(r'[,;\t|"]', first))
    if not (is_json or (named if tables.is_pipe(path) else tables.is_table(path))):
        yield from _paragraphs(path)
        return
    needed = f"a column named {name} (or named by --column text=NAME)"
    for place, row in tables.rows(path, lambda names: name in names, needed):
        if not isinstance(row.get(name), str):
            raise KnowsteerError(
                f"{place}: it has no {name}. Name its column with --column text=NAME."
            )
        yield row[name]


def _paragraphs(path: Path) -> Iterator[str]:
    """Plain text cut into documents, at blank lines where it has them."""
    text = ""
    with tables.opened(path) as lines:
        for line in lines:
            text = (text + line.rstrip() + "\n").lstrip("\n")
            if len(text) >= _DOCUMENT_CHARACTERS * (3 if line.strip() else 1):
                yield text
                text = ""
    if text:
        yield text


def python_code(count: int) -> list[str]:
    """Passages from the middle of the modules of Python's own library."""
    passages = []
    for path in sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py")):
        source = path.read_text("utf-8")
        if (start := source.find("\ndef ", len(source) // 3)) >= 0:
            passages.append(source[start + 1 : start + 2000])
    return passages[:count]
