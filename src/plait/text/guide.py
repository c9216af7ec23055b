"""Where one request stands in its grammar and in its thinking budget, and so which tokens it may take next."""

import json
import re
from collections.abc import Callable
from copy import copy
from functools import lru_cache
from typing import NamedTuple

import numpy as np
from llguidance import LLMatcher, LLTokenizer, TokenizerWrapper
from numpy.typing import NDArray

from plait.protocol.masking import Opening
from plait.protocol.request import Budget

_PLAIN = re.compile(r'^[^"\\\x00-\x1f\x7f\udc80-\udcff]+')  # whole characters that JSON does not escape
_LONE_SCHEMA = re.compile(r"start: [^%\n]*%json (\{.*\})\)*(\nTEXT_\d+: .*)?")  # a thought may lead, but no calls
_PICKY = re.compile(r'"pattern":"|"patternProperties":|"propertyNames":|\\udbff\\udfff')  # the last is the probe's
_NO_TEXT = b"\xff"  # stands for special and unused tokens; no string takes it


class Sheet:
    """The masks of a step: the one for sample i is row 1 + i."""

    def __init__(self, numbers: NDArray[np.int32], masks: NDArray[np.int32]) -> None:
        self.numbers, self.bytes = numbers.data, masks.view(np.uint8)
        self.address, self.row_bytes = masks.ctypes.data, masks[0].nbytes


class Shapes:
    """Near a string's `maxLength` llguidance walks most of the vocabulary, though it only counts plain characters.

    So a second matcher follows the reply in the few shapes that tokens have once their leading plain characters are
    all "a". In such a string its mask fixes the real one.
    """

    def __init__(self, whole: LLTokenizer) -> None:
        texts = [_NO_TEXT if whole.is_special_token(i) else whole.decode_bytes([i]) for i in range(whole.vocab_size)]
        self._texts = [_NO_TEXT if text == b"<[%d]>" % token else text for token, text in enumerate(texts)]
        self._places = {bytes([byte]): byte for byte in range(256)}
        decoded = (text.decode(errors="surrogateescape") for text in self._texts)
        shapes = (_PLAIN.sub(lambda run: "a" * run.end(), text).encode(errors="surrogateescape") for text in decoded)
        self._place_of = np.array([self._places.setdefault(shape, len(self._places)) for shape in shapes])
        self._first = -(-len(texts) // 8) * 8  # shapes come after the real ids, by which a grammar names markers
        self.tokens, self.eos_token_id, self.bos_token_id = [b""] * self._first + [*self._places], whole.eos_token, None
        self.tokenizer = LLTokenizer(TokenizerWrapper(self), slices=[])
        self._probe, self._spread = self('\U0010ffff":'.encode()), lru_cache(512)(self._of_tokens)

    def __call__(self, text: bytes) -> list[int]:
        return [self._first + self._places[text]] if text in self._places else [self._first + byte for byte in text]

    @staticmethod
    def suit(grammar: str) -> bool:
        """Whether it bounds a string, and a value that takes the probe can only be a string of any characters."""
        if '"maxLength":' not in grammar or _PICKY.search(grammar) or not (found := _LONE_SCHEMA.fullmatch(grammar)):
            return False
        nodes: list[dict[str, object]] = []
        json.loads(found[1].replace('{"type":"null"}', "0"), object_hook=nodes.append)  # null is no rival to a string
        unions = [node.get(key) for node in nodes for key in ("anyOf", "oneOf")]
        return all(len(union) - union.count(0) < 2 for union in unions if isinstance(union, list))

    def take(self, second: LLMatcher, token: int) -> None:
        second.consume_tokens([token] if (text := self._texts[token]) == _NO_TEXT else self(text))

    def write(self, second: LLMatcher, mask: NDArray[np.uint8]) -> bool:
        """Only in a string value with room left: it takes the probe's four-byte character, but not the colon."""
        if inside := second.validate_tokens(self._probe) in (4, 5):
            own = self._spread(second.compute_bitmask()[self._first // 8 :])
            mask[: len(own)], mask[len(own) :] = own, 0
        return inside and not second.is_error()

    def _of_tokens(self, shapes: bytes) -> NDArray[np.uint8]:
        allowed = np.unpackbits(np.frombuffer(shapes, np.uint8), bitorder="little")
        return np.packbits(allowed.take(self._place_of), bitorder="little")


class _Thinking(NamedTuple):
    """Follows a thought through its tokens' bytes. Immutable, so that each draft has its own."""

    budget: Budget
    decode: Callable[[list[int]], bytes]
    inside: bool
    spent: int = 0
    closed: int = 0  # of the closer's tokens, those that have been forced
    tail: bytes = b""

    @property
    def forced(self) -> int | None:
        closing = self.budget.closing
        return closing[self.closed % len(closing)] if self.inside and self.spent >= self.budget.tokens else None

    def after(self, token: int) -> "_Thinking":
        budget, tail = self.budget, self.tail + self.decode([token])
        if not self.inside:
            return _Thinking(budget, self.decode, budget.opener in tail, self.spent, 0, tail[-len(budget.opener) :])
        if budget.closer in tail:
            return _Thinking(budget, self.decode, False, self.spent)  # a second thought gets only what is left
        closed = self.closed + 1 if token == self.forced else 0
        return _Thinking(budget, self.decode, True, self.spent + 1, closed, tail[-len(budget.closer) :])


class Guide:
    def __init__(self, opening: Opening, matchers: list[LLMatcher], tokenizer: LLTokenizer, shapes: Shapes) -> None:
        self._matcher, self._second = [*(matcher.deep_copy() for matcher in matchers), None, None][:2]
        self._shapes, self._stop_ids, budget = shapes, opening.stop_ids, opening.budget
        self._thinking = _Thinking(budget, tokenizer.decode_bytes, budget.inside) if budget else None
        self._text_stops = [token for token in self._stop_ids if not tokenizer.is_special_token(token)]
        self._ended = False
        self.strikes = 0  # for slow masks

    @property
    def error(self) -> str:
        return self._matcher.get_error() if self._matcher else ""

    def take(self, tokens: list[int]) -> None:
        for token in tokens:
            self._ended |= token in self._stop_ids
            if self._matcher and not self._ended:
                self._matcher.consume_token(token)
            if self._second and not self._ended:
                self._shapes.take(self._second, token)
            if self._thinking:
                self._thinking = self._thinking.after(token)

    def fill(self, sheet: Sheet, first: int, drafts: tuple[list[int], list[int]] | None) -> None:
        """Writes the masks of a row's root and of its `drafts`: the nodes' tokens and parents."""
        if not self._ended:
            self._write(sheet, first)
            if drafts:
                self._below(sheet, first, *drafts, 0)

    def _below(self, sheet: Sheet, first: int, tokens: list[int], parents: list[int], parent: int) -> None:
        """Drafts are followed on copies, one for each leaf, since llguidance's `rollback` keeps its last mask.

        It knows that mask only by lexer state and row number, which another branch can share. A mask after the rollback
        would not replace it where bytes are forced.
        """
        nodes = [n for n in range(parent + 1, len(tokens)) if parents[n] == parent and self._goes_on(tokens[n])]
        for node in nodes:
            ahead = self if parent and node == nodes[-1] else self._fork()
            ahead.take([tokens[node]])
            ahead._write(sheet, first + node)
            ahead._below(sheet, first, tokens, parents, node)
            if ahead.error:  # its mask allows only the end, which would pass for a finished reply
                self._matcher = ahead._matcher

    def _goes_on(self, draft: int) -> bool:
        """Nothing is sampled after a draft that stops the reply or that the grammar bars, so it needs no mask."""
        return draft not in self._stop_ids and (not self._matcher or self._matcher.validate_tokens([draft]) == 1)

    def _fork(self) -> "Guide":
        fork = copy(self)
        fork._matcher, fork._second = (own.deep_copy() if own else None for own in (self._matcher, self._second))
        return fork

    def _write(self, sheet: Sheet, sample: int) -> None:
        matcher, forced, row = self._matcher, self._thinking.forced if self._thinking else None, 1 + sample
        if matcher and not (self._second and self._shapes.write(self._second, sheet.bytes[row])):
            matcher.unsafe_compute_mask_ptr(sheet.address + row * sheet.row_bytes, sheet.row_bytes)
        elif not matcher and forced is None:
            return
        sheet.numbers[sample] = row
        if forced is not None or self._text_stops:
            self._narrow(sheet.bytes[row], forced)

    def _narrow(self, mask: NDArray[np.uint8], forced: int | None) -> None:
        """But never to nothing: a character may have to end before a closer can follow."""
        matcher = self._matcher
        if forced is not None and (not matcher or mask[forced // 8] >> forced % 8 & 1):
            mask[:], mask[forced // 8] = 0, 1 << forced % 8
        elif matcher and not matcher.is_accepting():  # llguidance takes these stops for text
            without = mask.copy()
            for token in self._text_stops:
                without[token // 8] &= 255 ^ 1 << token % 8
            mask[:] = without if without.any() else mask
