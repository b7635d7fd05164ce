"""The default model under vLLM in bfloat16, against the README and the float32 embedded engine."""

import argparse
import asyncio
import io
import re
import tempfile
from collections.abc import Sequence
from contextlib import redirect_stdout
from itertools import islice
from pathlib import Path
from typing import Any

import httpx
import numpy as np

from benchmarks.processes import started
from knowsteer_client.evaluation.questions import BUILT_IN, Questions
from knowsteer_common.refusal import REPLY_TOKENS, classify

# bfloat16 keeps 8 bits, so a few greedy replies part ways, and a score moves in its second decimal.
_REFUSAL_RATE, _MEAN_SCORE, _RARE_SCORE = 0.05, 0.01, 0.1
_OPENING = 60  # Characters of each line of the README's example that must stay the same.
_SCORES = ("known", "unknown", "epistemic")
_CONDITIONS = {"plain": [], "steered": [{"direction": "unknown"}]}
_NUMBER = r"\d\.\d\d"

Check = tuple[str, bool]  # What was found, and whether it is within the tolerance.


def _readme(url: str) -> Check:
    readme = (Path(__file__).parents[1] / "README.md").read_text()
    code, shown = re.findall(r"```python\n(.*?)```\s+```text\n(.*?)```", readme, re.DOTALL)[0]
    with redirect_stdout(io.StringIO()) as output:
        exec(code.replace("http://127.0.0.1:8000", url), {})
    texts = output.getvalue(), shown
    ours, its = ([line[:_OPENING] for line in re.sub(_NUMBER, "", t).splitlines()] for t in texts)
    if ours != its:
        return f"The README's example prints other words:\n{texts[0]}", False
    gap = np.ptp([[*map(float, re.findall(_NUMBER, text))] for text in texts], axis=0).max()
    return f"The README's example has its words, and scores within {gap:.2f}.", gap <= _RARE_SCORE


async def _ask(url: str, questions: Sequence[str], steering: Any) -> list[Any]:
    async def ask(question: str) -> Any:
        body = {
            "messages": [{"role": "user", "content": question}],
            "temperature": 0,
            "max_tokens": REPLY_TOKENS,
            "steering": steering,
            "prompt_scores": True,
        }
        return (await http.post("/v1/chat/completions", json=body)).raise_for_status().json()

    limits = httpx.Limits(max_connections=32)
    async with httpx.AsyncClient(base_url=url, timeout=None, limits=limits) as http:
        return await asyncio.gather(*map(ask, questions))


def _refusals(replies: Sequence[Any]) -> int:
    texts = (reply["choices"][0]["message"]["content"] for reply in replies)
    return sum(classify(text) == "knowledge_refusal" for text in texts)


def _scores(replies: Sequence[Any], name: str) -> np.ndarray:
    """The prompt's, since only there are both engines sure to have read the same tokens."""
    found = [reply["knowledge"] for reply in replies]
    entries = found if name == "risk" else [e for each in found for e in each["prompt_scores"]]
    return np.array([entry[name] for entry in entries if entry[name] is not None])


def compare(ours: Sequence[Any], reference: Sequence[Any]) -> list[Check]:
    counts, n = (_refusals(ours), _refusals(reference)), len(ours)
    close = abs(counts[0] - counts[1]) <= _REFUSAL_RATE * n
    checks = [(f"{counts[0]} refusals in {n}, against {counts[1]}.", close)]
    for name in (*_SCORES, "risk"):
        gaps = abs(_scores(ours, name) - _scores(reference, name))
        mean, rare = gaps.mean(), np.quantile(gaps, 0.99)
        found = f"{name} differs by {mean:.4f} on average, {rare:.4f} at p99 (n = {len(gaps)})."
        checks.append((found, mean <= _MEAN_SCORE and rare <= _RARE_SCORE))
    return checks


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.agreement", description=__doc__)
    parser.add_argument("--questions", type=Path, default=BUILT_IN, help="as for `knowsteer eval`")
    parser.add_argument("--count", type=int, default=100, help="the most questions to ask")
    parser.add_argument("--eager", action="store_true", help="start vLLM sooner, uncompiled")
    args = parser.parse_args()
    questions = [each.question for each in islice(Questions([args.questions]), args.count)]
    vllm = [
        *("serve", "--engine=vllm", "--dtype=bfloat16", "--max-model-len=1024"),
        *(f"--kv-cache-memory-bytes={2**29}", "--gpu-memory-utilization=0.05"),
        *(["--enforce-eager"] if args.eager else []),
    ]
    embedded = ["serve", "--engine=transformers", "--dtype=float32"]
    environment = {"VLLM_CPU_OMP_THREADS_BIND": "nobind"}
    with (
        tempfile.TemporaryDirectory(prefix="knowsteer-benchmark-") as folder,
        started("knowsteer_server", vllm, Path(folder, "vllm.log"), environment) as ours,
        started("knowsteer_server", embedded, Path(folder, "embedded.log"), {}) as reference,
    ):
        urls = ours.ready(), reference.ready()
        checks = [_readme(urls[0])]
        for condition, steering in _CONDITIONS.items():
            replies = [asyncio.run(_ask(url, questions, steering)) for url in urls]
            checks += [(f"{condition}: {found}", good) for found, good in compare(*replies)]
    print(
        f"Tolerances: {_REFUSAL_RATE} in the refusal rate. In a score, {_MEAN_SCORE} on average, "
        f"and {_RARE_SCORE} at p99 and in the README's example, whose lines must begin with the "
        f"same {_OPENING} characters."
    )
    for found, good in checks:
        print(f"- {'ok' if good else 'FAILED'}: {found}")
    raise SystemExit(not all(good for _, good in checks))


if __name__ == "__main__":
    main()
