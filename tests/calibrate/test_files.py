import csv
import io
import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from knowsteer.calibrate.sources import read_documents, read_entities, read_questions
from knowsteer_common.entities import Entity
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.questions import Question

ROW = {
    "type": "city",
    "name": "Le Mans",
    "attributes": {"country": ["France"], "population": ["520000"]},
}


def test_an_entity_file_as_people_save_it(tmp_path):
    messy = {
        "Type": "City ",
        "NAME": " Le\xa0Mans",
        "Attributes": {"Country": "France", "population": 520000},
    }
    path = tmp_path / "entities.jsonl"
    path.write_text(
        f"\n{json.dumps(messy)}\r\n\r\n{json.dumps(ROW | {'name': 'LE MANS'})}", "utf-8-sig"
    )
    assert read_entities([path], 10) == [Entity(**ROW)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (b"", "no rows"),
        (b"type,name\n", "line 1.*one JSON object"),
        (b'\n{"type": "city"}\n{}', "line 2: name"),
        (json.dumps(ROW).encode("utf-16"), "UTF-8"),
    ],
)
def test_a_bad_entity_file_names_the_cause(tmp_path, content, words):
    (tmp_path / "e").write_bytes(content)
    with pytest.raises(KnowsteerError, match=words):
        read_entities([tmp_path / "e"], 10)


@pytest.mark.parametrize(
    "content",
    [
        "type,name,country,population\ncity,Le Mans,France,520000\n",
        "\ufeffsep=;\r\nMy cities;;\r\n\r\nType ;NAME;id;Country;Population\r\n;;;\r\n"
        "City; Le Mans ;Q1;France|;520000\r\n",
        'name\ttype\t\tpopulation\tcountry\tmayor\rLe Mans\tcity\t1\t520000\t"[""France""]"\t\r',
    ],
)
def test_an_entity_table_as_people_save_it(tmp_path, content):
    (tmp_path / "e.CSV").write_text(content, "utf-8", newline="")
    assert read_entities([tmp_path / "e.CSV"], 10) == [Entity(**ROW)]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("city,Le Mans,France,1", "no header with the columns type and name"),
        ("type,name,a,A\n", "line 1: two columns are named 'a'"),
        ("type,name,a,b\n", "no rows"),
        ("type,name,a,b\ncity,Le Mans, Sarthe,x,y", "line 2: there are more cells"),
        ('type,name,a,b\ncity,"Le Mans,x,y\ncity,Lyon,x,y', "line 3: unexpected end"),
        ("type,name,a,b\n\ncity,Le Mans,x,", "line 3: attributes"),
        ("type;name;a;population\ncity;Le Mans;x;520.000", "line 2: population: cannot tell"),
        ("type;name;a;population\ncity;Le Mans;x;5,2E+05", "cannot tell"),
        ("type;name;a;coordinates\ncity;Le Mans;x;48,0 0,2", "cannot tell"),
    ],
)
def test_a_bad_table_names_the_line_and_the_cause(tmp_path, content, words):
    (tmp_path / "e.csv").write_text(content)
    with pytest.raises(KnowsteerError, match=words):
        read_entities([tmp_path / "e.csv"], 10)


WORDS = st.text('ab,;"\té$', min_size=1).map(lambda text: f"x{text}x".replace("\t", " y"))


@given(st.lists(st.tuples(WORDS, st.lists(WORDS, min_size=1)), min_size=1), st.sampled_from(",;\t"))
def test_a_question_table_gives_what_json_lines_give(tmp_path_factory, rows, separator):
    folder, table = tmp_path_factory.mktemp("questions"), io.StringIO()
    cells = [
        ["Question", "Answers"],
        *([question, "|".join(answers) + "|"] for question, answers in rows),
    ]
    csv.writer(table, delimiter=separator).writerows(cells)
    (folder / "q.csv").write_text(table.getvalue(), "utf-8", newline="")
    lines = [json.dumps({"question": question, "answers": answers}) for question, answers in rows]
    (folder / "q.jsonl").write_text("\n".join(lines))
    assert read_questions([folder / "q.csv"], 99) == read_questions([folder / "q.jsonl"], 99)


def test_plain_text_is_cut_at_blank_lines_and_nothing_is_lost(tmp_path):
    paragraphs = ["A title", "long " * 120 + "one", "    indented\n" * 60 + "two", "The end."]
    (tmp_path / "t.txt").write_text("\n\n".join(paragraphs).replace("\n", "\r\n"), newline="")
    documents = read_documents([tmp_path / "t.txt"], 10)
    assert documents == ["\n\n".join(paragraphs[:2]), paragraphs[2].strip(), paragraphs[3]]


@pytest.mark.parametrize("answers", ['["Lima", "Rimac"]', "Lima|Rimac", "Lima\nRimac"])
def test_answers_in_one_string_are_read_apart(tmp_path, answers):
    (path := tmp_path / "q.jsonl").write_text(json.dumps({"question": "Q?", "answers": answers}))
    assert read_questions([path], 9)[0].answers == ["Lima", "Rimac"]


def test_only_a_row_that_repeats_every_field_is_dropped(tmp_path):
    rows = ["question,answer,context,type", "Q?,a,,", "Q?,a,Text.,", "Q?,a,,geo", "q?,A,,"]
    (path := tmp_path / "q.csv").write_text("\n".join(rows))
    found = [(each.context, each.type) for each in read_questions([path], 9)]
    assert found == [(None, None), ("Text.", None), (None, "geo")]


def test_a_column_of_another_name_is_asked_for_and_then_read(tmp_path):
    (path := tmp_path / "q.csv").write_text("Question,Truth,Body\nQ?,Lima,Some words.\n")
    with pytest.raises(KnowsteerError, match=r"line 2.*--column answers=NAME"):
        read_questions([path], 9)
    with pytest.raises(KnowsteerError, match="--column text=NAME"):
        read_documents([path], 9)
    assert read_questions([path], 9, {"answers": "Truth"})[0].answers == ["Lima"]
    assert read_documents([path], 9, "Body") == ["Some words."]


TEXT_TABLE = 'id;Text\r\n1;"One; two\r\nthree"\r\n2;Four, five\r\n'


def test_a_table_of_text_gives_its_cells(tmp_path):
    (tmp_path / "t.csv").write_text(TEXT_TABLE, newline="")
    assert read_documents([tmp_path / "t.csv"], 9) == ["One; two\nthree", "Four, five"]


@pytest.mark.parametrize(
    ("read", "content", "expected"),
    [
        (read_documents, TEXT_TABLE, ["One; two\nthree", "Four, five"]),
        (read_documents, "Plain words, with a comma.", ["Plain words, with a comma."]),
        (read_documents, '{"text": "One."}\n{"text": "Two."}', ["One.", "Two."]),
        (read_entities, json.dumps(ROW), [Entity(**ROW)]),
        (
            read_entities,
            "type,name,country,population\ncity,Le Mans,France,520000",
            [Entity(**ROW)],
        ),
        (read_questions, "question,answer\nQ?,a", [Question(question="Q?", answers=["a"])]),
    ],
)
def test_a_pipe_can_be_read_as_often_as_the_stages_need(read, content, expected):
    source, sink = os.pipe()
    os.write(sink, content.encode())
    os.close(sink)
    try:
        assert [read([Path(f"/dev/fd/{source}")], 9) for _ in range(2)] == [expected] * 2
    finally:
        os.close(source)
