"""A rank other than the first: `python -m plait.runner.rank`. Its standard input is a socket to the first.

That brings a `Launch` and then the plan of each step, and takes back a heartbeat, or why the rank has failed.
"""

import logging
import os
import shutil
import threading
import time
from collections.abc import Iterator
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import NoReturn

import msgspec

from plait.config.blueprint import Recipe
from plait.config.logs import start_logging
from plait.protocol.errors import ConfigError
from plait.protocol.messages import Failed
from plait.protocol.step import StepPlan
from plait.runner.early import brief_spinning, collector_paused

_BEAT_SECONDS = 0.2


class Launch(msgspec.Struct, frozen=True):
    recipe: Recipe
    index: int
    folder: str  # private; the ranks meet there
    rehearsed: bool  # as the first rank is, since a rehearsal has collectives
    threads: int
    parent: int


def main() -> None:
    first = Connection(0)
    with suppress(EOFError, OSError):
        launch = msgspec.msgpack.decode(first.recv_bytes(), type=Launch)
        threading.Thread(target=_beat, args=(first, launch), daemon=True).start()
        start_logging(logging.ERROR)  # the first rank says the rest
        if failure := follow(first, launch):
            first.send_bytes(msgspec.msgpack.encode(failure))
            os._exit(1)
        _leave(launch)


def follow(first: Connection, launch: Launch) -> Failed | None:
    """Loads its share, and runs each step that the first rank does, until that or another rank is gone."""
    with collector_paused(), brief_spinning():
        import torch

        from plait.runner.load import load_runner
        from plait.runner.team import join
        from plait.state.group import RankLostError

    try:
        torch.set_num_threads(launch.threads)
        blueprint = launch.recipe.draw_up()
        ranks = join(blueprint.config, launch.folder, launch.index)
        runner = load_runner(blueprint, rehearsed=launch.rehearsed, ranks=ranks)
        with torch.inference_mode():
            runner.follow(_plans(first))
    except RankLostError:
        for _ in _plans(first):  # staying lets the first rank tell which one was lost
            pass
    except ConfigError as error:
        return Failed(str(error), refused=True)
    except Exception as error:
        logging.getLogger("plait.rank").exception("Rank %d failed.", launch.index)
        return Failed(f"It failed with {type(error).__name__}: {error}")
    return None


def _plans(first: Connection) -> Iterator[StepPlan]:
    decoder = msgspec.msgpack.Decoder(StepPlan)
    with suppress(EOFError, OSError):
        while True:
            yield decoder.decode(first.recv_bytes())


def _beat(first: Connection, launch: Launch) -> None:
    with suppress(OSError):
        while os.getppid() == launch.parent:  # a fork of the parent may keep the socket open
            first.send_bytes(b"")
            time.sleep(_BEAT_SECONDS)
    _leave(launch)


def _leave(launch: Launch) -> NoReturn:
    """At once, whatever a step is in the middle of."""
    shutil.rmtree(launch.folder, ignore_errors=True)
    os._exit(0)


if __name__ == "__main__":
    main()
