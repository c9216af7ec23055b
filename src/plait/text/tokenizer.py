"""A model's tokenizer. transformers loads it, so that its ids are the ones the model was published with."""

import re
from collections.abc import Sequence

from plait.protocol.errors import RequestError, valid_unicode
from plait.text.published import Published

MAX_COUNTED = 4_000_000  # characters, or ids
_CUT_TOKENS = 1024  # more than cutting a text in the middle of a token can add to its count
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies write printable bytes as themselves, and the others as the characters from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class Tokenizer:
    def __init__(self, published: Published, context_length: int, needs_bos: bool = False, clips: bool = False) -> None:
        """If it `clips`, a text far past the context is cut short, and not refused."""
        self.published, self.backend = published, published.backend
        self.backend.no_truncation()
        self.backend.no_padding()
        self.context_length, self._clips = context_length, clips
        self._bos, self.eos_id = published.bos_token_id, published.eos_token_id
        self._wants_bos = needs_bos or published.add_bos_token
        added = self.backend.get_added_tokens_decoder()
        self.special_tokens: dict[str, int] = {entry.content: token for token, entry in added.items() if entry.special}
        self.special_ids = frozenset(self.special_tokens.values())
        # What llguidance takes for special, and never matches as text.
        bracketed = {entry.content: token for token, entry in added.items() if re.fullmatch("(?s)<.*>", entry.content)}
        self.markers: dict[str, int] = self.special_tokens | bracketed
        self._anchor = self._encode("a", False)
        self._bytes: dict[int, bytes] = {}

    def encode_raw(self, text: str) -> list[int]:
        """A prompt that no template has framed."""
        return self.with_bos(self.encode(text, add_special_tokens=True))

    def with_bos(self, ids: list[int]) -> list[int]:
        """The BOS that the model needs, once."""
        if self._bos is None:
            return ids
        if ids[:2] == [self._bos] * 2 and self.encode("", add_special_tokens=True)[:1] == [self._bos]:
            return ids[1:]
        return [self._bos, *ids] if self._wants_bos and ids[:1] != [self._bos] else ids

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        return self._encode(self.checked(text), add_special_tokens)

    def encode_any(self, text: str, add_special_tokens: bool) -> list[int]:
        """Whether or not it would fit the context."""
        if len(text) > MAX_COUNTED:
            raise RequestError(f"At most {MAX_COUNTED:,} characters are tokenized at a time; split them up.")
        ids = self._encode(valid_unicode("The prompt", text), add_special_tokens)
        return self.with_bos(ids) if add_special_tokens else ids

    def checked(self, text: str) -> str:
        """A text far past the context is refused from its beginning alone, since tokenizing all of it is slow."""
        start, count = self._beginning(text)
        if count and not self._clips:
            raise RequestError(
                f"This model's maximum context length is {self.context_length} tokens, but the first {len(start)} of "
                f"the prompt's {len(text)} characters already make {count}; shorten it."
            )
        return start

    def clipped(self, text: str) -> str:
        return self._beginning(text)[0]

    def _beginning(self, text: str) -> tuple[str, int]:
        """One that is surely longer than the context, and its tokens; or else the whole text, and 0."""
        end = 8 * (most := self.context_length + _CUT_TOKENS)
        while end < len(text):
            if (count := len(self._encode(valid_unicode("The prompt", text[:end]), False))) > most:
                return text[:end], count
            end *= 2
        return valid_unicode("The prompt", text), 0

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.backend.decode(ids, skip_special_tokens=False))

    def token_text(self, token: int) -> str:
        """As it reads in the middle of a text, where a leading space is kept."""
        return self.token_bytes(token).decode(errors="replace")

    def token_bytes(self, token: int, opens_text: bool = False) -> bytes:
        """Exact, also for a token that is only part of a character. Some tokenizers drop a text's first space."""
        if opens_text:
            return self._bytes_after([], token)
        if token not in self._bytes:
            self._bytes[token] = self._bytes_after(self._anchor, token)
        return self._bytes[token]

    def _bytes_after(self, context: list[int], token: int) -> bytes:
        piece = self.backend.id_to_token(token) or ""
        text = self.decode([*context, token])[len(self.decode(context)) :]
        if "\ufffd" in text:
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        [encoding] = self.backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # frees the GIL
        return list(encoding.ids)
