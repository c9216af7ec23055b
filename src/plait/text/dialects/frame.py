"""How the reply to one prompt is written: what reads it, and the grammar that binds it."""

from collections.abc import Mapping
from dataclasses import dataclass

from plait.text.dialects.reader import Dialect, Reader
from plait.text.dialects.rules import NEWLINES, Rules


@dataclass(frozen=True)
class Frame:
    dialect: Dialect
    tokens: Mapping[str, int]  # the markers that are tokens of their own

    @property
    def kept(self) -> frozenset[int]:
        """The special tokens that the reader must see."""
        return frozenset(self.tokens[text] for text in self.dialect.hidden)

    @property
    def thought(self) -> tuple[str, str, bool] | None:
        """Its opener, its closer, and whether the prompt ends inside one."""
        if not (thoughts := self.dialect.thoughts):
            return None
        closer = thoughts.closer
        if channels := thoughts.channels:  # a call and the answer share no more of their headers than `resume`
            closer += channels.resume + ("" if self.dialect.calls else channels.answer)
        return thoughts.opener, closer, self.dialect.start == "thought"

    def reader(self, bound: bool = False) -> Reader:
        """`bound` says that `grammar` was given an answer, in which nothing is then taken for a marker."""
        return Reader(self.dialect, bound)

    def grammar(self, answer: str | None) -> str | None:
        """Lark for the whole reply, given an expression for its answer. None if nothing is constrained."""
        thoughts, calls, tools = self.dialect.thoughts, self.dialect.calls, self.dialect.tools
        if answer is None and not tools.required:
            return None
        rules, start = Rules(self.tokens), self.dialect.start
        channels = thoughts and thoughts.channels
        header = rules.literal(channels.answer + channels.body) if channels and start != "answer" else ""
        between = rules.literal(channels.resume) if channels else NEWLINES
        options = [] if tools.required else [f"{header} ({answer})"]
        if calls:
            before = f"{header} {NEWLINES}"
            if calls.needs:  # a call is a message of its own, so one that is under way ends first
                before = f"{rules.literal(calls.needs.closer)} {between}" if start == "answer" else ""
            options.append(f"{before} {rules.calls(calls, tools, marked=not tools.required)}")
        thought = ""
        if thoughts and start != "answer":
            thought = f"{rules.text_until(thoughts.closer)} {between}"
            thought = thought if start == "thought" else f"({rules.literal(thoughts.opener)} {thought})?"
        return rules.source(f"{thought} ({' | '.join(options)})")
