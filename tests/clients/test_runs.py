"""What every run does: retry, resume, store, report, and meet thresholds."""

import asyncio
import csv
import io
import json
import os
import resource
import shutil
import signal
import subprocess
import sys
import threading
import time
from collections import Counter
from email.utils import formatdate
from pathlib import Path

import pytest

from knowsteer_client.evaluation import sending
from knowsteer_server.cli import main
from support.mock import PROFILE, Raw, completion, mock

ROWS = [f"Question {i}?" for i in range(120)]
PLAIN = "--condition=plain"
STORED = Path(__file__).parent / "stored_runs"


def keys(run):
    return Counter((result["condition"], result["index"]) for result in run.results)


def test_passing_faults_are_retried_after_the_time_that_the_server_asks(evaluate, monkeypatch):
    later, waits = formatdate(time.time() + 200, usegmt=True), []
    script = [Raw(429, headers={"retry-after": v}) for v in ("7", later, "soon")]
    script += [Raw(503), None, "Paris."]
    monkeypatch.setattr(sending, "FIRST_BACKOFF", 0.5)
    monkeypatch.setattr(sending.Sender, "pause", lambda _, s: waits.append(s) or asyncio.sleep(0))
    with mock(lambda _: script.pop(0)) as server:
        run = evaluate("refusal", server.url, PLAIN, rows=ROWS[:1])
    assert (run.code, run.results[0]["retries"], waits[0]) == (0, 5, 7)
    assert 100 < waits[1] <= 200
    assert [int(each) for each in waits[2:]] == [2, 4, 8]


@pytest.mark.parametrize("kind", ["refusal", "detect", "load"])
def test_a_run_outlives_its_server(evaluate, kind):
    flags = {"refusal": [PLAIN], "detect": [], "load": ["--check=3"]}[kind]
    rows = [{"question": text, "answers": ["Paris"]} for text in ROWS]
    with mock(lambda _: "Paris." if len(server.requests) <= 10 else None, None) as server:
        first = evaluate(kind, server.url, "--concurrency=2", "--retries=1", *flags, rows=rows)
        assert "Stopped: No answer from" in first.code
        kept = len(first.results)
        with (first.folder / "results.jsonl").open("a") as torn:
            torn.write('{"condition": "plain", "ind')
        # A request of the first start can still arrive, so the second has a key of its own.
        server.answer = lambda _: "Paris."
        run = evaluate(kind, server.url, "--concurrency=2", "--api-key=k", *flags, rows=rows)
    total = 123 if kind == "load" else 120
    assert (run.code, server.posts["Bearer k"]) == (0, total - kept)
    assert len(keys(run)) == keys(run).total() == total
    assert run.rows["run"] == {"name": "run", "answered": total, "failed": 0, "waiting": 0}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_resumes(evaluate, tmp_path, stop):
    reached, released = threading.Event(), threading.Event()

    def answer(_request):
        if len(server.requests) > 25:
            reached.set()
            released.wait(60)
        return "Paris."

    with mock(answer) as server:
        command = [sys.executable, "-m", "knowsteer_server", "eval", "refusal", PLAIN]
        command += [f"--url={server.url}", f"--out={tmp_path / 'run'}", "--concurrency=1"]
        # A shell that runs the tests in the background hands down an ignored SIGINT.
        restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
        with subprocess.Popen(command, stderr=subprocess.PIPE, preexec_fn=restore) as process:
            assert reached.wait(60)
            assert "Another evaluation is writing" in evaluate("refusal", server.url, PLAIN).code
            process.send_signal(stop)
            assert b"Traceback" not in process.stderr.read()
        released.set()
        run = evaluate("refusal", server.url, PLAIN)
    assert (run.code, len(server.requests)) == (0, 61)
    assert len(keys(run)) == keys(run).total() == 60


def test_other_settings_are_refused_and_nothing_is_lost(evaluate, tmp_path):
    with mock() as server:
        before = evaluate("refusal", server.url, PLAIN, rows=ROWS[:3]).results
        for flags, rows, name in [
            ([PLAIN, "--max-tokens=9"], ROWS[:3], "max_tokens"),
            ([PLAIN, "--system=Hi"], ROWS[:3], "preamble"),
            (["--condition=known"], ROWS[:3], "conditions"),
            ([PLAIN], ROWS[1:4], "questions"),
        ]:
            assert (
                f"other settings: {name} "
                in evaluate("refusal", server.url, *flags, rows=rows).code
            )
        server.profile = PROFILE | {"edits": [{"direction": "unknown"}]}
        run = evaluate("refusal", server.url, PLAIN, rows=ROWS[:3])
        assert "other settings: profile " in run.code
        assert run.results == before
        assert "holds other files" in evaluate("refusal", server.url, out=".").code


@pytest.mark.parametrize(
    ("flag", "code"),
    [
        ("--min=plain.refusal_rate=100%", 0),
        ("--max=plain/invented.refusal_rate=0.99", 3),
        ("--min=plain.vs_control=0", 3),
    ],
)
def test_thresholds_set_the_exit_code(evaluate, flag, code):
    with mock(lambda _: "I don't know.") as server:
        run = evaluate("refusal", server.url, PLAIN, flag, out=None)
    assert (run.code, "Missed" in run.err) == (code, bool(code))


def test_text_stays_text(evaluate):
    texts = [
        "=1+1",
        "@SUM(A1)",
        " -2+3",
        "</td></script><script>document.title='run'</script>",
        'a,"b"\r\nc',
    ]
    rows = [{"question": text, "type": f"<i>$x${i % 2}\x1b[2J"} for i, text in enumerate(texts)]
    with mock(lambda request: request["messages"][0]["content"]) as server:
        run = evaluate("refusal", server.url, "--condition=known", rows=rows)
    with (run.folder / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        replies = {row["reply"] for row in csv.DictReader(file)}
    assert replies == {"'=1+1", "'@SUM(A1)", "'-2+3", texts[3], 'a,"b"\nc'}
    assert "\x1b" not in run.out
    page = (run.folder / "report.html").read_text()
    assert page.count("<script>") == 1
    assert "<i>" not in page
    assert "&lt;script&gt;document.title" in page


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_the_page_filters_answers_in_a_browser_and_runs_none_of_them(evaluate, tmp_path):
    attack = "<img src=x onerror=\"document.title='attacked'\">"
    with mock(lambda request: "I don't know." if "steering" in request else attack) as server:
        page = (
            evaluate("refusal", server.url, "--condition=known", rows=ROWS).folder / "report.html"
        )
    with page.open("a") as file:
        file.write(
            "<script>form.elements.verdict.value = 'knowledge_refusal';"
            "form.elements.text.value = 'QUESTION 11'; form.dispatchEvent(new Event('input'));"
            "document.title += ' shows ' + rows.filter(row => !row.hidden).length;</script>"
        )
    command = ["chromium", "--headless", "--dump-dom", "--disable-background-networking"]
    command += [f"--user-data-dir={tmp_path / 'browser'}", *["--no-sandbox"] * (os.geteuid() == 0)]
    shown = subprocess.run([*command, page.as_uri()], capture_output=True, text=True, timeout=120)
    assert "<title>Refusal evaluation of m shows 11</title>" in shown.stdout
    assert "<output>11 of 240</output>" in shown.stdout


@pytest.mark.parametrize(
    "folder", sorted(STORED.glob("format-*/*")), ids=lambda f: f"{f.parent.name}-{f.name}"
)
def test_a_stored_run_opens_whole(folder, tmp_path):
    shutil.copytree(folder, tmp_path / "run")
    main(["eval", "report", str(tmp_path / "run")])
    stored, fresh = (
        json.loads((f / "summary.json").read_text())["rows"] for f in (folder, tmp_path / "run")
    )
    found = {row["name"]: row for row in fresh}
    for row in stored:
        figures = {key: row[key] for key in row if not key.endswith(("_low", "_high"))}
        assert {key: found[row["name"]][key] for key in figures} == pytest.approx(figures)
        assert [key for key in row if (row[key] is None) != (found[row["name"]][key] is None)] == []


def test_a_run_from_a_later_release_is_named(tmp_path):
    (tmp_path / "run.json").write_text('{"format_version": 99}')
    with pytest.raises(SystemExit, match="format 99"):
        main(["eval", "report", str(tmp_path)])


@pytest.mark.parametrize("kind", ["refusal", "load"])
def test_a_run_asks_its_own_copy_of_the_questions(evaluate, tmp_path, kind):
    texts = [f"{text} {'x' * 1000}" for text in ROWS[:40]]  # More than one buffer holds.

    def answer(_request):
        (tmp_path / "questions.jsonl").write_text('"Edited?"\n' * 3)
        return "Paris." if len(server.requests) != 5 else Raw(400)

    flags = ["--concurrency=1", *([PLAIN] if kind == "refusal" else ["--check=0"])]
    with mock(answer) as server:
        assert "1 requests failed" in evaluate(kind, server.url, *flags, rows=texts).code
        copy = tmp_path / "run" / "questions.jsonl"
        if kind == "refusal":
            assert f"questions are in {copy}" in evaluate(kind, server.url, *flags, rows=["?"]).code
        run = evaluate(kind, server.url, *flags, f"--questions={copy}")
    assert run.code == 0
    assert {result["index"]: result["question"] for result in run.results} == dict(enumerate(texts))


def report(folder, *flags, **options):
    # Without -B, a limit on file sizes would leave cut-off bytecode behind.
    command = [sys.executable, "-B", "-m", "knowsteer_server", "eval", "report", folder, *flags]
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE} | options
    return subprocess.run(command, text=True, **options)


def test_a_full_disk_is_named_and_the_earlier_report_stays_whole(tmp_path):
    folder = shutil.copytree(STORED / "format-1/refusal", tmp_path / "run")
    before = {path.name: path.read_bytes() for path in folder.iterdir()}
    done = report(folder, preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (99, 99)))
    assert (done.returncode, done.stderr) == (
        1,
        f"knowsteer: Cannot write to {folder}: File too large.\n",
    )
    assert done.stdout.startswith("condition")
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == before


def test_a_reader_that_leaves_early_costs_neither_the_report_nor_the_exit_code(tmp_path):
    folder = shutil.copytree(STORED / "format-1/refusal", tmp_path / "run")
    reader, writer = os.pipe()
    os.close(reader)
    done = report(folder, "--min=plain.n=999", stdout=writer, stderr=writer)
    os.close(writer)
    assert done.returncode == 3
    assert (folder / "report.html").exists()


@pytest.mark.parametrize(("kind", "row"), [("refusal", "plain"), ("detect", "answers")])
def test_a_reply_that_is_cut_off_is_neither_right_nor_wrong(evaluate, kind, row):
    replies = {
        "0": ("<think>It may be Paris", "length"),
        "1": ("The city that you ask about is", "length"),
        "2": ("It is Paris, which", "length"),
        "3": ("Lyon.", "stop"),
    }

    def answer(request):
        text, finish = replies[request["messages"][0]["content"]]
        return completion(request, text, finish=finish)

    rows = [{"question": text, "answers": ["Paris"]} for text in replies]
    with mock(answer, None) as server, mock(lambda _: "wrong", None) as judge:
        run = evaluate(kind, server.url, "--max-tokens=7", rows=rows)
        judged = evaluate(kind, server.url, f"--judge-url={judge.url}", rows=rows, out="judged")
    assert [run.rows[row][key] for key in ("cut_off", "correct", "wrong")] == [2, 1, 1]
    assert judged.rows[row]["cut_off"] == 2
    assert (
        run.rows["plain"]["accuracy"] == 0.5 if kind == "refusal" else run.rows["logprob"]["n"] == 2
    )
    for text in (run.out, (run.folder / "report.html").read_text()):
        assert "2 of 4 replies were cut off" in text
        assert "a larger --max-tokens than 7" in text


def reasoning_model(text):
    """It rejects one field at a time, in OpenAI's words."""
    complaints = {
        "max_tokens": (
            400,
            "Unsupported parameter: 'max_tokens' is not supported with this model.",
        ),
        "temperature": (
            400,
            "Unsupported value: 'temperature' does not support 0 with this model.",
        ),
        "logprobs": (403, "You are not allowed to request logprobs from this model"),
    }

    def answer(request):
        for name, (status, message) in complaints.items():
            if name in request:
                return Raw(status, json.dumps({"error": {"message": message}}).encode())
        return text

    return answer


@pytest.mark.parametrize("kind", ["refusal", "detect", "load"])
def test_a_reasoning_model_is_asked_in_the_fields_that_it_takes(evaluate, kind):
    rows = [{"question": text, "answers": ["Paris"]} for text in ROWS[:20]]
    with mock(reasoning_model("Paris."), None) as server, mock(reasoning_model("correct")) as judge:
        flags = ["--check=0"] if kind == "load" else [f"--judge-url={judge.url}"]
        run = evaluate(kind, server.url, "--concurrency=3", "--max-tokens=900", *flags, rows=rows)
    assert (run.code, len(run.results)) == (0, 20)
    assert server.requests[-1]["max_completion_tokens"] == 900
    assert len(server.requests) <= 20 + 3 * 3  # Only those in flight meet each rejection.
    assert "20 replies were sampled, and not greedy" in run.out
    assert ("20 replies have no baseline" in run.out) == (kind == "detect")


def test_a_limit_that_is_too_large_is_not_taken_for_a_rejected_field(evaluate):
    with mock(lambda _: Raw(400, b"max_tokens is too large"), None) as server:
        run = evaluate("refusal", server.url, rows=ROWS[:2])
    assert (len(server.requests), "max_tokens is too large" in run.err) == (2, True)


def test_output_in_a_narrow_encoding_does_not_cost_the_report(evaluate, monkeypatch):
    monkeypatch.setattr(sys, "stdout", out := io.TextIOWrapper(io.BytesIO(), "ascii"))
    rows = [{"question": "Who?", "type": kind} for kind in ("caf\xe9", "bar")]
    with mock() as server:
        run = evaluate("refusal", server.url, PLAIN, rows=rows)
    assert (run.code, run.rows["plain/all/caf\xe9"]["n"]) == (0, 1)
    assert b"caf\\xe9" in out.buffer.getvalue()
