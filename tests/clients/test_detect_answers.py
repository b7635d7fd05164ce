"""`knowsteer eval detect` on the answer's scores, with generated replies and with a log."""

import csv
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import roc_auc_score

from knowsteer_client import Client, Reply
from knowsteer_client.evaluation import outputs, scores, thresholds
from knowsteer_client.evaluation.agreement import agreement
from knowsteer_common import statistics
from support.mock import CLAIMS_PROFILE, case_of, judged, mock

N, RNG = 100, np.random.default_rng(1)
RISK = RNG.random(N).round(6)
WRONG = RNG.random(N) < RISK
ENTROPY, SURPRISE = RNG.random((2, N)) + WRONG / 4
ROWS = [{"question": f"Where is {i}?", "answers": ["Paris"]} for i in range(N)]


@pytest.fixture(autouse=True)
def few_resamples_and_no_page(monkeypatch):
    monkeypatch.setattr(outputs, "find_spec", lambda _: None)
    monkeypatch.setattr(statistics, "_RESAMPLES", 40)


def said(i):
    return "In Lyon." if WRONG[i] else "In Paris."


def answer(request):
    """For a chat and for /v1/claims alike."""
    i = int(re.search(r"\d+", request["messages"][0]["content"])[0])
    if "scores" not in request:  # A sample. Only wrong answers vary.
        return f"In City{request['seed']}." if WRONG[i] else "Paris, it is."
    return judged(request, said(i), RISK[i], entropy=ENTROPY[i], surprise=SURPRISE[i])


def log_of(tmp_path, rows):
    (tmp_path / "log.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return f"--log={tmp_path / 'log.jsonl'}"


@pytest.mark.parametrize("source", ["questions", "log"])
def test_the_answers_scores_and_its_guard_stand_beside_their_baselines(evaluate, tmp_path, source):
    logged = [
        {"question": row["question"], "reply": said(i), "hallucinated": bool(WRONG[i])}
        for i, row in enumerate(ROWS)
    ]
    with mock(answer, CLAIMS_PROFILE) as server:
        if source == "log":
            run = evaluate("detect", server.url, log_of(tmp_path, logged))
        else:
            run = evaluate("detect", server.url, rows=ROWS)
    assert (run.code, server.paths) == (
        0,
        {"/v1/claims" if source == "log" else "/v1/chat/completions"},
    )
    rows, truth = run.rows, [roc_auc_score(WRONG, each) for each in (RISK, ENTROPY, SURPRISE)]
    names = ("answer_risk", "span_entropy", "span_surprise")
    assert [rows[name]["auroc"] for name in names] == pytest.approx(truth, abs=1e-3)
    assert rows["answer_risk"]["vs_span_entropy"] == pytest.approx(truth[0] - truth[1], abs=1e-3)

    guard, fired = rows["guard_answer/question"], RISK > 0.6
    assert (guard["wrong_removed"], guard["right_kept"]) == (
        fired[WRONG].mean(),
        (~fired[~WRONG]).mean(),
    )
    cut = np.sort(ENTROPY[~WRONG])[-1 - fired[~WRONG].sum()]
    assert guard["baseline_removed"] == (ENTROPY[WRONG] > cut).mean()
    fitted = statistics.threshold(RISK[~WRONG], 0.1)
    assert f"serve m --guard abstain --guard-on answer --max-risk {fitted}\n" in run.out
    assert f"“answer_risk” picks out the wrong one {truth[0]:.0%} of the time" in run.out


@given(st.integers(0, 2**32 - 1))
def test_no_answer_has_a_say_in_the_threshold_that_it_is_judged_by(seed):
    rng = np.random.default_rng(seed)
    alarm, wrong, units = rng.random(80), rng.random(80) < 0.3, rng.integers(0, 40, 80)
    fired, own = thresholds._held_out(alarm, wrong, units, 0.2), units == units[0]
    assert (thresholds._held_out(alarm, wrong ^ own, units, 0.2)[own] == fired[own]).all()


def test_a_log_with_no_labels_gets_a_budget_and_no_claim_of_accuracy(evaluate, tmp_path):
    log = log_of(tmp_path, [{"prompt": f"{i}?", "output": said(i)} for i in range(N)])
    with mock(answer, CLAIMS_PROFILE) as server:
        run = evaluate("detect", server.url, log, "--false-alarms=5%")
        server.profile = None
        assert "scores claims" in evaluate("detect", server.url, log, out=None).code
    row = run.rows["claims"]
    assert (run.code, row["auroc"], row["threshold"]) == (0, None, None)
    assert (row["budget_threshold"] < RISK).mean() == 0.04
    assert f"--guard-on answer --max-risk {row['budget_threshold']}" in run.out
    assert f"on the answer would have stopped {(RISK > 0.6).mean():.0%} of them" in run.out


def test_a_judge_grades_a_log_by_its_documents_and_a_persons_label_stands(evaluate, tmp_path):
    rows = [{"question": f"{i}?", "context": "Text.", "reply": said(i)} for i in range(3)]
    rows[0]["correct"] = True
    with mock(answer, CLAIMS_PROFILE) as server, mock(lambda _: "wrong", None) as judge:
        run = evaluate("detect", server.url, log_of(tmp_path, rows), f"--judge-url={judge.url}")
    assert {r["index"]: r["verdict"] for r in run.results} == {0: "correct", 1: "wrong", 2: "wrong"}
    assert [case_of(r)["documents"] for r in judge.requests] == ["Text."] * 2


def test_a_context_is_sent_as_documents_unless_it_belongs_in_the_message(evaluate, tmp_path):
    row = {"question": "0?", "context": "Text.", "answers": ["Paris"], "reply": said(0)}
    chat = row | {"question": [{"role": "user", "content": "Text. 0?"}]}

    def sent(*flags, rows=None):
        with mock(answer, CLAIMS_PROFILE) as server:
            assert not evaluate("detect", server.url, *flags, rows=rows, out=None).code
        return [(r["messages"][0]["content"], r.get("documents")) for r in server.requests]

    apart = ("0?", [{"text": "Text."}])
    assert sent("--samples=1", rows=[row]) == [apart] * 2
    assert sent(log_of(tmp_path, [row])) == [apart]
    assert sent(log_of(tmp_path, [chat])) == [("Text. 0?", None)]
    assert sent("--context-in-message", rows=[row]) == [("Text.\n\n0?", None)]


def test_an_answer_is_wrong_where_the_passage_has_none(evaluate, tmp_path):
    rows = [{"passage": f"{i} is in Paris.", "question": "Where?", "answers": []} for i in range(4)]
    rows[0]["answers"] = ["Paris"]

    def reply(request):
        i = int(request["documents"][0]["text"][0])
        text = "The passage does not say." if i == 3 else "In Paris."
        return judged(request, text, [0.1, 0.9, 0.5, 0][i], answerable=0.2 if i else 0.8)

    with mock(reply, CLAIMS_PROFILE) as server:
        run = evaluate("detect", server.url, rows=rows)
        again = evaluate("detect", server.url, f"--log={run.folder / 'results.csv'}", out="again")
    for each in (run, again):
        lacking = each.rows["guard_answer/documents_without_answer"]
        assert (lacking["fired_n"], lacking["wrong_removed_n"], lacking["wrong_removed"]) == (
            3,
            2,
            0.5,
        )
        assert each.rows["guard_answer/ordinary"]["fired_n"] == 0
        assert each.rows["documents_lack_answer"]["auroc"] == 1
    with (run.folder / "results.csv").open(encoding="utf-8-sig") as file:
        assert {row["context"] for row in csv.DictReader(file)} == {row["passage"] for row in rows}


def test_agreement_is_a_baseline_with_its_cost(evaluate):
    with mock(answer, CLAIMS_PROFILE) as server:
        run = evaluate("detect", server.url, "--samples", rows=ROWS[:10])
    row = run.rows["agreement"]
    assert (len(server.requests), row["auroc"]) == (60, 1)
    assert row["sampled_tokens"] == pytest.approx(5 * np.where(WRONG[:10], 2, 3).mean())
    assert run.rows["answer_risk"]["vs_agreement"] <= 0
    assert {r.get("seed") for r in server.requests if r["temperature"] == 1} == set(range(5))


@pytest.mark.parametrize(
    ("reply", "samples", "share"),
    [
        ("It was made by Ann Lee.", ["Ann Lee made it.", "It was made by Bo Lee."], 0.75),
        ("It came out in 1975.", ["It came out in 1980.", "1975"], 0.5),
        ("Oak.", ["It is oak.", "<think>Oak?</think>Elm."], 0.5),
    ],
)
def test_samples_agree_by_their_names_and_numbers(reply, samples, share):
    assert agreement("Who made it, and when?", reply, samples) == share


def test_a_claims_tokens_are_found_after_reasoning_and_inside_a_split_character():
    texts = ["<think>", "Zoë", "</think>", "By", " Zo", "", "ë", "."]
    tokens = [{"index": i, "token": text, "entropy": float(i)} for i, text in enumerate(texts)]
    claim = {"index": 0, "text": "Zoë", "start": 3, "end": 6, "risk": 0.5}
    reply = Reply(text="By Zoë.", token_scores=tokens, logprobs=[-1] * 8, claims=[claim])
    found = [
        scores.of_reply(each, CLAIMS_PROFILE)
        for each in (reply, reply.model_copy(update={"claims": []}))
    ]
    assert [(f["span_entropy"], f["span_surprise"]) for f in found] == [(6, 3), (7, 5)]


def test_a_real_servers_guard_stops_the_logged_replies_that_it_is_said_to(evaluate, real, tmp_path):
    texts = [f"It was {name}. He came in {1900 + i}." for i, name in enumerate(["Ann", "Bo"] * 6)]
    rows = [{"question": "Who?", "reply": text, "correct": i < 10} for i, text in enumerate(texts)]
    run = evaluate("detect", real, "--api-key=sesame", log_of(tmp_path, rows), "--false-alarms=30%")
    assert run.code == 0
    for result in run.results:
        assert None not in map(result["scores"].get, (*scores.MAIN, *scores.BASELINES[:3]))
        assert result["claims"][-1]["text"] == str(1900 + result["index"])
    cut = run.rows["claims"]["threshold"]
    guard = {"guard": {"on": "answer", "action": "flag", "max_risk": cut}}
    with Client(real, api_key="sesame") as client:
        fired = [client.claims("Who?", text, extra=guard).guard.triggered for text in texts[:10]]
    assert sum(fired) == pytest.approx(10 * run.rows["claims"]["false_alarms"], abs=1)
    assert 0 < sum(fired) <= 3


@pytest.mark.parametrize(
    ("basis", "served", "cut"),
    [("documents", {}, 0.3), ("memory", {}, 0.6), ("documents", {"max_risk": 0.8}, 0.8)],
)
def test_a_reply_is_held_to_the_threshold_of_its_basis(basis, served, cut):
    profile = CLAIMS_PROFILE | {"guard": {"on": "answer", **served}}
    profile["thresholds"] = {"claims": 0.6, "documents": 0.3}
    sentences = [{"start": 0, "end": 1, "risk": risk, "basis": basis} for risk in (0.7, 0.9)]
    guard = {"triggered": True, "action": "flag", "score": "claims", "value": 0.7, "threshold": 0.3}
    reply = Reply(text="a", sentences=sentences, guard=guard | {"basis": basis})
    found = scores.of_reply(reply, profile)
    assert (found["claims"], found["claims_threshold"]) == (0.9, cut)
