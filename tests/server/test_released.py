"""What a release offered is still there. Each record came from its release, so never edit it."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import surface

RELEASED = Path(__file__).parent / "released"


def lost(kind, facts):
    records = list(RELEASED.glob(f"*/{kind}.txt"))
    assert records
    return sorted({f for path in records for f in path.read_text("utf-8").splitlines()} - facts)


def test_every_command_keeps_its_flags_defaults_and_choices():
    assert lost("flags", surface.flags()) == []


def test_every_public_name_keeps_its_signature():
    assert lost("names", surface.names()) == []


def test_every_route_keeps_its_request_fields(embedded):
    assert lost("requests", surface.requests(embedded.url)) == []


def test_every_response_keeps_its_fields_and_every_metric_its_labels(embedded):
    assert lost("responses", surface.responses(embedded.url)) == []


@pytest.mark.parametrize(
    "command",
    [[sys.executable, "-m", "knowsteer_server"], [Path(sys.executable).with_name("knowsteer")]],
    ids=["module", "script"],
)
def test_the_command_runs(command):
    done = subprocess.run([*command, "serve", "--help"], capture_output=True, text=True, check=True)
    assert "--profile" in done.stdout
