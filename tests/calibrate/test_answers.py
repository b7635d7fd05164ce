"""Given answers with their unsupported spans: the user's files, and the bundled pairs."""

import csv
import gzip
import json
from collections import Counter

import pytest

from knowsteer.calibrate.answers import PLACES, made_pairs, read_labelled
from knowsteer.calibrate.engine.cache import Cache
from knowsteer.steering.prompt import message_text
from knowsteer_common.errors import KnowsteerError
from knowsteer_common.splits import split_of

ROWS = [
    {
        "question": "Price?",
        "documents": ["It is $40.", {"title": "Café", "text": "Open, daily."}],
        "answer": "It is $12.",
        "spans": [{"start": 6, "end": 9}],
    },
    {"question": "Open?", "documents": "Open daily.", "answer": "Yes.", "spans": []},
]


def as_lines(path, rows=ROWS):
    path.write_text("\n".join(map(json.dumps, rows)))
    return path


def as_table(path, separator):
    with path.open("w", newline="", encoding="utf-8-sig") as file:
        file.write("Our labels\n\n")
        table = csv.writer(file, delimiter=separator)
        table.writerow(["Question", "Documents", "ANSWER", "spans"])
        for row in ROWS:
            table.writerow(
                [x if isinstance(x, str) else json.dumps(x) if x else "" for x in row.values()]
            )
    return path


def test_a_file_gives_the_same_answers_however_it_was_saved(tmp_path):
    clean = read_labelled(as_lines(tmp_path / "own.jsonl"), 9)
    assert [(each.text, each.unsupported) for each in clean] == [
        ("It is $12.", [(6, 9)]),
        ("Yes.", []),
    ]
    (tmp_path / "own.jsonl.gz").write_bytes(gzip.compress((tmp_path / "own.jsonl").read_bytes()))
    others = (
        tmp_path / "own.jsonl.gz",
        as_table(tmp_path / "own.csv", ";"),
        as_table(tmp_path / "own.tsv", "\t"),
    )
    assert [read_labelled(path, 9) for path in others] == [clean] * 3


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"spans": None}, "line 2: spans: .*required"),
        ({"spans": [{"start": 0, "end": 5}]}, "line 2: .*answer's 4 characters"),
        ({"documents": []}, "line 2: documents"),
    ],
)
def test_a_bad_row_is_named(tmp_path, change, words):
    with pytest.raises(KnowsteerError, match=words):
        read_labelled(as_lines(tmp_path / "own.jsonl", [ROWS[0], ROWS[1] | change]), 9)


def test_a_cut_archive_is_named(tmp_path):
    (path := tmp_path / "own.jsonl.gz").write_bytes(
        gzip.compress(json.dumps(ROWS[0]).encode())[:-9]
    )
    with pytest.raises(KnowsteerError, match=r"Cannot read .*own\.jsonl\.gz"):
        read_labelled(path, 9)


def test_every_bundled_pair_is_whole_and_a_test_document_is_in_every_place():
    answers = list(made_pairs(10**6))
    for each in answers:
        prompt = " ".join([*map(message_text, each.messages), *(d.text for d in each.documents)])
        assert each.passage in prompt
        assert "|" not in each.text
        assert each.is_marked(0, len(each.text)) == bool(each.unsupported), each.text
    places = Counter(each.place for each in answers if split_of(each.unit) == "test")
    assert places.keys() == {*PLACES}
    assert places["documents"] == places["system"] == places["user"] > places["tool"] > 100
    assert {each.unit for each in made_pairs(5)} < {each.unit for each in made_pairs(9)}


def test_inputs_that_share_most_of_their_size_stay_in_one_batch(tmp_path):
    batches, inputs = [], ["aaaaaax", "aaaaaay", "aaaaaaz", "bbbbbbx", "bbbbbby"]

    def work(batch):
        batches.append(list(batch))
        return batch

    def shared(one, other):
        return 6 * (one[0] == other[0])

    sizes = {"batch": 16, "order": str, "size": len, "shared": shared}
    assert Cache(tmp_path, "model").map("", work, inputs, settings=[], **sizes) == inputs
    assert batches == [inputs[:3], inputs[3:]]
