"""The page at `/`."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response

FILES = {"/": "index.html"} | {
    f"/playground/{name}": name for name in ("style.css", "main.js", "api.js", "answer.js")
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


async def serve(name: str, _http: Request) -> Response:
    return FileResponse(Path(__file__).with_name(name), headers=_HEADERS)
