"""A model's tokenizer. transformers loads it, so that its ids are the ones the model was published with."""

import codecs
import re
import shutil
from collections.abc import Sequence
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from plait.config.fields import read_fields
from plait.config.source import ModelSource
from plait.protocol.errors import ConfigError, RequestError

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_SETTINGS = ("tokenizer_config.json", "special_tokens_map.json", "added_tokens.json", "chat_template.jinja")
_FILES = (*_VOCABULARIES, *_SETTINGS, "merges.txt", "config.json")
_BYTE_TOKEN = re.compile(r"<0x([0-9A-F]{2})>")
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
# Byte-level vocabularies write printable bytes as themselves, and the others as the characters from U+0100 on.
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(byte for byte in range(256) if byte not in _PRINTABLE)
}


class Tokenizer:
    def __init__(self, source: ModelSource, context_length: int) -> None:
        source.fetch(_FILES)
        self.published = _load(source)
        self._backend = self.published.backend_tokenizer
        self._backend.no_truncation()
        self._backend.no_padding()
        self._context_length = context_length
        self._bos: int | None = self.published.bos_token_id
        self._wants_bos = read_fields(source.folder / "tokenizer_config.json").flag("add_bos_token")
        self.eos_id: int | None = self.published.eos_token_id
        added = self._backend.get_added_tokens_decoder()
        self.special_ids = frozenset(token for token, entry in added.items() if entry.special)

    def encode_raw(self, text: str) -> list[int]:
        """A prompt that no template has framed. It gets the BOS that its model needs, once."""
        ids = self.encode(text, add_special_tokens=True)
        if self._bos is None:
            return ids
        if ids[:2] == [self._bos] * 2 and self.encode("", add_special_tokens=True)[:1] == [self._bos]:
            return ids[1:]
        return [self._bos, *ids] if self._wants_bos and ids[:1] != [self._bos] else ids

    def encode(self, text: str, add_special_tokens: bool = False) -> list[int]:
        limit = self._context_length
        if len(text) > 8 * limit and len(text) > self._longest_token * limit:
            raise RequestError(
                f"This model's maximum context length is {limit} tokens, but the prompt has {len(text)} characters, "
                f"which make at least {len(text) // self._longest_token} tokens; shorten it."
            )
        try:
            text.encode()
        except UnicodeEncodeError:
            raise RequestError("The prompt holds half of a surrogate pair; send valid Unicode.") from None
        [encoding] = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)  # frees the GIL
        return list(encoding.ids)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self._backend.decode(ids, skip_special_tokens=False))

    def token_text(self, token: int) -> str:
        """As it reads in the middle of a text, where a leading space is kept."""
        return self.decode([*self._anchor, token])[len(self.decode(self._anchor)) :]

    def token_bytes(self, token: int) -> bytes:
        """Exact, also for a token that is only part of a character."""
        text, piece = self.token_text(token), self._backend.id_to_token(token) or ""
        if "\ufffd" in text:
            if match := _BYTE_TOKEN.fullmatch(piece):
                return bytes.fromhex(match[1])
            if all(character in _BYTE_OF for character in piece):
                return bytes(_BYTE_OF[character] for character in piece)
        return text.encode()

    @cached_property
    def _anchor(self) -> list[int]:
        return self.encode("a")

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self._backend.get_vocab()))


def _load(source: ModelSource) -> Any:
    from transformers import AutoTokenizer

    way_out = "restore its tokenizer files, or use skip_tokenizer_init and give token ids"
    paths = [path for name in _FILES if (path := source.folder / name).is_file()]
    if not any(path.name in _VOCABULARIES for path in paths):
        raise ConfigError(f"{source.name} has no tokenizer; {way_out}.")
    with TemporaryDirectory() as clean:
        for path in paths:
            _copy_without_bom(path, Path(clean, path.name))
        try:
            tokenizer = AutoTokenizer.from_pretrained(clean, trust_remote_code=False)
            tokenizer.backend_tokenizer  # noqa: B018 (a tokenizer written in Python has none)
        except Exception as error:  # tokenizers raises plain exceptions
            cause = (str(error).strip() or type(error).__name__).splitlines()[0].replace(clean, source.name)
            raise ConfigError(f"The tokenizer of {source.name} cannot be loaded ({cause[:300]}); {way_out}.") from None
    return tokenizer


def _copy_without_bom(path: Path, target: Path) -> None:
    """transformers refuses a byte order mark in JSON, and would put a template's into every prompt."""
    if path.suffix == ".model":
        shutil.copyfile(path, target)
        return
    data = path.read_bytes()
    encoding = "utf-16" if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    target.write_bytes(data.decode(encoding, errors="replace").encode())
