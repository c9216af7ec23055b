"""What callers and the step loop say to each other, in one process or between two."""

import msgspec

from plait.protocol.limits import Limits
from plait.protocol.request import Output, Request


class _Message(msgspec.Struct, frozen=True, tag=True, array_like=True):
    pass


class Submit(_Message, frozen=True):
    requests: list[Request]


class Abort(_Message, frozen=True):
    keys: list[int]
    reported: bool = False  # whether their callers still listen, and get a last output


class Vocabulary(_Message, frozen=True):
    """Comes before the first request with a grammar or a budget."""

    tokenizer: str  # as tokenizer.json
    size: int
    ends: list[int]

    @property
    def words(self) -> int:
        """In a mask."""
        return -(-self.size // 32)


class Flush(_Message, frozen=True):
    key: int


class Stop(_Message, frozen=True):
    pass


class Ready(_Message, frozen=True):
    limits: Limits
    device: str


class Load(msgspec.Struct, frozen=True, array_like=True):
    """What requests hold. All of it is 0 once they have ended, or something has leaked."""

    running: int = 0
    waiting: int = 0
    held_bytes: int = 0  # of the arena
    rows: int = 0  # of the token table
    guides: int = 0  # grammars and budgets that mask workers follow


class Progress(_Message, frozen=True):
    """Sent after every step, and now and then when idle, so that silence means trouble."""

    outputs: list[Output]
    load: Load
    used_slabs: int = 0  # by requests and the prefix cache together


class Flushed(_Message, frozen=True):
    key: int
    done: bool  # False while requests run


class Failed(_Message, frozen=True):
    """The engine's last message."""

    message: str
    refused: bool = False  # it would not start with this model or these options


Command = Submit | Abort | Vocabulary | Flush | Stop
Event = Ready | Progress | Flushed | Failed
