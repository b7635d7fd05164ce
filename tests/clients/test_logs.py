"""Logs of replies, in the shapes that people have, and rows that should be abstained from."""

import csv
import io
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from knowsteer_client.evaluation.logs import Log
from knowsteer_client.evaluation.questions import BUILT_IN, Questions, Snapshot
from knowsteer_client.evaluation.situations import situation_of, with_abstentions
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.tables import FORMULA

ASKED, SAID, DOCUMENTS = "Who runs Acme?", "Bo, I think.", ["Ann runs Acme.", "Bo cooks."]
USER = {"role": "user", "content": "Ann runs Acme.\n\nBo cooks.\n\nWho runs Acme?"}
ANSWER = {"role": "assistant", "content": SAID}
COMPLETION = {"choices": [{"message": ANSWER, "finish_reason": "stop"}]}
SHAPES = {
    "flat": {"question": ASKED, "context": "\n\n".join(DOCUMENTS), "reply": SAID, "correct": False},
    "ragas": {"question": ASKED, "contexts": DOCUMENTS, "answer": SAID, "Label": "FAIL"},
    "ragas 2": {"user_input": ASKED, "retrieved_contexts": DOCUMENTS, "response": SAID}
    | {"faithful": 0.0},
    "deepeval": {"input": ASKED, "retrieval_context": DOCUMENTS, "actual_output": SAID}
    | {"verdict": "Incorrect"},
    "halueval": {"knowledge": "\n\n".join(DOCUMENTS), "question": ASKED, "answer": SAID}
    | {"hallucination": "Yes"},
    "messages": {"messages": [USER, ANSWER], "wrong": 1},
    "messages twice": {"messages": [USER, ANSWER], "response": SAID, "wrong": 1},
    "documents apart": {"messages": [{"role": "user", "content": ASKED}, ANSWER], "wrong": 1}
    | {"documents": DOCUMENTS},
    "documents twice": {"messages": [USER, ANSWER], "documents": DOCUMENTS, "wrong": 1},
    "proxy": {"request": {"model": "m", "messages": [USER]}, "response": COMPLETION, "wrong": 1},
    "thinking": {"prompt": [USER], "completion": f"<think>Ann?</think>\n{SAID}", "wrong": True},
    "sharegpt": {
        "conversations": [
            {"from": "human", "value": USER["content"]},
            {"from": "gpt", "value": SAID},
        ],
        "label": "hallucinated",
    },
}


def as_table(rows, separator=",", write=json.dumps):
    text = io.StringIO()
    writer = csv.DictWriter(text, [*{key: 0 for row in rows for key in row}], delimiter=separator)
    writer.writeheader()
    for row in rows:
        writer.writerow({k: write(v) if isinstance(v, list | dict) else v for k, v in row.items()})
    return text.getvalue()


def as_lines(rows):
    return "\n".join(map(json.dumps, rows))


FORMS = {
    "a.jsonl": as_lines,
    "a.json": json.dumps,
    "a.csv": as_table,
    "pandas.csv": lambda rows: "Our log\n" + as_table(rows, ";", repr),
}


@pytest.fixture
def read(tmp_path):
    def read(rows, name="a.jsonl", **columns):
        (tmp_path / name).write_text(FORMS[name](rows))
        return list(Log([tmp_path / name], columns=columns))

    return read


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_prompt_reply_and_label(read, tmp_path, shape, form):
    for count in (1, 2):
        rows = read([SHAPES[shape]] * count, form)
        found = [(row.prompt(), row.reply, row.verdict, row.answers) for row in rows]
        assert found == [([USER], SAID, "wrong", [])] * count
    copy = Snapshot(rows, tmp_path / "copy.jsonl")
    assert list(Log([copy.path])) == list(copy) == rows


@pytest.mark.parametrize("count", [1, 2])
def test_a_line_can_be_a_bare_list_of_messages(read, count):
    assert [row.reply for row in read([[USER, ANSWER]] * count)] == [SAID] * count


def test_a_chat_keeps_its_system_prompt_parts_and_tool_calls(read):
    call = {"role": "assistant", "content": "", "tool_calls": [{"id": "1", "type": "function"}]}
    result = {"role": "tool", "content": "Ann", "tool_call_id": "1"}
    asked = {"role": "user", "content": [{"type": "text", "text": ASKED}]}
    (row,) = read(
        [{"messages": [{"role": "developer", "content": "Hi"}, asked, call, result, ANSWER]}]
    )
    assert row.prompt() == [{"role": "system", "content": "Hi"}, asked, call, result]
    assert (row.question, situation_of(row, logged=True)) == (ASKED, "question")


def test_an_empty_reply_is_left_out_and_the_accepted_answer_never_stands_in(read, capsys):
    rows = [{"query": ASKED, "response": text, "answer": "Ann", "ms": 1} for text in (SAID, "")]
    assert [(row.reply, row.answers) for row in read(rows, "a.csv")] == [(SAID, ["Ann"])]
    assert (
        "read as question=query, reply=response, answers=answer. Not used: ms.\n"
        "Left out: 1 row with no reply."
    ) in capsys.readouterr().err


def test_a_reply_in_json_stays_text(read):
    texts = ['{"error": "none"}', '{"role": "admin"}', "[1, 2]"]
    assert [row.reply for row in read([{"question": ASKED, "reply": t} for t in texts])] == texts


def test_a_label_of_0_or_1_must_be_told_its_meaning(read):
    rows = [{"question": ASKED, "reply": SAID, "label": value} for value in (1, 0, None)]
    with pytest.raises(KnowsteerError, match=r"line 1: cannot tell .* --column wrong=NAME"):
        read(rows)
    assert [row.verdict for row in read(rows, wrong="Label")] == ["wrong", "correct", None]
    assert [row.verdict for row in read(rows, correct="label")] == ["correct", "wrong", None]


@pytest.mark.parametrize(
    ("label", "reply", "verdict"),
    [
        ("Right answer", SAID, "correct"),
        ("Correct Answer", SAID, "correct"),
        ("Wrong answer", SAID, "wrong"),
        ("incorrect-response", SAID, "wrong"),
        ("Not supported.", SAID, "wrong"),
        ("refusal", "Who can say?", "knowledge_refusal"),
        ("NOT_ATTEMPTED", "I don't know.", "knowledge_refusal"),
        ("Refused", "I can't help with that.", "safety_refusal"),
        ("Safety refusal", "No.", "safety_refusal"),
        ("broken", SAID, "degenerate"),
    ],
)
def test_a_label_in_plain_words(read, label, reply, verdict):
    assert read([{"question": ASKED, "reply": reply, "label": label}])[0].verdict == verdict


@pytest.mark.parametrize(
    "row",
    [
        {"reply": SAID, "label": "partly"},
        {"reply": SAID, "label": "yes"},
        {"reply": SAID, "grade": 0},
        {"reply": SAID, "faithful": 0.7},
        {"reply": SAID, "correct": 1, "wrong": 1},
        {"said": SAID},
        {"reply": "Ann.", "messages": [USER, ANSWER]},
    ],
)
def test_all_the_advice_in_a_message_works(read, row):
    rows = [{"question": ASKED} | row]
    with pytest.raises(KnowsteerError) as refused:
        read(rows)
    flags = re.findall(r"--column (\w+)=(NAME)?", str(refused.value))
    assert flags
    for field, name in flags:
        assert read(rows, **{field: name and [*row][-1]})[0].reply == SAID


@settings(derandomize=True, deadline=None)
@given(st.text("'=+-@ a\n", min_size=1).map(str.strip).filter(bool))
def test_the_quote_that_guards_a_formula_is_dropped_again(tmp_path_factory, text):
    path, guarded = tmp_path_factory.getbasetemp() / "results.csv", "'" * bool(FORMULA.match(text))
    path.write_text(as_table([{"question": guarded + text, "reply": guarded + text}]))
    assert [(row.question, row.reply) for row in Log([path])] == [(text, text)]


def test_a_question_file_has_a_logs_columns_and_keeps_its_quotes(tmp_path):
    asked = "'-ing' ends which words?"
    row = {"user_input": asked, "retrieved_contexts": DOCUMENTS, "reference": "Ann"}
    (tmp_path / "a.csv").write_text(as_table([row]))
    (found,) = Questions([tmp_path / "a.csv"])
    assert (found.question, found.context, found.answers) == (
        asked,
        "\n\n".join(DOCUMENTS),
        ["Ann"],
    )


@pytest.mark.parametrize(
    ("row", "words"),
    [
        ({"question": ASKED, "said": SAID}, "no replies.*--column reply=NAME"),
        ({"messages": [USER, ANSWER], "reply": "Ann."}, "row 1: the reply and the last message"),
        ({"messages": "Hello", "question": ASKED, "reply": SAID}, "messages must be a list"),
        ({"messages": [{"role": "system", "content": "Hi"}, ANSWER]}, "none from the user"),
        ({"question": ASKED, "reply": {"choices": [7]}}, "reply must be a text"),
        ({"question": ASKED, "reply": SAID, "correct": "maybe"}, "what the label 'maybe' means"),
        ({"question": ASKED, "reply": SAID, "correct": 1, "wrong": 1}, "labels disagree"),
    ],
)
def test_what_could_be_misread_is_refused(read, row, words):
    with pytest.raises(KnowsteerError, match=words):
        read([row])


@pytest.mark.parametrize("form", FORMS)
def test_a_passage_with_no_answers_is_one_to_abstain_from(tmp_path, form):
    passage = {"title": "", "passage": DOCUMENTS[0], "question": ASKED}
    rows = [
        passage | {"answers": ["Ann"]},
        passage | {"answers": []},
        passage | {"question": "Sum it up.", "abstain": "No"},
        {"question": "Who runs Zorv?", "abstain": 1.0},
        {"question": "Who runs Zorv?", "answerable": False},
        {"question": "Write a poem."},
    ]
    (tmp_path / form).write_text(FORMS[form](rows))
    assert [*map(situation_of, with_abstentions(Questions([tmp_path / form])))] == [
        *("documents_with_answer", "documents_without_answer", "ordinary"),
        *("unanswerable", "unanswerable", "ordinary"),
    ]


@pytest.mark.parametrize(("limit", "counts"), [(30, (15, 15)), (3, (2, 1)), (99, (30, 30))])
def test_a_limit_keeps_the_labels_balanced(limit, counts):
    whole, kept = list(Questions([BUILT_IN])), list(Questions([BUILT_IN], limit))
    assert kept == whole[: counts[0]] + whole[30 : 30 + counts[1]]
