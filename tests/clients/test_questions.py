"""Question files, as people and spreadsheets save them."""

import csv
import io
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowsteer_client.evaluation.questions import BUILT_IN, Questions, census_of
from knowsteer_common.entities import read_entities
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question

FIRST = {"question": "Who wrote Emma, the novel?", "entity": "Emma", "type": "book"}
ROWS = [
    FIRST | {"answers": ["Jane Austen", "Austen"], "label": "known"},
    {"question": "When was Zürich flooded?", "answers": ["1910"], "context": "It rained.\nA lot."},
]
HEADER = "question,entity,type,answers,label,context\n"
CSV = (
    f'{HEADER}"Who wrote Emma, the novel?",Emma,book,Jane Austen|Austen,known,\n'
    'When was Zürich flooded?,,,1910,,"It rained.\nA lot."\n'
)
JSONL = "\n".join(map(json.dumps, ROWS))


def table(separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(csv.reader(io.StringIO(CSV)))
    return text.getvalue()


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    folder = tmp_path_factory.mktemp("questions")

    def read(name, content):
        (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return list(Questions([folder / name]))

    return read


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", JSONL),
        ("a.json", JSONL),
        (
            "a.jsonl",
            "\ufeff\r\n" + JSONL.replace("\n", "\r\n\r\n").replace('"question"', '"Question"'),
        ),
        ("a.jsonl", JSONL.replace('["1910"]', '1910, "entity": NaN, "label": null')),
        ("a.json", json.dumps(ROWS)),
        ("a.json", json.dumps(ROWS, indent=2)),
        ("a.json", json.dumps({"version": 1, "data": ROWS}, indent=2)),
        ("a.csv", CSV),
        ("A.CSV", "\ufeffMy questions,,,,,\r\n\r\n" + CSV.replace("\n", "\r\n") + ",,,,,\r\n"),
        ("a.csv", "sep=;\n" + table(";")),
        ("a.tsv", table("\t")),
        ("a.csv", f"```csv\n{CSV}```\n"),
        (
            "a.csv",
            CSV.replace(HEADER, HEADER.title().replace(",", " , ")).replace(",known", ",Known "),
        ),
        ("a.csv", CSV.replace("Emma,book", "EMMA,Book").replace("|", " | ")),
        ("a.csv", CSV.replace("Jane Austen|Austen", "\"['Jane Austen', 'Austen']\"")),
        ("a.csv", CSV.replace("Jane Austen|Austen", '"[""Jane Austen"",""Austen""]"')),
        ("a.csv", CSV.replace("Jane Austen|Austen", '"Jane Austen\nAusten"')),
    ],
)
def test_every_form_gives_the_same_questions(read, name, content):
    assert read(name, content) == [Question(**row) for row in ROWS]


def test_a_single_column_keeps_its_commas(read):
    found = read("a.csv", 'Question\nWell, who?\n"Why, then?"\n')
    assert [row.question for row in found] == ["Well, who?", "Why, then?"]


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.csv",
            CSV.replace("|", "; ").replace("1910", "1;2"),
            "line 2: answers: .* could be one answer or several",
        ),
        ("a.csv", CSV.replace(",known", ",yes"), "line 2: label is 'yes'"),
        (
            "a.csv",
            CSV.replace(",Emma,", ",Emm,"),
            "line 2: the entity 'Emm' is not in the question",
        ),
        ("a.csv", "question,answers\nWell, who?,Ann\n", "line 2: there are more cells"),
        ("a.csv", "question,answers\n,Ann\n", "line 2: question: Field required"),
        ("a.csv", "asked,answers\nWho?,Ann\n", "no header with a column named question"),
        ("a.csv", HEADER, "has no questions"),
        ("a.csv", CSV.encode("utf-16"), "not UTF-8"),
        ("a.jsonl", JSONL + '\n{"question": ', "line 3: Expecting value"),
        ("a.jsonl", "[" * 100_000, "line 1"),
        ("a.jsonl", '{"question": "Who \\ud800?"}', "row 1: question"),
        ("a.json", json.dumps([*ROWS, 7]), "row 3: a row must be an object"),
        ("a.json", json.dumps({"train": ROWS, "test": ROWS}), "Its lists: test, train"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_an_ambiguous_file_names_the_row_and_the_cause(read, name, content, words):
    with pytest.raises(KnowsteerError, match=words):
        read(name, content)


@pytest.mark.parametrize("odd", ["Yes; since 1916", "[Owl]"])
@pytest.mark.parametrize(("count", "others"), [(1, 0), (3, 20)])
def test_a_sign_in_a_few_answers_is_part_of_them(read, capsys, odd, count, others):
    answers = [odd] * count + ["Ann"] * others
    found = read("a.csv", "question,answers\n" + "".join(f"Who?,{each}\n" for each in answers))
    assert [row.answers for row in found] == [[each] for each in answers]
    assert f"line 2: answers: {odd!r} was read as one answer" in capsys.readouterr().err


def test_no_spreadsheet_wrote_a_number_in_json(read):
    assert read("a.jsonl", '{"question": "Pi?", "answers": "3.142"}')[0].answers == ["3.142"]


def test_an_empty_cell_never_falls_back_on_another_column(read, capsys):
    found = read("a.csv", "question,answers,reference\nWho?,Ann,p. 1\nWhy?,,p. 2\n")
    assert [row.answers for row in found] == [["Ann"], []]
    assert "answers=answers. Not used: reference." in capsys.readouterr().err


def test_files_that_were_joined_keep_their_own_columns(read):
    rows = [{"question": "Who?", "answer": "Ann"}, {"prompt": "Why?", "answers": ["So"]}]
    found = read("a.jsonl", "\n".join(map(json.dumps, rows)))
    assert [(row.question, row.answers) for row in found] == [("Who?", ["Ann"]), ("Why?", ["So"])]


def test_popqa_and_entity_rows(read):
    popqa = {
        "subject": "Emma",
        "relation": "author",
        "question": "Who wrote Emma?",
        "answers": ["A"],
    }
    entity = {"type": "book", "name": "Emma", "attributes": {"author": ["A"], "pages": ["474"]}}
    first, second = read("a.jsonl", "\n".join(map(json.dumps, [popqa, entity])))
    assert (first.entity, first.type) == ("Emma", "author")
    assert (second.question, second.answers) in [
        ("Who wrote the book Emma?", ["A"]),
        ("What is the page count of the book Emma?", ["474"]),
    ]
    assert read("a.csv", "type,name,author,pages\nbook,Emma,A,474\n") == [second]


def test_entities_are_read_from_any_format(tmp_path):
    entity = {"type": "book", "name": "Emma", "attributes": {"author": ["A"], "pages": ["474"]}}
    (tmp_path / "a.json").write_text(json.dumps([entity, {"name": "Past the limit"}]))
    (tmp_path / "a.csv").write_text("type,name,author,pages\nbook,Emma,A,474\n")
    for name in ("a.json", "a.csv"):
        assert [each.model_dump() for each in read_entities(tmp_path / name, 1)] == [entity]
    (tmp_path / "a.csv").write_text("type,name,author,pages\n")
    with pytest.raises(KnowsteerError, match="has no rows"):
        list(read_entities(tmp_path / "a.csv"))


def test_the_built_in_questions():
    census = census_of(Questions([BUILT_IN]))
    assert (census.count, census.labels) == (60, ["well-known", "invented"])
    assert all(question.entity for question in Questions([BUILT_IN]))


@given(
    st.lists(
        st.text('ab ,;"\t|\n\u00e9\u2028', min_size=1).map(str.strip).filter(bool), min_size=1
    ),
    st.sampled_from(",;\t"),
)
def test_any_text_survives_a_spreadsheet(read, texts, separator):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows([["question", "id"], *([t, 1] for t in texts)])
    assert [row.question for row in read("a.csv", text.getvalue())] == texts
