"""The output, which is also all that a job stores: its line N answers row N, and begins with that row's id."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from plait.batch.rows import Row
from plait.protocol.errors import ConfigError


class Output:
    def __init__(self, path: Path, file: BinaryIO) -> None:
        self.rows = self.failed = 0
        self.first_failure = ""
        self._path, self._file = path, file

    def resume(self, rows: Iterator[Row]) -> None:
        """Counts the rows that have their line, and drops a line cut short. Any other file is left untouched."""
        with self._path.open("rb") as lines:
            while lines.peek(1):
                start, row = lines.tell(), next(rows, None)
                opening = b'{"id":"%s"' % row.id.encode() if row else b"?"
                # The opening comes first, since another file's line may have no end. A power cut can leave zeros.
                line = lines.read(len(opening))
                if row is None or not opening.startswith(line.rstrip(b"\0")) or not (self.rows or line[0]):
                    raise self._foreign()
                if not (line := line + lines.readline()).endswith(b"\n"):
                    self._file.truncate(start)
                    return
                try:
                    self._count(line)
                except (ValueError, KeyError, TypeError):
                    raise ConfigError(
                        f"Line {self.rows + 1} of {self._path} is damaged; remove it and all after it, to resume there."
                    ) from None

    def write(self, line: bytes) -> None:
        rest = memoryview(line)
        while rest:  # a disk that fills up takes a part before it gives an error
            rest = rest[self._file.write(rest) :]
        self._count(line)

    def _count(self, line: bytes) -> None:
        if error := json.loads(line)["error"]:
            self.failed += 1
            self.first_failure = self.first_failure or f"row {self.rows + 1}: {error['message']}"
        self.rows += 1

    def _foreign(self) -> ConfigError:
        return ConfigError(
            f"{self._path} exists, and its line {self.rows + 1} does not answer this job's row {self.rows + 1}: it is "
            "another file, or came from another input, model or flags; name another output, or remove it."
        )


@contextmanager
def open_output(path: Path) -> Iterator[Output]:
    if path.suffix.lower() in (".csv", ".tsv", ".parquet", ".pq"):
        raise ConfigError(f"The output is JSON Lines, and cannot be {path.suffix}; end its name with .jsonl.")
    if path.exists() and not path.is_file():
        raise ConfigError(f"{path} is not a regular file, so a job could not resume from it; name a file.")
    with path.open("ab", buffering=0) as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)  # the system lifts it however the process ends
        except BlockingIOError:
            raise ConfigError(f"Another job is writing {path}; wait for it, or name another output.") from None
        yield Output(path, file)
        os.fsync(file.fileno())
