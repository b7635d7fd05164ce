"""The verdict log's file, on disks that rotate, fill up and stall."""

import os
import resource
import stat

import pytest
from prometheus_client import Counter

from knowsteer_common.errors import KnowsteerError
from knowsteer_server import verdict_log
from knowsteer_server.verdict_log import VerdictLog
from support.servers import eventually

SIZE = resource.RLIMIT_FSIZE


@pytest.fixture
def lost():
    return Counter("lost", "", registry=None)


def count(counter):
    return counter.collect()[0].samples[0].value


def written(log, path, line):
    log.add(line)
    eventually(lambda: path.exists() and path.read_bytes().endswith(line))


@pytest.mark.parametrize("way", ["rename", "create", "copytruncate"])
def test_it_survives_rotation(tmp_path, lost, way):
    log = VerdictLog(path := tmp_path / "log", lost)
    written(log, path, b"first\n")
    if way == "copytruncate":
        (tmp_path / "log.1").write_bytes(path.read_bytes())
        os.truncate(path, 0)
    else:
        path.rename(tmp_path / "log.1")
    if way == "create":
        path.touch()
    log.add(b"second\n")
    log.close()
    assert ((tmp_path / "log.1").read_bytes(), path.read_bytes()) == (b"first\n", b"second\n")
    assert way == "create" or stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_full_disk_loses_only_the_lines_that_are_counted(tmp_path, lost):
    log, limits = VerdictLog(path := tmp_path / "log", lost), resource.getrlimit(SIZE)
    os.truncate(path, 2**30)  # So that the limit stops no other file of this process.
    resource.setrlimit(SIZE, (2**30 + 4, limits[1]))
    try:
        log.add(b"second\n")
        log.add(b"third\n")
        eventually(lambda: count(lost) == 2)
    finally:
        resource.setrlimit(SIZE, limits)
    log.add(b"fourth\n")
    log.close()
    with path.open("rb") as file:
        file.seek(2**30)
        assert (file.read(), count(lost)) == (b"\nsec\nfourth\n", 2)


def test_a_pipe_that_nobody_reads_holds_nothing_up(tmp_path, lost, monkeypatch):
    monkeypatch.setattr(verdict_log, "MAX_BACKLOG", 2**20)
    os.mkfifo(path := tmp_path / "pipe")
    log, line = VerdictLog(path, lost), b"a" * 999 + b"\n"
    for _ in range(5000):
        log.add(line)
    assert 0 < (kept := 5000 - int(count(lost))) < 2500
    with path.open("rb") as pipe:
        assert [pipe.readline() for _ in range(kept)] == [line] * kept
        log.close()
        assert pipe.read() == b""


def test_a_file_that_cannot_be_written_stops_the_start(tmp_path, lost):
    with pytest.raises(KnowsteerError, match=r"--verdict-log .*No such file"):
        VerdictLog(tmp_path / "missing" / "log", lost)
