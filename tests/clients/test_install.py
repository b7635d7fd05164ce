"""The client installs alone: `pip install ./clients`."""

import ast
import json
import subprocess
import sys
import tomllib
from importlib.metadata import distribution
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from support.mock import mock

ROOT = Path(__file__).parents[2]
CLIENT, WHOLE = (
    tomllib.loads((folder / "pyproject.toml").read_text())["project"]
    for folder in (ROOT / "clients", ROOT)
)


def needed(requirements):
    """These distributions and all that they need, by name."""
    found = set()
    for each in map(Requirement, requirements or []):
        if not each.marker or each.marker.evaluate({"extra": ""}):
            found |= {canonicalize_name(each.name), *needed(distribution(each.name).requires)}
    return found


def test_the_whole_product_includes_its_packages():
    listed = {*CLIENT["dependencies"], *CLIENT["optional-dependencies"]["charts"]}
    assert listed <= set(WHOLE["dependencies"])
    assert CLIENT["version"] == WHOLE["version"]


def test_it_imports_neither_the_mathematics_nor_the_server():
    imported = {
        name.partition(".")[0]
        for path in (ROOT / "clients").glob("knowsteer_*/**/*.py")
        for node in ast.walk(ast.parse(path.read_bytes()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module] if hasattr(node, "module") else [n.name for n in node.names])
    }
    assert {"httpx", "knowsteer_common"} < imported
    assert imported.isdisjoint({"knowsteer", "knowsteer_server", "torch", "scipy", "sklearn"})


def test_every_evaluation_runs_with_those_packages_alone(tmp_path):
    (site := tmp_path / "site").mkdir()
    for package in map(distribution, needed(CLIENT["dependencies"])):
        for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
            (site / top).symlink_to(package.locate_file(top))
    module, function = CLIENT["scripts"]["knowsteer"].split(":")
    rows = "question,answers\nWhere?,Paris\nWhen?,12 March 1987\nHow many?,six\n"

    for kind in ("refusal", "detect", "load"):
        with mock() as server:
            done = subprocess.run(
                # With -S, nothing else that is installed can be imported.
                [
                    *(sys.executable, "-S", "-c", f"from {module} import {function}; {function}()"),
                    *("eval", kind, f"--url={server.url}", f"--out={tmp_path / kind}"),
                    "--questions=/dev/stdin",
                ],
                env={"PYTHONPATH": f"{site}:{ROOT / 'clients'}"},
                input=rows,
                capture_output=True,
                text=True,
            )
        assert (done.returncode, "install the client's `charts` extra" in done.stderr) == (0, True)
        summary = json.loads((tmp_path / kind / "summary.json").read_text())
        assert summary["answered"] == len(server.requests) >= 3
        assert not (tmp_path / kind / "report.html").exists()
