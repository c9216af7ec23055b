"""plait's tokenizer without an engine."""

from plait.text.published import loading
from plait.text.tokenizer import Tokenizer


def tokenizer_from(source, context_length):
    with loading(source) as published:
        return Tokenizer(published(), context_length)
