"""`knowsteer eval load` against a mock that answers at once: its rate and its peak memory."""

import argparse
import asyncio
import json
import re
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

import psutil

_WORDS = 8


def _response(body: bytes) -> bytes:
    return b"HTTP/1.1 200 OK\r\ncontent-length: %d\r\n\r\n%s" % (len(body), body)


def _stream() -> bytes:
    deltas = [{"role": "assistant"}, *[{"content": " word"}] * _WORDS]
    chunks: list[object] = [{"choices": [{"delta": delta}]} for delta in deltas]
    chunks.append({"choices": [{"delta": {}, "finish_reason": "stop"}]})
    chunks.append({"choices": [], "usage": {"completion_tokens": _WORDS}})
    return _response("".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks).encode())


async def _mock(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    stream, listing = _stream(), _response(b'{"data": [{"id": "mock"}]}')
    with suppress(asyncio.IncompleteReadError, ConnectionError):
        while head := await reader.readuntil(b"\r\n\r\n"):
            length = re.search(rb"(?i)content-length: (\d+)", head)
            await reader.readexactly(int(length[1]) if length else 0)
            writer.write(stream if length else listing)
    writer.close()


async def _measure(count: int, flags: list[str], folder: Path) -> str:
    with (questions := folder / "questions.jsonl").open("w") as file:
        file.writelines(f'{{"question": "Who directed film {i}?"}}\n' for i in range(count))
    async with await asyncio.start_server(_mock, "127.0.0.1", 0, backlog=1024) as server:
        url = f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        command = [sys.executable, "-m", "knowsteer_server", "eval", "load", f"--url={url}"]
        command += [f"--questions={questions}", f"--out={folder / 'run'}", *flags]
        client = psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        client.cpu_affinity(client.cpu_affinity()[-1:])
        start, sending, peak = time.perf_counter(), 0, 0
        while client.poll() is None:
            with suppress(psutil.Error):
                peak = max(peak, client.memory_info().rss)
                sending = peak if client.net_connections() else sending
            await asyncio.sleep(1)
    row = json.loads((folder / "run" / "summary.json").read_text())["rows"][0]
    return (
        f"{row['n']:,} questions, {' '.join(flags)}: {row['requests_per_s']:.0f} requests/s, "
        f"{row['errors']} errors, first token p99 {row['ttft_p99_ms']:.1f} ms, "
        f"{sending / 1e6:.0f} MB while sending, {peak / 1e6:.0f} MB at most, "
        f"{time.perf_counter() - start:.0f} s in all"
    )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.evaluator", description=__doc__)
    parser.add_argument("--questions", type=int, default=100_000)
    most = parser.parse_args().questions
    closed = ["--concurrency=32"]
    for count, flags in ((most // 10, ["--rate=500"]), (most // 10, closed), (most, closed)):
        with tempfile.TemporaryDirectory() as folder:
            print(asyncio.run(_measure(count, flags, Path(folder))), flush=True)


if __name__ == "__main__":
    main()
