"""Refusals, answers and broken text. All labels here are model-labelled."""

import json
from collections import Counter
from pathlib import Path

from knowsteer_common.refusal import classify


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
