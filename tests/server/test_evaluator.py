"""`knowsteer eval` against vLLM. The client's own tests use the embedded engine."""

import json

import pytest

from knowsteer_server.cli import main
from support.setups import served_by

pytestmark = served_by("llama")


@pytest.fixture
def evaluate(served, tmp_path):
    def run(kind, *flags):
        questions, out = tmp_path / "questions.csv", tmp_path / "run"
        lines = [f"Who directed {name}?,{name},Nobody" for name in ("Jaws", "Alien", "Heat")]
        questions.write_text("\n".join(["question,entity,answers", *lines]))
        common = [f"--url={served.url}", f"--questions={questions}", f"--out={out}"]
        assert not main(["eval", kind, *common, "--max-tokens=4", *flags])
        rows = {row["name"]: row for row in json.loads((out / "summary.json").read_text())["rows"]}
        assert rows["run"]["failed"] == rows["run"]["waiting"] == 0
        return rows, [*map(json.loads, (out / "results.jsonl").read_bytes().splitlines())]

    return run


def test_refusal_stores_the_answers_that_the_server_gives(served, evaluate):
    _, results = evaluate("refusal")
    replies = {r["condition"]: r["reply"] for r in results if r["entity"] == "Jaws"}
    assert {"plain", "unknown", "known", "orthogonalized"} < replies.keys()
    messages = [{"role": "user", "content": "Who directed Jaws?"}]
    for name, items in {"plain": [], "unknown": [{"direction": "unknown"}]}.items():
        direct = served.chat(
            messages, max_tokens=4, extra={"steering": items, "entities": ["Jaws"]}
        )
        assert replies[name] == direct.choices[0].message.content


def test_detect_reads_every_score(evaluate):
    _, results = evaluate("detect")
    assert len(results) == 3
    for result in results:
        assert {"risk", "known", "unknown", "keen", "epistemic", "logprob"} <= set(result["scores"])
        assert None not in result["scores"].values()


def test_load_gets_the_solo_answers(evaluate):
    rows, _ = evaluate("load", "--requests=30", "--check=10")
    assert [rows["all"][key] for key in ("n", "checked", "differed")] == [30, 10, 0]
