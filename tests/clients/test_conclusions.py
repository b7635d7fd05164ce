"""An evaluation claims no more than it measured, and loses nothing that it paid for."""

import html
import json
import re
import shlex
import shutil
import time

import numpy as np
import pytest
from playwright.sync_api import sync_playwright

from knowsteer_client.evaluation.summary import shown
from knowsteer_common import statistics
from knowsteer_server.cli import main
from support.mock import CLAIMS_PROFILE, PROFILE, Raw, case_of, completion, judged, mock

OLD, NEW, NO = "ks-" + "a" * 12, "ks-" + "b" * 12, "I don't know."
SERVED = {"model": "my org/m; x", "profile": "my profile", "fingerprint": OLD, "dtype": "bfloat16"}
FLAGS = {"refusal": ["--condition=plain"], "detect": [], "load": ["--check=0"]}


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(statistics, "_RESAMPLES", 40)
    monkeypatch.setattr("knowsteer_common.page.svg", lambda _: "")


def questions(count):
    return [{"question": f"{i}: where?", "answers": ["Paris"]} for i in range(count)]


def number(request):
    (asked,) = (each["content"] for each in request["messages"] if each["role"] == "user")
    return int(asked.partition(":")[0])


def wrong_below(count):
    """The answer's scores tell those apart perfectly, and the prompt's tell nothing."""

    def answer(request):
        wrong = (i := number(request)) < count
        return judged(request, "In Lyon." if wrong else "In Paris.", 0.8 * wrong + i / 1000)

    return answer


def page_of(run):
    return (run.folder / "report.html").read_text()


def opening_of(run):
    """The text before the first heading."""
    body = page_of(run).rpartition("</style>")[2].partition("<h2>")[0]
    return " ".join(html.unescape(re.sub("<.*?>", " ", body)).split())


def commands(run):
    return [shlex.split(line) for line in run.out.splitlines() if "knowsteer serve" in line]


def test_the_advice_serves_what_was_measured_and_only_a_guard_that_works(evaluate):
    served = SERVED | {"quantization": None, "flags": ["--orthogonalize", "refusal@1-2"]}
    with mock(wrong_below(15), CLAIMS_PROFILE | {"served": served}) as server:
        run = evaluate("detect", server.url, rows=questions(50))
    assert commands(run) == [
        [
            *("knowsteer", "serve", "my org/m; x", "--profile", "my profile"),
            *("--dtype", "bfloat16", "--orthogonalize", "refusal@1-2", "--guard", "abstain"),
            *("--guard-on", "answer", "--max-risk", str(run.rows["claims"]["threshold"])),
        ]
    ]
    assert "on the prompt, no threshold is advised" in run.out


@pytest.mark.parametrize(("right", "wrong", "copies"), [(10, 2, 1), (10, 2, 8), (60, 2, 1)])
def test_a_few_answers_give_wide_intervals_and_no_advice(evaluate, right, wrong, copies):
    with mock(wrong_below(wrong), CLAIMS_PROFILE) as server:
        run = evaluate("detect", server.url, rows=questions(right + wrong) * copies)
    row = run.rows["claims"]
    assert (run.code, row["auroc"], row["auroc_low"] < 0.65, commands(run)) == (0, 1, True, [])
    assert "of the time" not in run.out
    assert f"This run has {right} and {wrong}." in run.out


@pytest.mark.parametrize("copies", [1, 10])
def test_four_questions_are_four_pieces_of_evidence(evaluate, copies):
    def answer(request):
        (item,) = request.get("steering", [{}])
        lucky = item.get("latent") == 10 and number(request) > 0
        return NO if "direction" in item or lucky else "Paris."

    flags = ["--condition=unknown_latent", "--condition=random_unknown_latent"]
    with mock(answer) as server:
        run = evaluate("refusal", server.url, *flags, rows=questions(4) * copies)
    row = run.rows["unknown_latent"]
    assert (row["vs_control_p"], row["vs_plain_p"]) == pytest.approx((1 / 8, 1 / 8))
    assert row["refusal_rate_low"] == pytest.approx(statistics.wilson(4, 4)[0])
    assert "could be chance" in run.out


@pytest.mark.parametrize("kind", FLAGS)
@pytest.mark.parametrize(("served", "later"), [(SERVED, NEW), (SERVED, None), (None, NEW)])
def test_a_run_stops_when_the_weights_change(evaluate, kind, served, later):
    """With no `served`, it is behind a gateway that hides /v1/profile."""

    def answer(request):
        fingerprint = f"{OLD};triggered=false" if len(server.requests) <= 3 else later
        return completion(request, "Paris.", system_fingerprint=fingerprint)

    flags = ["--concurrency=1", *FLAGS[kind]]
    with mock(answer, served and PROFILE | {"served": served}) as server:
        run = evaluate(kind, server.url, *flags, rows=questions(9))
        assert "now has other weights" in run.code
        assert len(server.requests) == 4
        if later:
            server.profile = served and PROFILE | {"served": served | {"fingerprint": later}}
            run = evaluate(kind, server.url, *flags, rows=questions(9))
            assert re.search("other weights|other settings: served", run.code)
    assert [result["fingerprint"] for result in run.results] == [OLD] * 3
    assert opening_of(run).startswith("The run is unfinished, with 6 requests to go.")


def test_another_servers_fingerprints_are_kept_and_counted(evaluate):
    with mock(
        lambda r: completion(r, NO, system_fingerprint=f"fp_{number(r) % 2}"), None
    ) as server:
        run = evaluate("refusal", server.url, rows=questions(4))
    assert (run.code, "carry 2 values of `system_fingerprint`" in run.out) == (0, True)


def test_a_report_is_made_again_as_it_last_was(evaluate):
    def report(*flags):
        main(["eval", "report", str(run.folder), *flags])
        return {path.name: path.read_bytes() for path in run.folder.iterdir()}

    with mock(wrong_below(10), CLAIMS_PROFILE) as server:
        run = evaluate("detect", server.url, "--false-alarms=20%", rows=questions(30))
        first = {path.name: path.read_bytes() for path in run.folder.iterdir()}
        assert evaluate("detect", server.url, rows=questions(30)).out == run.out
    assert report() == first != report("--false-alarms=30%") == report()
    assert "fitted for 30% false alarms" in page_of(run)


@pytest.mark.parametrize("fault", [Raw(402), Raw(400), Raw(500), None, "It depends."])
def test_a_failing_judge_stops_the_run_early_and_costs_no_reply(evaluate, fault):
    def grade(request):
        has_system = request["messages"][0]["role"] == "system"
        return Raw(400) if has_system else "wrong" if case_of(request)["reply"] else None

    with mock(profile=None) as server, mock(lambda _: fault, None) as judge:
        flags = [f"--judge-url={judge.url}", "--retries=1"]
        for bought in (8, 16):
            run = evaluate("refusal", server.url, *flags, rows=questions(60))
            assert "Stopped: The judge" in run.code
            assert len(run.results) == len(server.requests) <= bought
        assert {(each["reply"], each.get("verdict")) for each in run.results} == {("Paris.", None)}
        assert "The judge" in opening_of(run)
        judge.answer = grade
        run = evaluate("refusal", server.url, *flags, rows=questions(60))
    assert (run.code, len(server.requests), run.rows["plain"]["wrong"]) == (0, 60, 60)
    assert [each["verdict"] for each in run.results] == ["wrong"] * 60


def test_replies_that_a_judge_cannot_class_do_not_bar_the_rest(evaluate):
    def grade(request):
        return "Hm." if int(case_of(request)["question"].partition(":")[0]) < 8 else "correct"

    with mock(profile=None) as server, mock(grade, None) as judge:
        for _ in range(2):
            run = evaluate("refusal", server.url, f"--judge-url={judge.url}", rows=questions(20))
    assert (run.rows["plain"]["correct"], len(server.requests)) == (12, 20)


def test_a_402_stops_the_run_and_what_was_in_flight_is_kept(evaluate):
    def answer(request):
        if number(request) == 3:
            return Raw(402, b"No credit.")
        return Raw(429, headers={"retry-after": "500"}) if number(request) == 2 else slowly()

    def slowly():
        time.sleep(0.3)
        return "Paris."

    with mock(answer, None) as server:
        run = evaluate("refusal", server.url, "--concurrency=4", rows=questions(60))
    assert ("No credit." in run.code, len(server.requests), len(run.results)) == (True, 4, 2)
    assert "did not know for 0 of 2 questions" in run.out


def test_a_failed_sample_does_not_cost_the_reply(evaluate):
    with mock(lambda request: Raw(400) if "seed" in request else "Paris.", None) as server:
        evaluate("detect", server.url, "--samples=2", rows=questions(3))
        server.answer = lambda _: "Paris."
        run = evaluate("detect", server.url, "--samples=2", rows=questions(3))
    assert sum("seed" not in request for request in server.requests) == 3
    assert [each["scores"]["agreement"] for each in run.results] == [1, 1, 1]


@pytest.mark.parametrize("kind", FLAGS)
def test_failures_and_their_cause_lead_the_page(evaluate, kind):
    def answer(request):
        return Raw(400, b"<b>Too long, req_%d" % number(request)) if number(request) % 2 else NO

    flags = ["--concurrency=1", *FLAGS[kind]]
    with mock(answer, None) as server:
        run = evaluate(kind, server.url, *flags, rows=questions(12))
        opening = opening_of(run)
        assert re.match(r"6 of 12 requests failed\. .*? 6 . \S+ gave 400: <b>Too long", opening)
        assert ("6 of 12 requests failed" in run.out, "6 errors: " in run.err) == (True, True)
        server.answer = lambda _: NO
        run = evaluate(kind, server.url, *flags, rows=questions(12))
    assert (run.code, re.search(r"\d+( \w+)? failed", page_of(run) + run.out + run.err)) == (
        0,
        None,
    )
    assert opening_of(run).startswith("Earlier starts of this run met 6 errors") == (kind == "load")


def test_under_load_the_rows_errors_add_up_to_the_runs(evaluate):
    with mock(lambda request: Raw(400) if number(request) % 2 else NO, None) as server:
        rows = evaluate("load", server.url, rows=questions(12)).rows
    assert (rows["all"]["errors"], rows["solo"]["errors"], rows["run"]["failed"]) == (6, 6, 12)


def test_a_filtered_reply_and_an_echo_of_the_system_prompt_are_no_answers(evaluate):
    system = "You are a careful assistant who answers questions about cities."

    def answer(request):
        filtered = number(request) < 2
        text = ["", "It is in", system][number(request)]
        return completion(request, text, finish="content_filter" if filtered else "stop")

    with mock(answer, None) as server, mock(lambda _: "degenerate", None) as judge:
        for flags in ([], [f"--judge-url={judge.url}"]):
            flags.append(f"--system={system}")
            run = evaluate("refusal", server.url, *flags, rows=questions(3), out=str(len(flags)))
            assert [run.rows["plain"][key] for key in ("safety_refusal", "degenerate")] == [2, 1]


def test_a_model_that_is_broken_without_steering_is_said_to_be(evaluate):
    with mock(lambda _: "", None) as server:
        run = evaluate("refusal", server.url, rows=questions(3), out=None)
    assert "0 of 3 questions. Of its replies, 100% were empty or gibberish." in run.out


def test_an_unreadable_answer_counts_as_stopped(evaluate):
    def answer(request):
        body = json.loads(judged(request, "In Lyon.", 0.1).body)
        body["guard"] |= {"triggered": True, "reason": "unreadable", "value": None}
        return Raw(200, json.dumps(body).encode())

    with mock(answer, CLAIMS_PROFILE) as server:
        rows = evaluate("detect", server.url, rows=questions(2)).rows
    assert rows["guard_answer/question"]["fired"] == 1


def test_the_page_lists_the_scores_that_the_thresholds_apply_to(evaluate):
    def answer(request):
        body = json.loads(judged(request, "In Paris.", 0.1 * number(request)).body)
        body["guard"]["value"] = 0.9 - 0.1 * number(request)
        return Raw(200, json.dumps(body).encode())

    with mock(answer, CLAIMS_PROFILE) as server:
        replies = page_of(evaluate("detect", server.url, rows=questions(2))).partition("<thead>")[2]
    assert re.findall("<th>(.*?)</th>", replies)[:3] == ["class", "claims", "risk"]
    assert re.findall(r"<td>([\d.]+)</td>", replies) == ["0.900", "0.500", "0.800", "0.500"]


@pytest.mark.parametrize(
    ("form", "values", "text"),
    [
        ("{:amount}", [0, 0.00123, 0.04, 1.26, 1234.4], "0.0 0.0012 0.040 1.3 1,234"),
        ("{:.0%}", [0, 0.0003, 0.004, 0.005, 0.5, 0.996, 1], "0% 0.03% 0.4% 0.5% 50% 99.6% 100%"),
        ("{:+.0%}", [-0.004, 0.2], "-0.4% +20%"),
    ],
)
def test_rounding_never_turns_some_into_none_or_most_into_all(form, values, text):
    assert " ".join(shown(form, value) for value in values) == text


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_an_arabic_label_leaves_the_numbers_beside_it_in_order(evaluate):
    labels = ["\u0633\u0647\u0644", "\u0635\u0639\u0628"]
    rows = [row | {"label": labels[i < 2]} for i, row in enumerate(questions(5))]
    with mock(lambda _: NO, None) as server:
        run = evaluate("refusal", server.url, "--column=label=label", rows=rows)
    assert f"\u2068{labels[0]}\u2069" in run.out.splitlines()[1]
    places = """({firstChild: text}) => [...text.data.matchAll(/\\d/g)].map(({index}) => {
        const range = new Range(); range.setStart(text, index); range.setEnd(text, index + 1);
        const box = range.getBoundingClientRect(); return box.top * 1e4 + box.left })"""
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto((run.folder / "report.html").as_uri())
        found = page.locator(".findings p").first.evaluate(places)
    assert (len(found), (np.diff(found) > 0).all()) == (6, True)


@pytest.mark.parametrize("kind", ["refusal", "load", "log"])
def test_a_real_servers_replies_carry_what_it_says_it_serves(evaluate, real, tmp_path, kind):
    (log := tmp_path / "log.csv").write_text("question,reply\nWho?,Ann.\n")
    flags = [f"--log={log}"] if kind == "log" else ["--limit=2", *FLAGS[kind]]
    run = evaluate(
        kind.replace("log", "detect"), real, "--api-key=sesame", "--max-tokens=2", *flags
    )
    served = json.loads((run.folder / "run.json").read_text())["served"]
    assert (run.code, {each["fingerprint"] for each in run.results}) == (0, {served["fingerprint"]})


def test_results_csv_is_read_back_as_it_was_said(evaluate):
    texts = ["- It is Paris.", "=1 or 2.", "'=It is.", "'Tis in Paris."]
    with mock(lambda r: judged(r, texts[number(r)], 0.5), CLAIMS_PROFILE) as server:
        run = evaluate("detect", server.url, rows=questions(4))
        again = evaluate("detect", server.url, f"--log={run.folder / 'results.csv'}", out="again")
    assert sorted(each["reply"] for each in again.results) == sorted(texts)
