"""Server processes on loopback."""

import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import httpx

STOCK = "vllm.entrypoints.launchers.api_server.entry"  # What `vllm serve` runs.


def free_port() -> int:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return int(listener.getsockname()[1])


def wait_for(url: str, alive: Callable[[], bool], explain: Callable[[], str]) -> str:
    deadline = time.monotonic() + 1800
    with httpx.Client() as http:
        while alive() and time.monotonic() < deadline:
            with suppress(httpx.TransportError):
                if http.get(f"{url}/health").status_code == 200:
                    return url
            time.sleep(0.2)
    raise RuntimeError(f"The server did not start.\n{explain()}")


@dataclass(frozen=True)
class Server:
    process: "subprocess.Popen[bytes]"
    url: str
    log: Path

    def ready(self) -> str:
        return wait_for(
            self.url, lambda: self.process.poll() is None, lambda: self.log.read_text()[-8000:]
        )


@contextmanager
def started(
    module: str, arguments: Sequence[object], log: Path, environment: Mapping[str, str]
) -> Iterator[Server]:
    """Run `python -m MODULE` on a free port. It does not wait, so several can start at once."""
    port = free_port()
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", module, *map(str, arguments), f"--port={port}"],
            stdout=output,
            stderr=output,
            env={**os.environ, "VLLM_NO_USAGE_STATS": "1", "TRITON_INTERPRET": "0", **environment},
            start_new_session=True,
        )
    try:
        yield Server(process, f"http://127.0.0.1:{port}", log)
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()
