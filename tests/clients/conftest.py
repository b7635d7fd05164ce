import json
from dataclasses import dataclass

import pytest

from knowsteer_client.evaluation import sending
from knowsteer_server.cli import main
from support import servers


@dataclass
class Outcome:
    code: object  # 0, 3, or the message of an error.
    out: str
    err: str
    folder: object

    @property
    def rows(self):
        summary = json.loads((self.folder / "summary.json").read_text())
        return {row["name"]: row for row in summary["rows"]}

    @property
    def results(self):
        return [*map(json.loads, (self.folder / "results.jsonl").read_bytes().splitlines())]


@pytest.fixture
def evaluate(tmp_path, capsys, monkeypatch):
    """Run `knowsteer eval KIND`, on these rows as its question file if there are any."""
    monkeypatch.setattr(sending, "FIRST_BACKOFF", 0.001)

    def run(kind, url, *flags, rows=None, out="run"):
        if rows is not None:
            (path := tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, rows)))
            flags = (*flags, f"--questions={path}")
        stored = [f"--out={tmp_path / out}"] if out else []
        try:
            code = main(["eval", kind, f"--url={url}", *stored, *flags]) or 0
        except SystemExit as stop:
            code = stop.code
        return Outcome(code, *capsys.readouterr(), out and tmp_path / out)

    return run


@pytest.fixture(scope="session")
def real(folder_of):
    """The embedded engine on a tiny model. Its key is sesame."""
    folder = folder_of("llama")
    with servers.in_thread(folder, profile=folder / "profile", api_keys=["sesame"]) as url:
        yield url
