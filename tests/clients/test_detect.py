"""`knowsteer eval detect`."""

import json

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from support.mock import PROFILE, Raw, completion, mock

RNG = np.random.default_rng(0)
RISK = RNG.random(300).round(6)
WRONG = RNG.random(300) < RISK
LOGPROB = -RNG.random(300)
ROWS = [{"question": f"Where is {i}?", "entity": str(i), "answers": ["Paris"]} for i in range(301)]


def answer(request):
    i = int(request["messages"][0]["content"][9:-1])
    if i == 300:
        return "I don't know." if "scores" not in request else completion(request, "I don't know.")
    knowledge = {"risk": RISK[i], "entities": [{"text": "x", "known": 1 - RISK[i]}]}
    tokens = [{"index": 0, "token": "a", "epistemic": e} for e in (0, float(WRONG[i]), None)]
    text = "Lyon." if WRONG[i] else "Paris."
    return completion(
        request, text, message={"token_scores": tokens}, logprob=LOGPROB[i], knowledge=knowledge
    )


def test_each_score_is_measured_beside_the_baseline(evaluate):
    with mock(answer) as server:
        run = evaluate("detect", server.url, "--false-alarms=5%", "--min=risk.auroc=0.7", rows=ROWS)
    rows, truth = run.rows, roc_auc_score(WRONG, RISK)
    risk, baseline = rows["risk"], roc_auc_score(WRONG, -LOGPROB)
    assert run.code == 0
    assert (risk["n"], rows["answers"]["knowledge_refusal"]) == (300, 1)
    assert [
        rows[name]["auroc"] for name in ("risk", "known", "epistemic", "logprob")
    ] == pytest.approx([truth, truth, 1, baseline], abs=1e-3)
    assert risk["vs_logprob_low"] < truth - baseline < risk["vs_logprob_high"]
    assert risk["calibration_error"] < 0.08 < rows["logprob"]["calibration_error"]
    assert risk["accuracy_at_50"] == pytest.approx(1 - WRONG[RISK.argsort()[:150]].mean())

    assert f"max_risk = {risk['threshold']}:" in run.out
    assert 0.035 < (RISK[~WRONG] > risk["threshold"]).mean() == risk["false_alarms"] <= 0.05
    assert risk["caught"] == (RISK[WRONG] > risk["threshold"]).mean()


def test_another_server_gets_the_baseline_alone(evaluate):
    with mock(answer, profile=None) as server:
        run = evaluate("detect", server.url, rows=ROWS[:30])
    assert list(run.rows) == ["logprob", "answers", "run"]
    assert "no `risk` score" in run.out


def test_questions_need_answers(evaluate):
    with mock() as server:
        assert "No question has `answers`" in evaluate("detect", server.url, rows=["Who?"]).code


def test_every_readout_of_a_real_server_is_read(evaluate, real):
    run = evaluate("detect", real, "--api-key=sesame", "--max-tokens=5", rows=ROWS[:6])
    assert run.code == 0
    for result in run.results:
        assert {"risk", "known", "unknown", "keen", "epistemic", "entropy", "logprob"} <= result[
            "scores"
        ].keys()
        assert None not in result["scores"].values()
    assert "needs at least 30 right answers" in run.out


def test_the_guard_is_reported_at_the_servers_threshold_and_only_flags(evaluate):
    guarded = PROFILE | {"guard": {"action": "abstain", "max_risk": 0.6}, "thresholds": {"risk": 1}}

    def flagged(request):
        assert request["guard"] == {"action": "flag"}
        body = json.loads(answer(request).body)
        report = {"triggered": False, "action": "flag", "score": "risk", "value": 0}
        report |= {"threshold": 1, "entity": None}
        return Raw(200, json.dumps(body | {"guard": report}).encode())

    with mock(flagged, guarded) as server:
        rows = evaluate("detect", server.url, rows=ROWS[:300]).rows
    ours = rows["guard/question"]
    assert ours["wrong_removed"] == (RISK[WRONG] > 0.6).mean()
    assert ours["right_kept"] == (RISK[~WRONG] <= 0.6).mean()
    floor = np.sort(LOGPROB[~WRONG])[(RISK[~WRONG] > 0.6).sum()]
    assert ours["baseline_removed"] == (LOGPROB[WRONG] < floor).mean()


def test_situations_are_made_from_the_questions_and_counted_apart(evaluate, real):
    rows = [{"question": f"Where is {n}?", "entity": n, "answers": [n * 2]} for n in ("Ab", "Cd")]
    history = [{"role": "user", "content": "Ef"}, {"role": "assistant", "content": "Yes?"}]
    rows.append({"question": "Where?", "entity": "Ef", "answers": ["x"], "history": history})
    run = evaluate("detect", real, "--api-key=sesame", "--max-tokens=1", "--situations", rows=rows)
    counts = {name[6:]: row["fired_n"] for name, row in run.rows.items() if name[:6] == "guard/"}
    assert counts == {
        "question": 2,
        "follow_up": 3,
        "documents_with_answer": 2,
        "documents_without_answer": 1,
        "ordinary": 62,
    }
    assert (run.code, run.rows["answers"]["n"]) == (0, 3)
