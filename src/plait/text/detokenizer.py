"""Tokens to text, a piece at a time. The pieces join to the same text however the tokens arrive."""

import codecs
from collections.abc import Sequence

from plait.text.tokenizer import Tokenizer


class Detokenizer:
    """Works on bytes, so that a broken character spoils neither its neighbours nor the spaces around it."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], skip_special: bool, kept: frozenset[int] = frozenset()
    ) -> None:
        self._bytes_of = tokenizer.token_bytes
        self._skipped = tokenizer.special_ids if skip_special else frozenset()
        self._opens_text = self._skipped.issuperset(prompt)
        self._kept = kept
        self._decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")

    def push(self, tokens: Sequence[int]) -> str:
        """The text that these tokens complete. The bytes of an unfinished character wait."""
        pieces = []
        for token in tokens:
            if token not in self._skipped or token in self._kept:
                pieces.append(self._bytes_of(token, self._opens_text))
                self._opens_text = False
        return self._decoder.decode(b"".join(pieces))

    def flush(self) -> str:
        """U+FFFD if a character was left unfinished."""
        return self._decoder.decode(b"", final=True)
