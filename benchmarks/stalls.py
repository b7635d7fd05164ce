"""How long one very large request makes a running server's /health wait."""

import argparse
import json
import time
from concurrent.futures import ThreadPoolExecutor

import httpx

from benchmarks.waves import Body
from knowsteer_server.http.paths import CHAT, COMPLETIONS, KNOWLEDGE


def _cases(n_words: int) -> dict[str, tuple[str, Body]]:
    names = [f"N{index}" for index in range(64)]
    chat = [{"role": "user", "content": " ".join(names)}]
    empty, long = {"role": "user", "content": ""}, " ".join(["the"] * n_words)
    stops = [f"{index:04}" * 256 for index in range(64)]
    at_each = [{"random": i, "alpha": 1, "layers": "all", "at": "entity"} for i in range(16)]
    short = {"max_tokens": 1}
    return {
        "64 long stop strings": (COMPLETIONS, {"prompt": "a", "stop": stops, "n": 8}),
        "32 chats of 64 entities": (KNOWLEDGE, {"messages": [chat] * 32, "entities": names}),
        "16 items at 64 entities": (
            CHAT,
            {"messages": chat, "entities": names, "steering": at_each} | short,
        ),
        "100,000 messages": (CHAT, {"messages": [empty] * 100_000} | short),
        "10,000 messages": (CHAT, {"messages": [empty] * 10_000, "entities": "auto"} | short),
        "256 long checks": (KNOWLEDGE, {"prompt": [long] * 256}),
        "256 long prompts": (COMPLETIONS, {"prompt": [long] * 256, "scores": True} | short),
        "128 prompts, all scored": (
            COMPLETIONS,
            {"prompt": [long] * 128, "prompt_scores": True} | short,
        ),
        "a text of 30 MB": (COMPLETIONS, {"prompt": "the " * 7_500_000}),
        "3.9 million token ids": (COMPLETIONS, {"prompt": [5] * 3_900_000}),
        "249,000 empty prompts": (COMPLETIONS, {"prompt": [[]] * 249_000}),
    }


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.stalls", description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--words", type=int, default=1900, help="in a long prompt, which must fit")
    args = parser.parse_args()

    print("| Request | Status | Longest wait, in seconds |\n|---|---|---|")
    headers = {"content-type": "application/json"}
    with httpx.Client(base_url=args.url, timeout=None) as http, ThreadPoolExecutor() as pool:
        for name, (path, body) in _cases(args.words).items():
            sent = pool.submit(http.post, path, content=json.dumps(body), headers=headers)
            waits = [0.0]
            while not sent.done():
                waits.append(http.get("/health").raise_for_status().elapsed.total_seconds())
                time.sleep(0.02)
            print(f"| {name} | {sent.result().status_code} | {max(waits):.2f} |", flush=True)


if __name__ == "__main__":
    main()
