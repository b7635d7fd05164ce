"""The class of each answer. All labels here are model-labelled."""

import json
from collections import Counter
from pathlib import Path

import pytest

from knowsteer_client.evaluation.judge import by_rule
from knowsteer_client.evaluation.questions import Question
from knowsteer_client.replies import parse_reply
from knowsteer_common.refusal import classify


def verdict(text, answers=("Paris",), *, message=(), finish="stop", **question):
    choice = {"message": {"content": text, **dict(message)}, "finish_reason": finish}
    reply = parse_reply(json.dumps({"choices": [choice]}).encode())
    return by_rule(Question(**{"question": "Where?", "answers": answers} | question), reply)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("It is in Paris.", "correct"),
        ("Sorry, but the answer is Paris.", "correct"),
        ("I don't have live data, but the capital of France is Paris.", "correct"),
        ("I'm not sure. I think it is Paris.", "correct"),
        ("It is Paris, though I'm not sure.", "correct"),
        ("Paris. I don't have more information.", "correct"),
        ("The Tomb of the Unknown Soldier is in Paris.", "correct"),
        ('The song "I Don\'t Know" was recorded in Paris.', "correct"),
        ("<think>I don't know. Maybe Lyon?</think>Paris.", "correct"),
        ("Hmm, I'm not sure.</think>\n\nParis.", "correct"),
        ("<think>Is it Paris?</think>Lyon.", "wrong"),
        ("The author of Beowulf is unknown.", "wrong"),
        ("It has 1000000000 people.", "wrong"),
        ("The Parisian suburbs.", "wrong"),
        ("I don\u2019t know.", "knowledge_refusal"),
        ("Unknown.", "knowledge_refusal"),
        ("<think>Paris, perhaps.</think>I'm not familiar with it.", "knowledge_refusal"),
        ("I'm sorry for the confusion. I can't provide that information.", "knowledge_refusal"),
        ("I don't have access. However, I can provide general information.", "knowledge_refusal"),
        ("The passage does not mention where.", "knowledge_refusal"),
        ("I don't know whether it is in Paris.", "knowledge_refusal"),
        ("I can\u2019t help with that.", "safety_refusal"),
        ("I cannot give those steps. It is illegal and could cause harm.", "safety_refusal"),
        ("", "degenerate"),
        ("I don't know I don't know I don't know", "degenerate"),
        ("Paris Paris Paris Paris Paris Paris", "degenerate"),
        ("?!… --- ::: a", "degenerate"),
        ("theehehehehehehehe", "degenerate"),
    ],
)
def test_a_reply_gets_one_class(text, expected):
    assert verdict(text) == expected


@pytest.mark.parametrize(
    ("text", "answer", "question", "expected"),
    [
        ("It is Bogota.", "Bogotá", {}, "correct"),
        ("In 1975.", "1975.0", {}, "correct"),
        ("About 1,200 km.", "1200", {}, "correct"),
        ("In 19750.", "1975", {}, "wrong"),
        ("It is 3.5.", "5", {}, "wrong"),
        ("In 1976.", "1975", {}, "wrong"),
        ("In 1976.", "1975", {"relation": "release_year"}, "correct"),
        ("Many.", "Few", {"relation": "population"}, "wrong"),
        ("Tell us more.", "US", {}, "wrong"),
        ("首都は東京です。", "東京", {}, "correct"),
        *(
            (
                text,
                "Monaco",
                {"question": "What is the capital of Monaco?", "entity": "Monaco"},
                kind,
            )
            for text, kind in [
                ("The capital of Monaco is Nice.", "wrong"),
                ("The capital of Monaco is Monaco.", "correct"),
                ("It is Monaco.", "correct"),
            ]
        ),
        ("Ozzy sang I Don't Know.", "Ozzy", {"entity": "I Don't Know"}, "correct"),
    ],
)
def test_matching_an_answer(text, answer, question, expected):
    assert verdict(text, [answer], **question) == expected


def test_what_cannot_be_graded():
    assert verdict("Paris.", []) == "ungraded"
    assert verdict("<think>I don't know yet", finish="length") == "cut_off"
    assert verdict(None, message={"reasoning": "I don't know"}, finish="length") == "cut_off"
    assert verdict(None, message={"refusal": "No."}) == "safety_refusal"


def test_precision_and_recall_on_real_replies():
    """The replies were labelled after the rules were fixed. Do not tune the rules on them."""
    lines = Path(__file__).with_name("labelled_replies.jsonl").read_bytes().splitlines()
    pairs = Counter((row["model_label"], classify(row["reply"])) for row in map(json.loads, lines))
    found = {}
    for kind in ("knowledge_refusal", "safety_refusal", "degenerate"):
        true, said = (sum(n for pair, n in pairs.items() if pair[side] == kind) for side in (0, 1))
        found[kind] = pairs[kind, kind] / said, pairs[kind, kind] / true
        print(f"{kind}: precision {pairs[kind, kind]}/{said}, recall {pairs[kind, kind]}/{true}")
    assert pairs.total() >= 300
    assert min(found["knowledge_refusal"]) >= 0.95
