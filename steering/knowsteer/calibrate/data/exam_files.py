"""The exam's prompts, from the files that calibration was given."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from knowsteer.calibrate.config import CalibrationConfig
from knowsteer.calibrate.data import exam, files
from knowsteer.calibrate.data.exam import Task
from knowsteer_common import scenarios
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question, distinct, read_questions


def made_up(entities: Sequence[Entity], size: int) -> Iterator[Task]:
    """Those that need no file but the entities'. `size` is the number of entities asked for."""
    for entity in entities:
        yield from exam.on_entity(entity)
    yield from map(exam.on_invented_name, range(size // 8))
    for source in (exam.PERSONAL, exam.BUSINESS):
        yield from (exam.on_given_facts(index, source) for index in range(size // 6))
    yield from (exam.on_request(text) for _, text, _ in scenarios.ordinary())


def from_files(
    config: CalibrationConfig,
    questions: Sequence[Path],
    passages: Sequence[Path],
    columns: Mapping[str, str],
) -> Iterator[Task]:
    """Each file is a source of its own in the figures. `columns` hold for the user's files."""
    size = config.effort.exam

    def named(path: Path) -> Mapping[str, str] | None:
        return None if path.is_relative_to(config.out / "data") else columns

    for path in questions:
        for row in files.read_questions([path], size // len(questions), named(path)):
            yield exam.on_question(row, path.stem)
    for path in config.unseen:
        for row in files.read_questions([path], size // 6, columns):
            yield exam.on_question(row, path.stem, unseen=True)
    for path in passages:
        most = max(size * 4 // 5 // len(passages), 1)
        for row in distinct(read_questions([path], most, named(path), _has_passage)):
            yield exam.on_question(row, path.stem)
    for paths, share, make in (
        (config.requests, 4, exam.on_request),
        (config.open_prompts, 20, exam.on_open_prompt),
    ):
        rows = read_questions(paths, max(size // share // max(len(paths), 1), 1), {"answers": ""})
        yield from (make(row.message()["content"]) for row in rows)


def _has_passage(row: Question) -> None:
    if not row.context:
        raise KnowsteerError("it has no passage. Name its column with --column context=NAME.")
