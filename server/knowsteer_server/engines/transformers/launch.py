"""Starting the embedded engine's server."""

import gc
import logging

import uvicorn

from knowsteer_server.config import EmbeddedConfig, ServerConfig
from knowsteer_server.http.ports import bound

log = logging.getLogger(__name__)


def serve(name: str, config: ServerConfig, own: EmbeddedConfig) -> None:
    # Each full collection walks the libraries. That would slow the start, then hold up streams.
    gc.disable()
    try:
        with bound(config.host, config.port) as listener:
            from knowsteer_server.engines.transformers.app import load_app

            app = load_app(name, config, own)
            gc.freeze()
            gc.enable()
            log.info("Serving %s on http://%s:%d", name, *listener.getsockname()[:2])
            options = uvicorn.Config(app, timeout_graceful_shutdown=own.shutdown_timeout)
            uvicorn.Server(options).run([listener])
    finally:
        gc.enable()
