"""Real servers on loopback: the embedded engine in a thread, or any engine as a command."""

import threading
import time
from contextlib import contextmanager, suppress

import httpx
import uvicorn

from benchmarks.processes import free_port, started, wait_for
from knowsteer_server.engines.transformers.launch import load_app
from knowsteer_server.settings import Settings


def eventually(holds):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if holds():
                return
        time.sleep(0.02)
    raise AssertionError("It never came to hold.")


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
        yield wait_for(f"http://127.0.0.1:{port}", thread.is_alive, str)
    finally:
        server.should_exit = True
        thread.join()


@contextmanager
def as_command(arguments, log, environment=None, module="knowsteer_server"):
    with started(module, ["serve", *arguments], log, environment or {}) as server:
        yield server.ready()
