"""plait's log: plain lines on standard error, which read the same on a terminal and in a container's log."""

import logging
import time

from plait.protocol.errors import ConfigError, unknown_name

_LEVELS = ("debug", "info", "warning", "error", "critical")
_METER_SECONDS = 2


def level_named(word: object) -> str:
    name = str(word).lower()
    name = "warning" if name == "warn" else name
    if name not in _LEVELS:
        raise ConfigError(unknown_name("log level", word, _LEVELS))
    return name


def start_logging(level: str | int) -> None:
    """A program that has set up logging itself keeps its handlers."""
    logger = logging.getLogger("plait")
    logger.setLevel(level.upper() if isinstance(level, str) else level)
    if not logger.hasHandlers():
        handler = logging.StreamHandler()
        handler.setFormatter(logging.Formatter("[%(asctime)s] %(message)s", "%Y-%m-%d %H:%M:%S"))
        logger.addHandler(handler)
        logger.propagate = False  # or a handler that some library later gives the root would repeat each line


class Meter:
    """Logs the share done of a job that is slow, now and then."""

    def __init__(self, job: str, total: int) -> None:
        self._job, self._total, self._done, self._logged = job, total, 0, time.monotonic()

    def advance(self, amount: int = 1) -> None:
        self._done += amount
        if self._done < self._total and (now := time.monotonic()) - self._logged >= _METER_SECONDS:
            self._logged = now
            logging.getLogger(__name__).info("%s: %d%%", self._job, 100 * self._done // self._total)
