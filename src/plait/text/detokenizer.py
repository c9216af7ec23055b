"""Tokens to text, a piece at a time. The pieces join to the same text however the tokens arrive."""

from collections.abc import Sequence

from plait.text.tokenizer import Tokenizer

_BROKEN = "\ufffd"
_CONTEXT = 4  # tokens of the prompt that decide how the output begins
_MOST_WAITING = 32  # tokens; a run of bytes this long will never become a character


class Detokenizer:
    def __init__(self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool) -> None:
        self._decode = tokenizer.decode
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        # A token's text depends on the one before it, so the window begins with tokens that were already sent.
        self._window = [token for token in prompt[-_CONTEXT:] if token not in self._skipped]
        if self._decode(self._window).endswith(_BROKEN):
            self._window = []
        self._settle()

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens complete. The bytes of an unfinished character wait."""
        tokens = [token for token in tokens if token not in self._skipped]
        if len(tokens) > 1 and _BROKEN not in (text := self._decode(self._window + tokens)):
            self._window += tokens
            return self._release(text)
        return "".join(map(self._push_one, tokens))

    def flush(self) -> str:
        """What was still waiting, with U+FFFD for broken characters."""
        return self._release(self._decode(self._window))

    def _push_one(self, token: int) -> str:
        self._window.append(token)
        text = self._decode(self._window)
        if not text.endswith(_BROKEN) or len(self._window) - self._settled > _MOST_WAITING:
            return self._release(text)
        new = text.rstrip(_BROKEN)[self._sent :]
        self._sent += len(new)
        return new

    def _release(self, text: str) -> str:
        new = text[self._sent :]
        if new:  # tokens without text, such as ids past the tokenizer's last, are no context
            self._window = self._window[self._settled :]
        self._settle()
        return new

    def _settle(self) -> None:
        self._settled = len(self._window)
        self._sent = len(self._decode(self._window))
