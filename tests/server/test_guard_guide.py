"""docs/guard-a-service.md, run as it is written but on a tiny model."""

import re
import shlex
from pathlib import Path

from knowsteer_server.cli import DEFAULT_MODEL, main
from support import servers

PAGE = Path(__file__).parents[2] / "docs" / "guard-a-service.md"


def test_the_guide_runs_from_the_claims_to_the_report(folder_of, tmp_path, monkeypatch, capsys):
    folder, names = folder_of("llama"), {}
    monkeypatch.chdir(tmp_path)
    with servers.in_thread(folder, profile=folder / "profile") as url:
        page = PAGE.read_text("utf-8").replace("http://127.0.0.1:8000", url)
        page = page.replace(DEFAULT_MODEL, str(folder))
        for language, code in re.findall(r"```(python|json|sh)\n(.*?)```", page, re.DOTALL):
            if language == "python":
                exec(code, names)
            elif language == "json":
                Path("replies.jsonl").write_text(code)
            else:
                assert not main(shlex.split(code.removeprefix("uv run knowsteer")))

    printed = capsys.readouterr().out
    assert "The guard fired:" in printed
    assert re.search(r"60 right.* 10 wrong", printed)
    assert Path("check/report.html").exists()
