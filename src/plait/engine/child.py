"""The engine's process, started by `ProcessLink`."""

import gc
import logging
import os
import shutil
import threading
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from queue import SimpleQueue

import msgspec
import zmq

from plait.config.logs import start_logging
from plait.engine.process import Launch, open_socket
from plait.protocol.messages import Command, Event, Ready
from plait.runner.early import brief_spinning, collector_paused, wake_gpu


def main(parent: Connection) -> None:
    try:
        launch, inbox = msgspec.json.decode(parent.recv_bytes(), type=Launch), SimpleQueue[Command]()
    except EOFError:  # the parent is already gone
        return

    def receive() -> None:
        decoder = msgspec.msgpack.Decoder(Command)
        with suppress(EOFError, OSError):
            while True:
                inbox.put(decoder.decode(parent.recv_bytes()))
        shutil.rmtree(launch.socket_folder, ignore_errors=True)
        os._exit(0)  # at once, whatever the step loop is in the middle of

    threading.excepthook = _exit_with_thread
    threading.Thread(target=receive, daemon=True).start()
    with collector_paused(), brief_spinning():
        wake_gpu(launch.recipe.config.device)
        from plait.engine.loop import run_engine  # slow, so only now that the parent is watched

    events, turn = open_socket(zmq.Context(), zmq.PUSH), threading.Lock()
    events.connect(launch.address)

    def send(event: Event) -> None:
        if isinstance(event, Ready):
            gc.freeze()  # or a full collection would walk all of torch in the middle of a step
        with turn:  # the ranks' watchdog has a thread of its own
            events.send(msgspec.msgpack.encode(event))

    start_logging(logging.ERROR)  # the parent has given the blueprint's warnings
    blueprint = launch.recipe.draw_up()
    start_logging(launch.log_level)
    run_engine(blueprint, inbox, send, beside_server=True)
    threading.Event().wait()  # the parent ends this process once it has read why the loop did


def _exit_with_thread(failure: threading.ExceptHookArgs) -> None:
    """An engine that can no longer hear its parent would look healthy and answer nobody."""
    traceback.print_exception(failure.exc_value)
    os._exit(1)


if __name__ == "__main__":
    commands = Connection(os.dup(0))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)  # a child that inherited the socket would hide this process's end
    main(commands)
