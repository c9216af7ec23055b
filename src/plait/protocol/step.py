"""What the scheduler asks of the runner, and the answer."""

import msgspec

from plait.protocol.request import Logprob, Request


class Join(msgspec.Struct, frozen=True):
    """A request takes a row of the token table."""

    row: int
    request: Request
    tokens: list[int]  # its prompt, and after a preemption its output so far


class PageWrite(msgspec.Struct, frozen=True):
    """Entries of one row's page table, from `start` on."""

    group: int
    row: int
    start: int
    pages: list[int]


class PageCopy(msgspec.Struct, frozen=True):
    group: int
    source: int | None  # None fills the target with zeros
    target: int


class Score(msgspec.Struct, frozen=True):
    """Tokens of the step, from `first` on, whose logits are wanted for the prompt tokens that follow them."""

    row: int
    first: int
    targets: list[int]


class StepPlan(msgspec.Struct, kw_only=True):
    """A ragged batch: sequence i brings `counts[i]` tokens on top of those it has computed.

    Decode and verify rows come first; only the device knows where they start. Prompt chunks follow.
    """

    rows: list[int] = []
    counts: list[int] = []
    starts: list[int] = []  # of the prompt chunks
    samples: list[int] = []  # indices into `rows` of the sequences that gain a token
    pools: list[int] = []  # and of those that gain a vector
    scores: list[Score] = []
    depth: int = 0  # levels that the drafter proposes; a verify row takes as many of its best drafts as it has room for
    unfollowed: int = 0  # if not 0, a stateful drafter catches up with the decode rows, by at most so many tokens
    guided: bool = False  # whether a sample needs a mask, and so the host the drafts
    longest: int = 0  # no sequence is longer than this after the step
    joins: list[Join] = []  # of the step's last sequences
    pages: list[PageWrite] = []
    loads: list[PageCopy] = []  # recurrent states to set before the step
    saves: list[PageCopy] = []  # snapshots to take after it

    @property
    def decodes(self) -> int:
        return len(self.rows) - len(self.starts)


class Nodes(msgspec.Struct, frozen=True):
    """The decode rows of a step with drafts, as they run. Node 0 is a row's root."""

    counts: list[int]  # of its samples
    offered: list[int]  # drafts past this many only fill the row
    tokens: list[list[int]]
    parents: list[list[int]]

    def of(self, index: int) -> tuple[list[int], list[int]]:
        """The tokens of a row's root and its real drafts, and their parents."""
        return self.tokens[index][: min(self.counts[index], 1 + self.offered[index])], self.parents[index]


class StepResult(msgspec.Struct, frozen=True):
    tokens: list[list[int]]  # for each of the plan's samples: the accepted drafts, then one more token
    logprobs: dict[int, list[Logprob]] = {}  # by row, for the requests that asked
    scores: dict[int, list[Logprob]] = {}  # by row
    proposed: list[int] = []  # the drafts that each sample's row was offered; empty if the step ran without any
    vectors: list[bytes] = []  # for each of the plan's pools
