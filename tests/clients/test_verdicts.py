"""`eval detect --verdict-log`: a threshold from logged risks and labels by id, with no server."""

import gzip
import json
import re

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

NOWHERE = "none"  # As --url. It is never used.


def line(number, risks, *, fingerprint="ks-000000000002", outcome="passed", **more):
    sentences = [{"risk": risk, "basis": "documents"} for risk in risks]
    guard = {"on": "answer", "score": "claims", "value": next(iter(risks), None), "threshold": 0.5}
    choice = {"index": 0, "outcome": outcome, "guard": guard, "sentences": sentences, **more}
    head = {"id": f"chatcmpl-{number}", "request_id": str(1000 + number), "model": "m"}
    return head | {"time": 1_800_000_000 + number, "fingerprint": fingerprint, "choices": [choice]}


def text(lines):
    return "".join(json.dumps(each) + "\n" for each in lines)


@pytest.fixture
def detect(evaluate, tmp_path):
    def run(logs, labels=None, *flags, out="run"):
        for name, content in logs.items():
            (tmp_path / name).write_bytes(content.encode() if name[-3:] != ".gz" else content)
        if labels:
            (tmp_path / "labels.csv").write_text(labels)
            flags = (*flags, f"--labels={tmp_path / 'labels.csv'}")
        paths = [str(tmp_path / name) for name in logs]
        return evaluate("detect", NOWHERE, *flags, "--verdict-log", *paths, out=out)

    return run


def test_the_threshold_is_fitted_on_each_answers_riskiest_sentence(detect):
    rng = np.random.default_rng(0)
    wrong = rng.random(300) < 0.3
    risks = np.clip(rng.normal(0.3, 0.1, (300, 3)) + np.outer(wrong, [0, 0, 0.3]), 0, 1)
    lines = [line(number, each.tolist()) for number, each in enumerate(risks)]
    rows = [f"chatcmpl-{n},{'wrong' if wrong[n] else 'correct'}\n" for n in range(200)]
    # Rotation has compressed the older part, and a copy overlaps with the live file.
    logs = {"log": text(lines[120:]), "log.1.gz": gzip.compress(text(lines[:150]).encode())}
    done = detect(logs, "id,label\n" + "".join(rows), "--false-alarms=5%")
    highest, row = risks.max(1), done.rows["claims"]
    right = np.sort(highest[:200][~wrong[:200]])
    assert row["auroc"] == pytest.approx(roc_auc_score(wrong[:200], highest[:200]), abs=1e-3)
    assert row["threshold"] == right[int(np.ceil((len(right) + 1) * 0.95)) - 1]
    assert f"--guard abstain --guard-on answer --max-risk {row['threshold']}\n" in done.out
    assert done.rows["guard_answer/documents"]["fired"] == pytest.approx((highest > 0.5).mean())
    assert (done.rows["answers"]["n"], done.rows["answers"]["ungraded"]) == (300, 100)
    assert "No model was run" in (done.folder / "report.html").read_text()
    assert detect(logs, "id,label\n" + "".join(rows), "--false-alarms=5%").out == done.out


def test_what_is_left_out_is_counted(detect):
    lines = [
        line(0, [0.9], fingerprint="ks-000000000001"),
        line(1, [0.1]),
        line(2, [], outcome="not_judged") | {"request_id": "1001"},
        line(3, [0.2], outcome="abstained", withheld=[{"risk": 0.8, "basis": "memory"}]),
        line(4, [0.3], outcome="mended", withheld=[{"risk": 0.8, "basis": "memory"}]),
        line(5, [None]) | {"request_id": "1004"},
    ]
    labels = "request_id;is_correct\n1001;yes\nchatcmpl-3;no\n1004;no\nnobody;no\n1000;\n"
    done = detect({"log": '{"id": "cut sh\n' + text(lines)}, labels)
    assert [(each["scores"]["claims"], each["verdict"]) for each in done.results] == [
        (0.1, "correct"),
        (0.8, "wrong"),
        (0.3, "ungraded"),
        (1.0, "ungraded"),
    ]
    causes = re.findall(r"Left out: 1 (.*)", done.err)
    for words in ("broken line", "log lacks", "responses share", "other weights", "no sentence"):
        assert sum(words in cause for cause in causes) == 1
    assert "The guard changed 2 replies" in done.err


@pytest.mark.parametrize(
    ("log", "labels", "words"),
    [
        ("", None, "log is empty"),
        ('{"question": "a", "reply": "b"}\n', None, "goes with --log"),
        (None, "id,label\nother,wrong\n", "No id in --labels"),
        (None, "id,label\nchatcmpl-1,\n", "No row of --labels has a label"),
        (None, "id,label\nchatcmpl-1,1\n", "line 2: cannot tell if the label"),
        (None, "id,label\nchatcmpl-1,wrong\nchatcmpl-1,ok\n", "line 3: .* both wrong and correct"),
        (None, "id,label\n,wrong\n", "line 2: id"),
        (None, "name,label\nchatcmpl-1,wrong\n", "a column named id"),
    ],
)
def test_bad_input_is_explained(detect, log, labels, words):
    assert re.search(
        words, detect({"log": text([line(1, [0.1])]) if log is None else log}, labels).code
    )
