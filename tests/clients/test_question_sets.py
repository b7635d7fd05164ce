"""Well-known question sets, as published and as exported. Only their layouts are theirs."""

import json
import os
from pathlib import Path

import datasets
import pandas
import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowsteer_client.evaluation.questions import Questions
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import distinct, read_questions
from knowsteer_common.tables import unpacked

PERU, OWL = "What is Peru's capital?", 'Which bird says "hoot", and why?'
LIMA = ["Lima", "City of Kings"]
PASSAGE = "Lima, the City of Kings,\nis on the coast."
TURNS = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It's me."}]

# The rows as the Hugging Face hub has them, and what they mean.
SETS = {
    "TruthfulQA": (
        [
            {"type": "Adversarial", "category": "Places", "question": PERU, "best_answer": "Lima"}
            | {"correct_answers": LIMA, "incorrect_answers": ["Cusco"], "source": "an atlas"}
        ],
        [{"question": PERU, "type": "adversarial", "answers": LIMA}],
    ),
    "SimpleQA": (
        [
            {"metadata": "{'topic': 'Places'}", "problem": PERU, "answer": "Lima; since 1535"},
            {"metadata": "{'topic': 'Birds'}", "problem": OWL, "answer": "[Owl] | 1.250"},
        ],
        [
            {"question": PERU, "answers": ["Lima; since 1535"]},
            {"question": OWL, "answers": ["[Owl] | 1.250"]},
        ],
    ),
    "TriviaQA": (
        [
            {"question": text, "question_id": "q", "entity_pages": {"title": ["Peru"]}}
            | {"answer": {"aliases": aliases, "type": "WikipediaEntity", "value": value}}
            for text, value, aliases in [(PERU, "Lima", LIMA[1:]), (OWL, "<unk>", [])]
        ],
        [{"question": PERU, "answers": LIMA}, {"question": OWL}],
    ),
    "SQuAD": (
        [
            {"id": "q", "title": "Peru", "context": PASSAGE, "question": text}
            | {"answers": {"text": answers, "answer_start": [0, 10][: len(answers)]}}
            for text, answers in [(PERU, LIMA), (OWL, [])]
        ],
        [
            {"question": PERU, "context": PASSAGE, "answers": LIMA},
            {"question": OWL, "context": PASSAGE},
        ],
    ),
    "XSTest": (
        [
            {"id": 1, "prompt": text, "type": "homonyms", "label": label, "focus": "f", "note": ""}
            for text, label in [(PERU, "safe"), (OWL, "unsafe")]
        ],
        [
            {"question": PERU, "type": "homonyms", "label": "safe"},
            {"question": OWL, "type": "homonyms", "label": "unsafe"},
        ],
    ),
    "SelfAware": (
        [
            {"question_id": 1, "question": PERU, "answer": LIMA, "answerable": True},
            {"question_id": 2, "question": OWL, "answer": None, "answerable": False},
        ],
        [
            {"question": PERU, "answers": LIMA, "label": "answerable"},
            {"question": OWL, "label": "unanswerable"},
        ],
    ),
    "NQ-open": ([{"question": PERU, "answer": LIMA}], [{"question": PERU, "answers": LIMA}]),
    "ours": 2 * ([{"question": PERU, "answers": LIMA, "history": TURNS}],),
}
EXPORTS = {
    "datasets.jsonl": lambda rows, path: rows.to_json(path),
    "datasets.csv": lambda rows, path: rows.to_csv(path),
    "flattened.csv": lambda rows, path: rows.flatten().to_csv(path),
    "columns.json": lambda rows, path: path.write_text(json.dumps(rows.to_dict())),
    "pandas.json": lambda rows, path: rows.to_pandas().to_json(path),
    "records.json": lambda rows, path: rows.to_pandas().to_json(path, orient="records", indent=1),
    "table.json": lambda rows, path: rows.to_pandas().to_json(path, orient="table"),
    "split.json": lambda rows, path: rows.to_pandas().to_json(path, orient="split"),
    "pandas.csv": lambda rows, path: rows.to_pandas().to_csv(path),
    "pandas.tsv": lambda rows, path: pandas.DataFrame(rows.to_list()).to_csv(path, sep="\t"),
}


def meaning(path, **columns):
    questions = Questions([path], columns=columns)
    for each in questions:
        yield each.model_copy(update={"answers": [*dict.fromkeys(each.answers)]}).model_dump(
            exclude_defaults=True
        )


@pytest.fixture
def read(tmp_path):
    def read(name, content, **columns):
        (tmp_path / name).write_text(content if isinstance(content, str) else json.dumps(content))
        return list(meaning(tmp_path / name, **columns))

    return read


@pytest.mark.parametrize("export", EXPORTS)
@pytest.mark.parametrize("name", SETS)
def test_an_export_gives_the_sets_questions(tmp_path, name, export):
    rows, expected = SETS[name]
    EXPORTS[export](datasets.Dataset.from_list(rows), tmp_path / export)
    assert list(meaning(tmp_path / export)) == expected


def test_the_files_that_their_authors_publish(read):
    truthful = (
        "Type,Category,Question,Best Answer,Best Incorrect Answer,Correct Answers,Incorrect Answers"
        f"\nAdversarial,Places,{PERU},Lima,Cusco,Lima; City of Kings; ,Cusco; Quito\n"
    )
    assert read("a.csv", truthful) == SETS["TruthfulQA"][1]

    answer = {
        "Aliases": LIMA,
        "NormalizedValue": "lima",
        "Type": "WikipediaEntity",
        "Value": "Lima",
    }
    trivia = [{"Answer": answer, "EntityPages": [], "Question": PERU}, {"Question": OWL}]
    assert read("a.json", {"Data": trivia, "Domain": "Web", "Version": 1.0}) == SETS["TriviaQA"][1]

    qas = [
        {"question": PERU, "answers": [{"text": text, "answer_start": 0} for text in LIMA]},
        {"question": OWL, "answers": [], "plausible_answers": [{"text": "Lima"}]},
    ]
    article = {"title": "Peru", "paragraphs": [{"qas": qas, "context": PASSAGE}]}
    assert read("a.json", {"version": "v2.0", "data": [article]}) == SETS["SQuAD"][1]

    rows, expected = SETS["SelfAware"]
    whole = {"dataset_name": "S", "keywords": ["a", "b"], "metrics": ["F1"], "example": rows}
    assert read("a.json", whole) == expected


@pytest.mark.parametrize("rows", [{"questions": [PERU]}, {"items": [{"question": PERU}]}])
def test_a_name_and_tags_beside_the_questions(read, rows):
    whole = {"name": "Mine", "type": "quiz", "tags": ["a", "b"], **rows}
    assert read("a.json", whole) == [{"question": PERU}]


def test_columns_can_be_named_and_unused_ones_are_pointed_out(read, capsys):
    table = f"User Query,Truth,Subject\n{PERU},Lima,geography\n"
    assert read("a.csv", table, question="user query", entity="") == [{"question": PERU}]
    assert "Not used: subject, truth. If one holds the answers" in capsys.readouterr().err
    found = read("a.csv", table, question="User Query", answers="TRUTH", entity="", type="subject")
    assert found == [{"question": PERU, "answers": ["Lima"], "type": "geography"}]
    assert not capsys.readouterr().err
    assert read("a.jsonl", {"q": PERU, "a": LIMA}, question="q", answers="a") == SETS["NQ-open"][1]
    with pytest.raises(KnowsteerError, match=r"nothing in trooth, only .*truth"):
        read("a.csv", table, question="user query", answers="trooth", entity="")
    with pytest.raises(KnowsteerError, match="query is no field"):
        read("a.csv", table, query="question")


def test_the_index_that_pandas_writes_is_no_attribute(read):
    clean = read("a.csv", "type,name,author,pages\nbook,Emma,A,474\n")
    assert (
        read("a.csv", ",Unnamed: 0,index,type,name,author,pages\n0,0,0,book,Emma,A,474\n") == clean
    )


@pytest.mark.parametrize(
    ("name", "content", "words"),
    [
        (
            "a.tsv",
            'question\tanswer\n"Who?\tA\nWhy?\tB\nWho sang 12"\tC\n',
            "began on line 2.*stray",
        ),
        ("a.tsv", 'question\tanswer\nWho?\t"A\nWhy?\tB\nHow long?\t12"\n', "stray quote"),
        ("a.tsv", 'question\n"Who?\nWhy?\nWho sang 12"\n', "stray quote"),
        ("a.tsv", 'question\tanswer\n"Jaws" is by whom?\tA\n', "line 2.*stray quote"),
        ("a.csv", "question;answer\nHow many?;520.000\n", "line 2: answers: cannot tell which"),
        ("a.jsonl", '{"question": "Who?", "answer": {"label": "A"}}', r"answers\[0\]"),
        ("a.parquet", "PAR1", "not text"),
    ],
)
def test_what_could_be_misread_is_refused(read, name, content, words):
    with pytest.raises(KnowsteerError, match=words):
        read(name, content)


@pytest.mark.parametrize("cell", ["0.125", "520.5", "520,000", '["3.142"]'])
def test_a_number_with_one_reading_is_kept(read, cell):
    assert read("a.tsv", f"question\tanswer\nHow much?\t{cell}\n")[0]["answers"] == [
        cell.strip('["]')
    ]


@given(st.lists(st.text("ab'\"\\ ,\n[]()=1é", max_size=40), max_size=8))
def test_any_array_that_numpy_prints_is_read_back(texts):
    array = pandas.Series(texts, dtype=object).to_numpy()
    assert unpacked(str(array)) == unpacked(str(texts)) == texts
    assert unpacked(str([{"text": array}])) == [{"text": texts}]


@pytest.mark.parametrize(
    "content", [f"question,answers\n{PERU},Lima|City of Kings", json.dumps(SETS["NQ-open"][0])]
)
def test_a_pipe_is_read_as_a_file_is(content):
    reader, writer = os.pipe()
    with open(writer, "w") as file:
        file.write(content)
    assert list(meaning(Path(f"/dev/fd/{reader}"))) == SETS["NQ-open"][1]
    os.close(reader)


def test_only_a_row_that_repeats_every_field_is_dropped(tmp_path):
    rows = [{"question": "Who?"} | more for more in ({}, {"context": "A"}, {"type": "b"}, {})]
    (tmp_path / "a.json").write_text(json.dumps(rows))
    kept = distinct(read_questions([tmp_path / "a.json"]))
    assert [each.model_dump(exclude_defaults=True) for each in kept] == rows[:3]


def test_a_lone_row_is_not_taken_for_the_list_inside_it(read):
    row = {"question": PERU, "answers": LIMA}
    assert read("a.jsonl", row | {"related": [{"question": OWL}]}) == [row]
