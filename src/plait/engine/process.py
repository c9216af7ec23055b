"""The server's link: the step loop in a child process.

Commands go to its standard input, and it exits when that closes. Events come back over ZeroMQ, whose own thread sends
them, so that the step loop never waits for a busy server.
"""

import logging
import subprocess
import threading
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Connection, Pipe
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import msgspec
import zmq

from plait.config.blueprint import Blueprint, Recipe
from plait.protocol.errors import ConfigError, cause_of
from plait.protocol.messages import Command, Event, Failed
from plait.runner.children import describe_exit, start_module

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5


class Launch(msgspec.Struct, frozen=True):
    """The child's first message."""

    recipe: Recipe
    socket_folder: str  # a private one
    log_level: int

    @property
    def address(self) -> str:
        return f"ipc://{self.socket_folder}/events"


def open_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.set_hwm(0)  # never block and never drop
    return socket


class ProcessLink:
    def __init__(self, watchdog_seconds: float) -> None:
        self.child: subprocess.Popen[bytes] | None = None
        self._watchdog_seconds = watchdog_seconds
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()  # None ends it
        self._opened = ExitStack()

    def start(self, blueprint: Blueprint, deliver: Callable[[Event], None]) -> None:
        enter = self._opened.enter_context
        try:
            folder = enter(TemporaryDirectory(prefix="plait-"))
            launch = Launch(blueprint.recipe, folder, logging.getLogger("plait").getEffectiveLevel())
            events = enter(open_socket(enter(zmq.Context()), zmq.PULL))
            events.bind(launch.address)
        except (OSError, zmq.ZMQError) as error:
            raise ConfigError(
                f"No socket can be made in the temporary folder ({cause_of(error)}); "
                "free some space there, or set TMPDIR to another folder, with a short path."
            ) from None
        self._outbox.put(msgspec.json.encode(launch))
        commands, theirs = Pipe()
        with theirs:
            child = self.child = start_module("plait.engine.child", stdin=theirs.fileno())
        for thread in (
            threading.Thread(target=self._forward, args=(commands,), name="plait-commands", daemon=True),
            threading.Thread(target=self._listen, args=(events, child, deliver), name="plait-events", daemon=True),
        ):
            thread.start()
            self._opened.callback(thread.join)

    def proceed(self) -> None:
        """The child has not waited, since closing ends it even while it loads."""

    def send(self, command: Command) -> None:
        self._outbox.put(msgspec.msgpack.encode(command))  # here, so that a failure is the sender's alone

    def close(self) -> None:
        self._outbox.put(None)
        if self.child is not None:
            with suppress(subprocess.TimeoutExpired):
                self.child.wait(_EXIT_SECONDS)
            self.child.kill()
        self._opened.close()

    def _forward(self, commands: Connection) -> None:
        with commands, suppress(OSError):  # `_listen` finds out why the child has gone
            while (command := self._outbox.get()) is not None:
                commands.send_bytes(command)

    def _listen(
        self, events: zmq.Socket[bytes], child: subprocess.Popen[bytes], deliver: Callable[[Event], None]
    ) -> None:
        try:
            failure = self._relay(events, child, deliver)
        except Exception as error:  # or callers would wait for ever, with no watchdog
            logging.getLogger(__name__).exception("The link to the engine failed.")
            failure = Failed(f"The link to the engine failed with {type(error).__name__}; restart the server.")
        deliver(failure)
        child.kill()
        child.wait()

    def _relay(
        self, socket: zmq.Socket[bytes], child: subprocess.Popen[bytes], deliver: Callable[[Event], None]
    ) -> Failed:
        """Passes events on until the engine fails, dies or falls silent."""
        decoder = msgspec.msgpack.Decoder(Event)
        # Counted in polls and not by the clock, so that a suspended machine does not look like a stuck engine.
        silence = -float("inf")  # loading may take any time
        while silence < self._watchdog_seconds:
            if socket.poll(int(_POLL_SECONDS * 1000)):
                event = decoder.decode(socket.recv())
                if isinstance(event, Failed):
                    return event
                deliver(event)
                silence = 0.0
            elif child.poll() is not None:
                return Failed(f"The engine's process {describe_exit(child.returncode)}; restart the server.")
            else:
                silence += _POLL_SECONDS
        return Failed(f"The engine made no progress for {self._watchdog_seconds:g} seconds; restart the server.")
