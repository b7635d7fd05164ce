"""Real servers on loopback: the embedded engine in a thread, or any engine as a command."""

import threading
import time
from contextlib import contextmanager, suppress

import httpx
import uvicorn

from benchmarks.processes import free_port, started, wait_for
from knowsteer_server.cli.serve import embedded_config
from knowsteer_server.config import ServerConfig
from knowsteer_server.engines.transformers.app import load_app


def eventually(holds):
    deadline = time.monotonic() + 120
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if holds():
                return
        time.sleep(0.02)
    raise AssertionError("It never came to hold.")


@contextmanager
def in_thread(model, *, flags=(), profile=None, saes=None, api_keys=(None,), **settings):
    config = ServerConfig(
        profile=profile and str(profile),
        sae=list((saes or {}).items()),
        api_key=api_keys[0],
        **settings,
    )
    own, port = embedded_config(list(flags)), free_port()
    options = {"log_level": "warning", "timeout_graceful_shutdown": own.shutdown_timeout}
    server = uvicorn.Server(uvicorn.Config(load_app(str(model), config, own), port=port, **options))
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
