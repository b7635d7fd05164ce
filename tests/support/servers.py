"""Real servers on loopback: the embedded engine in a thread, or any engine as a command."""

import os
import signal
import socket
import subprocess
import sys
import threading
import time
from contextlib import contextmanager, suppress

import httpx
import uvicorn

from knowsteer_server.engines.transformers.launch import load_app
from knowsteer_server.settings import Settings


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def _wait_for(url, alive, explain, seconds):
    deadline = time.monotonic() + seconds
    while alive() and time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if httpx.get(f"{url}/health").status_code == 200:
                return
        time.sleep(0.2)
    raise RuntimeError(f"The server did not start.\n{explain()}")


@contextmanager
def in_thread(model, *, flags=(), **settings):
    defaults = {
        "profile": None,
        "saes": {},
        "orthogonalize": [],
        "as_published": False,
        "api_keys": [],
    }
    port = free_port()
    settings = Settings(
        str(model), host="127.0.0.1", port=port, engine_flags=list(flags), **defaults | settings
    )
    server = uvicorn.Server(uvicorn.Config(load_app(settings), port=port, log_level="warning"))
    thread = threading.Thread(target=server.run, daemon=True)
    thread.start()
    try:
        _wait_for(f"http://127.0.0.1:{port}", thread.is_alive, str, 60)
        yield f"http://127.0.0.1:{port}"
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def as_command(arguments, log, environment=None, module="knowsteer_server"):
    port = free_port()
    command = [
        sys.executable,
        "-m",
        module,
        "serve",
        *map(str, arguments),
        f"--port={port}",
    ]
    environment = os.environ | {"VLLM_NO_USAGE_STATS": "1"} | (environment or {})
    with log.open("w") as output:
        process = subprocess.Popen(
            command, stdout=output, stderr=output, env=environment, start_new_session=True
        )
    try:
        url = f"http://127.0.0.1:{port}"
        _wait_for(url, lambda: process.poll() is None, lambda: log.read_text()[-8000:], 1200)
        yield url
    finally:
        process.terminate()
        with suppress(subprocess.TimeoutExpired):
            process.wait(30)
        with suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
