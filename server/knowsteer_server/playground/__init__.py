"""The page at `/`."""

from pathlib import Path

from starlette.requests import Request
from starlette.responses import FileResponse, Response

_FOLDER = Path(__file__).parent
FILES = {"/": "index.html"} | {
    f"/playground/{path.name}": path.name
    for path in sorted(_FOLDER.iterdir())
    if path.suffix in (".css", ".js")
}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
}


async def serve(name: str, _http: Request) -> Response:
    return FileResponse(_FOLDER / name, headers=_HEADERS)
