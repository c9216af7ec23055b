"""A rank other than the first: `python -m plait.runner.rank`. Its standard input is a socket to the first.

That brings a `Launch` and then the plan of each step, and takes back a heartbeat, or why the rank has failed.
"""

import ctypes
import logging
import os
import signal
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection

import msgspec

from plait.config.blueprint import Recipe
from plait.config.logs import start_logging
from plait.protocol.errors import ConfigError
from plait.protocol.messages import Failed
from plait.protocol.step import StepPlan
from plait.runner.early import brief_spinning, collector_paused

_BEAT_SECONDS = 0.2
_BLAME_SECONDS = 1  # in which a rank that has died, and so failed the others' collectives, is named first
_SET_PARENT_DEATH_SIGNAL = 1


class Launch(msgspec.Struct, frozen=True):
    recipe: Recipe
    index: int
    meeting: str  # a file
    rehearsed: bool  # as the first rank is, since a rehearsal has collectives
    threads: int


def main() -> None:
    first = Connection(0)
    if sys.platform == "linux":  # also if it hangs with the interpreter's lock, or a fork keeps the socket open
        ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    with suppress(EOFError, OSError):
        launch = msgspec.msgpack.decode(first.recv_bytes(), type=Launch)
        threading.Thread(target=_beat, args=(first,), daemon=True).start()
        start_logging(logging.ERROR)  # the first rank says the rest
        if failure := follow(first, launch):
            first.send_bytes(msgspec.msgpack.encode(failure))
            os._exit(1)
    os._exit(0)


def follow(first: Connection, launch: Launch) -> Failed | None:
    """Loads its share, and runs each step that the first rank does, until that is gone."""
    with collector_paused(), brief_spinning():
        import torch

        from plait.runner.failure import lack_of_memory
        from plait.runner.load import load_runner
        from plait.runner.team import join
        from plait.state.group import RankLostError

    runner = None
    try:
        torch.set_num_threads(launch.threads)
        blueprint = launch.recipe.draw_up()
        ranks = join(blueprint.config, launch.meeting, launch.index)
        runner = load_runner(blueprint, rehearsed=launch.rehearsed, ranks=ranks)
        with torch.inference_mode():
            runner.follow(_plans(first))
    except RankLostError as error:
        time.sleep(_BLAME_SECONDS)
        return Failed(f"A collective failed: {error}")
    except ConfigError as error:
        return Failed(str(error), refused=True)
    except Exception as error:
        if failure := lack_of_memory(error, started=runner is not None):
            return failure
        logging.getLogger("plait.rank").exception("Rank %d failed.", launch.index)
        return Failed(f"It failed with {type(error).__name__}: {error}")
    return None


def _plans(first: Connection) -> Iterator[StepPlan]:
    decoder = msgspec.msgpack.Decoder(StepPlan)
    with suppress(EOFError, OSError):
        while True:
            yield decoder.decode(first.recv_bytes())


def _beat(first: Connection) -> None:
    with suppress(OSError):
        while True:
            first.send_bytes(b"")
            time.sleep(_BEAT_SECONDS)
    os._exit(0)  # at once, whatever a step is in the middle of


if __name__ == "__main__":
    main()
