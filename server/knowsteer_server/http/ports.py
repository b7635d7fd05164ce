"""Taking the server's port."""

import socket

from knowsteer_common.errors import KnowsteerError


def bound(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    listener = socket.socket(family, socket.SOCK_STREAM, socket.IPPROTO_TCP)
    listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        listener.bind((host, port))
    except (OSError, OverflowError) as error:
        listener.close()
        raise KnowsteerError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --port."
        ) from None
    return listener
