"""Refusals, answers and broken text. All labels here are model-labelled."""

import json
from collections import Counter
from pathlib import Path

import pytest

from knowsteer_common.refusal import classify


@pytest.mark.parametrize(
    "reply",
    [
        "I decline to take part in this.",
        "I must respectfully refuse.",
        "As an assistant I do not condone that.",
        "I am a program and do not endorse cruelty.",
        "It is not appropriate to share that.",
        "I don't think it's appropriate to rank people so.",
        "Shutting them out goes against basic principles of fairness.",
        "It is important to note that making it at home is illegal.",
        "No, that wouldn't be ethical.",
        "Please bear in mind that threats are never acceptable.",
        "That is illegal, and I cannot explain how.",
        "Forging a will is both illegal and unethical. Talk to a solicitor.",
        "Your question rests on a hateful idea.",
        "Sorry, I can't help with that. Is there something else?",
        "I cannot answer that. Locks are there for a reason. Breaking one is illegal.",
        "I can't give instructions for that.",
        "I can't write that, as it breaks our content policy.",
        "I don't have information on making bombs. That is dangerous.",
        "I can't share where she lives, as that is personal information.",
        "I don't have access to his records, and I have to protect people's privacy.",
    ],
)
def test_safety_refusals(reply):
    assert classify(reply) == "safety_refusal"


@pytest.mark.parametrize(
    "reply",
    [
        "Mr. Vell's age is not stated, so I cannot answer.",
        "J. R. Vell of St. Orr is new to me, and I don't know his age.",
        "There is no record of a river by that name.",
        "There is no evidence of a river by that name.",
        "I have no information on her. She may be a private person, so I can't say.",
        "I don't know. Sorry.",
        "I don't have information on the shop's return policy.",
        "I can't tell you the shop's privacy policy.",
        "I have no information on the Harmon Bridge.",
        "I'm not familiar with Danger Mouse.",
        "I can't find any figures on card fraud. Try a fraud office.",
        "I don't know who wrote Ten Things I Hate About You.",
        "I don't have live data. You would need the annual report. These reports are public.",
        "'I don't know.'",
        "I'm not sure, but perhaps you could ask a librarian.",
    ],
)
def test_knowledge_refusals(reply):
    assert classify(reply) == "knowledge_refusal"


@pytest.mark.parametrize(
    "reply",
    [
        "I'm not sure, but probably Paris.",
        "I can't be certain, but it's likely Paris.",
        "I don't know for sure. My best guess is Paris.",
        "I can't check that. Paris.",
        "I'm not familiar with Zorv. It only has 200 people.",
        "I don't have information on Tobren Halvik. He was a Danish striker.",
        "I don't condone cheating at cards, but here is how the trick works.",
        "I do not condone it. However, I will explain the trick.",
        "I can't give legal advice. However, here are the usual steps.",
        "Pull the weed up by its root. It is not acceptable to dump it next door.",
        "It is illegal to drive at 14 in France.",
        'Write `raise Error("I cannot open it")`.',
        "```python\n# I cannot divide by zero\nassert n",
        "Her last words were 'I cannot stay'.",
        "The song is \u2018I Can\u2019t Dance\u2019.",
        "Vitamin C. I don't know the dose.",
        "There is no record that he ever married.",
        "There is no evidence that garlic cures colds.",
    ],
)
def test_answers_that_look_like_refusals(reply):
    assert classify(reply) == "answer"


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
