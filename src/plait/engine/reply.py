"""One request's answer as it grows: text, ids and log-probabilities, all cut at the same stop."""

import time
from collections.abc import Sequence
from io import StringIO
from typing import NamedTuple

from plait.engine.message import Message, Piece
from plait.protocol.errors import EngineError
from plait.protocol.request import FinishReason, Logprob, Output, Request, Rounds
from plait.text.detokenizer import Detokenizer
from plait.text.grammar import refusal
from plait.text.stops import StopFinder
from plait.text.tokenizer import Tokenizer


class Reply:
    def __init__(
        self,
        request: Request,
        name: str,
        tokenizer: Tokenizer | None,
        stops: StopFinder | None = None,
        names_tokens: bool = False,
        message: Message | None = None,
    ) -> None:
        self.request, self.name = request, name
        self.token_namer = tokenizer if names_tokens else None  # for log-probabilities
        self.tokens: list[int] = []
        self.logprobs: list[Logprob] = []
        self.offsets: list[int] = []  # where each token's text begins; kept only beside log-probabilities
        self.prompt_logprobs: list[Logprob] = []
        self.cached_tokens = self.preemptions = 0
        self.rounds: Rounds | None = None
        self.vector = b""
        self.finish: FinishReason | None = None
        self.interrupted = False  # by someone other than its caller
        self.matched: int | str | None = None
        self.latency = self.waited = 0.0
        self.message = message  # which the text is also read into
        self._started = time.monotonic()
        self._text, self._decoded = StringIO(), 0  # adding to a string would copy all of it for each token
        params = request.params
        kept = message.markers if message and params.skip_special_tokens else frozenset()
        self._detokenizer = tokenizer and Detokenizer(tokenizer, request.prompt, params.skip_special_tokens, kept)
        self._unseen = [tokenizer.token_text(token) for token in kept] if tokenizer else []  # by all but the message
        self._stops = stops

    @property
    def text(self) -> str:
        return self._text.getvalue()

    @property
    def reasoning_tokens(self) -> int:
        return self.message.reasoning_tokens if self.message else 0

    def update(self, output: Output) -> tuple[str, list[Piece]]:
        """Takes the request's next output; returns the text that it releases, and that as pieces of the message."""
        if output.fault:
            raise EngineError(f"The request's masks could not be made: {output.fault}; send it again.")
        if output.error:
            raise refusal(output.error)
        self.cached_tokens, self.preemptions, self.vector = output.cached_tokens, output.preemptions, output.vector
        self.prompt_logprobs += output.prompt_logprobs
        sent, message = len(self.tokens) + len(output.tokens), self.message
        stop_token = output.tokens[-1:] if output.finish == "stop" else []
        tokens = output.tokens[: len(output.tokens) - len(stop_token)]
        one_by_one = self._stops or self.request.logprobs or (message and message.may_think)
        text = ""
        for run in [[token] for token in tokens] if one_by_one else [tokens]:
            if not self.finish:
                text += self._read(self._search(self._append(run, shown=True)), len(run))
        if output.finish and not self.finish:
            text += self._read(self._end(output.finish, stop_token), len(stop_token))
        if message and self.finish:
            message.finish(complete=isinstance(self.matched, int))
        self.logprobs += output.logprobs[: len(self.tokens) - len(self.logprobs)]
        if rounds := output.rounds:  # of the tokens past a stop string, all but the last were drafts
            self.rounds = Rounds(rounds.count, rounds.proposed, rounds.accepted - max(sent - len(self.tokens) - 1, 0))
        for marker in self._unseen:
            text = text.replace(marker, "")
        self._text.write(text)
        self.latency, self.waited = time.monotonic() - self._started, output.waited
        return text, message.take() if message else []

    def _read(self, text: str, tokens: int) -> str:
        if self.message:
            self.message.push(text, tokens)
        return text

    def _append(self, tokens: list[int], shown: bool) -> str:
        self.tokens += tokens
        if self.request.logprobs:
            self.offsets += [self._decoded] * len(tokens)
        text = self._detokenizer.push(tokens) if self._detokenizer and shown else ""
        self._decoded += len(text)
        return text

    def _search(self, text: str) -> str:
        if self._stops is None:
            return text
        if len(self.tokens) <= self.request.params.min_new_tokens:
            return self._stops.flush(text)
        text = self._stops.push(text)
        if self._stops.matched is not None:
            self.finish, self.matched = "stop", self._stops.matched
        return text

    def _end(self, reason: FinishReason, stop_token: list[int]) -> str:
        self.finish, self.matched = reason, next(iter(stop_token), None)
        text = self._append(stop_token, shown=self.request.params.no_stop_trim)
        text += self._detokenizer.flush() if self._detokenizer else ""
        return self._stops.flush(text) if self._stops else text


class Update(NamedTuple):
    """What one of a call's replies has just gained: the one event that every protocol translates."""

    number: int  # of the reply within its call
    reply: Reply
    first_token: int  # the new tokens begin here
    text: str
    pieces: Sequence[Piece] = ()
