"""The server's link: the step loop in a child process, behind sockets in a private folder."""

import logging
import os
import subprocess
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from tempfile import TemporaryDirectory

import msgspec
import zmq

from plait.config.blueprint import Blueprint, Recipe
from plait.protocol.errors import ConfigError
from plait.protocol.messages import Command, Event, Failed
from plait.runner.children import describe_exit, start_module

_POLL_SECONDS = 0.1
_EXIT_SECONDS = 5


class Launch(msgspec.Struct, frozen=True):
    """The first line of the child's standard input. The child exits when that input closes."""

    recipe: Recipe
    socket_folder: str
    log_level: int


def open_socket(context: zmq.Context[zmq.Socket[bytes]], kind: int) -> zmq.Socket[bytes]:
    socket = context.socket(kind)
    socket.set_hwm(0)  # never block and never drop
    return socket


class ProcessLink:
    def __init__(self, watchdog_seconds: float) -> None:
        self.child: subprocess.Popen[bytes] | None = None
        self._watchdog_seconds = watchdog_seconds
        self._outbox: SimpleQueue[bytes | None] = SimpleQueue()  # None ends it
        self._threads: list[threading.Thread] = []
        self._folder = TemporaryDirectory(prefix="plait-")
        self._context = zmq.Context()

    def start(self, blueprint: Blueprint, deliver: Callable[[Event], None]) -> None:
        if len(os.fsencode(self._folder.name)) + len("/commands") > zmq.IPC_PATH_MAX_LEN:
            raise ConfigError("The temporary folder's path is too long for a socket; set TMPDIR to a shorter one.")
        child = self.child = start_module("plait.engine.child", stdin=subprocess.PIPE)
        assert child.stdin is not None
        level = logging.getLogger("plait").getEffectiveLevel()
        child.stdin.write(msgspec.json.encode(Launch(blueprint.recipe, self._folder.name, level)))
        child.stdin.write(b"\n")
        child.stdin.flush()
        self._threads = [
            threading.Thread(target=self._forward, name="plait-commands", daemon=True),
            threading.Thread(target=self._listen, args=(child, deliver), name="plait-events", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def proceed(self) -> None:
        """The child has not waited, since closing ends it even while it loads."""

    def send(self, command: Command) -> None:
        self._outbox.put(msgspec.msgpack.encode(command))  # here, so that a failure is the sender's alone

    def close(self) -> None:
        self._outbox.put(None)
        if self.child is not None and self.child.stdin is not None:
            with suppress(OSError, subprocess.TimeoutExpired):
                self.child.stdin.close()
                self.child.wait(_EXIT_SECONDS)
            self.child.kill()
        for thread in self._threads:
            thread.join()
        self._context.destroy(linger=0)
        self._folder.cleanup()

    def _forward(self) -> None:
        with open_socket(self._context, zmq.PUSH) as socket:
            socket.linger = 0
            socket.connect(f"ipc://{self._folder.name}/commands")
            while (command := self._outbox.get()) is not None:
                socket.send(command)

    def _listen(self, child: subprocess.Popen[bytes], deliver: Callable[[Event], None]) -> None:
        try:
            with open_socket(self._context, zmq.PULL) as socket:
                socket.bind(f"ipc://{self._folder.name}/events")
                failure = self._relay(socket, child, deliver)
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
