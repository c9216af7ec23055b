"""A job from start to end: checks the input, resumes the output, has the other rows answered, and shows progress."""

import re
import sys
import time
from collections.abc import Callable
from pathlib import Path

from tqdm import tqdm

from plait.batch.output import Output, open_output
from plait.batch.rows import Source
from plait.protocol.errors import ConfigError, EngineError

# Gives `write` a line for each of the source's rows, in order, except for so many at its start.
Answer = Callable[[Source, int, Callable[[bytes], None]], None]

_LOGGED_SECONDS = 10


def run_job(source: Source, path: Path, answer: Answer) -> Output:
    total = source.check()
    with open_output(path) as output:
        output.resume(iter(source))
        if output.rows:
            print(f"{output.rows:,} of {total:,} rows were written before.", file=sys.stderr)
        if output.rows == total:
            return output
        progress = _Progress(output.rows, total)

        def write(line: bytes) -> None:
            output.write(line)
            progress.advance()

        try:
            answer(source, output.rows, write)
        except (EngineError, OSError) as error:
            cause = re.sub(r"(;| and) restart the server\.$|\.$", "", str(error))
            raise EngineError(
                f"{cause}. {path} has {output.rows:,} of {total:,} rows; run the same command again to resume."
            ) from None
        finally:
            progress.bar.close()
    if output.rows != total:
        raise ConfigError(f"{source.path} changed while the job read it; run the same command again to check {path}.")
    return output


class _Progress:
    """A bar on a terminal; in a log, its figures now and then."""

    def __init__(self, done: int, total: int) -> None:
        self.bar = tqdm(total=total, initial=done, unit="row", disable=None, smoothing=0)
        self._before, self._done, self._total = done, done, total
        self._started = self._logged = time.monotonic()

    def advance(self) -> None:
        self._done += 1
        self.bar.update()
        if self.bar.disable and (now := time.monotonic()) - self._logged >= _LOGGED_SECONDS:
            self._logged, seconds = now, now - self._started
            text = tqdm.format_meter(self._done, self._total, seconds, ncols=0, unit="row", initial=self._before)
            print(text, file=sys.stderr)
