"""The file of --verdict-log. A thread writes it, so that no response waits for a disk."""

import logging
import os
from contextlib import suppress
from functools import partial
from io import FileIO
from pathlib import Path
from queue import SimpleQueue
from threading import Thread

from prometheus_client import Counter

from knowsteer_common.errors import KnowsteerError

MAX_BACKLOG = 64 * 2**20  # Bytes that may wait for the disk.
PATIENCE = 5  # Seconds for which a server that stops waits for those.

log = logging.getLogger(__name__)


class VerdictLog:
    """It is no logging handler, since `logging` waits at exit for one that a disk has stalled."""

    def __init__(self, path: Path, lost: Counter) -> None:
        self._path, self._lost, self._losing = path, lost, False
        self._lines: SimpleQueue[bytes] = SimpleQueue()
        self._n_given = self._n_done = 0  # Bytes. Each has only one thread that adds to it.
        try:
            self._file = self._opened()
        except OSError as error:
            raise KnowsteerError(f"Cannot write --verdict-log {path}: {error.strerror}.") from None
        self._writer = Thread(target=self._write_all, name="verdict-log", daemon=True)
        self._writer.start()

    def add(self, line: bytes) -> None:
        if self._n_given - self._n_done > MAX_BACKLOG:
            return self._lose("the disk does not keep up")
        self._n_given += len(line)
        self._lines.put(line)

    def close(self) -> None:
        self._lines.put(b"")
        self._writer.join(PATIENCE)
        if self._writer.is_alive():
            log.error("%d lines never reached %s.", self._lines.qsize(), self._path)

    def _opened(self) -> FileIO:
        """Only its owner may read a new file. Opened for reading too, a pipe awaits no reader."""
        return FileIO(self._path, "a+", opener=partial(os.open, mode=0o600))

    def _write_all(self) -> None:
        for line in iter(self._lines.get, b""):
            try:
                self._write(line)
                self._losing = False
            except OSError as error:
                self._lose(error.strerror)
            self._n_done += len(line)
        self._file.close()

    def _write(self, line: bytes) -> None:
        if self._has_moved():
            old, self._file = self._file, self._opened()
            old.close()
        import fcntl  # Like `os.pread`, it is missing on Windows, where all else still works.

        fcntl.flock(file := self._file.fileno(), fcntl.LOCK_EX)  # API servers share the file.
        try:
            if (size := os.fstat(file).st_size) and os.pread(file, 1, size - 1) not in b"\n":
                line = b"\n" + line  # A full disk or a kill has cut the last line short.
            while line:
                line = line[os.write(file, line) :]
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)

    def _has_moved(self) -> bool:
        with suppress(FileNotFoundError):
            return not os.path.samestat(self._path.stat(), os.fstat(self._file.fileno()))
        return True

    def _lose(self, cause: str | None) -> None:
        self._lost.inc()
        if not self._losing:
            log.error("Lines of %s are being lost: %s.", self._path, cause)
        self._losing = True
