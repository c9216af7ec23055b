"""A `Chat` for each family, and ways to read its replies."""

from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import llguidance

from plait.config.engine import EngineConfig
from plait.config.source import ModelSource
from plait.text.chat import Chat, ChatOptions
from tests.support.dialects import SAMPLES, TOOLS, joined
from tests.support.tokenizers import tokenizer_from

HELLO = [{"role": "user", "content": "Hello"}]


def loaded(published):
    with TemporaryDirectory() as folder:
        published.save_pretrained(folder)
        return tokenizer_from(ModelSource(folder, Path(folder), on_hub=False), context_length=100_000)


@cache
def tokenizer_of(family):
    return loaded(SAMPLES[family].tokenizer())


def chat_of(family, **config):
    return Chat(tokenizer_of(family), EngineConfig(model_path="tiny", **config))


def frame_of(family, messages=HELLO, **options):
    return chat_of(family).prompt(messages, ChatOptions(**{"tools": TOOLS} | options)).frame


def read(frame, pieces, complete=True, bound=False):
    reader = frame.reader(bound)
    parts = [part for piece in ([pieces] if isinstance(pieces, str) else pieces) for part in reader.push(piece)]
    parts += reader.finish(complete)
    assert all(part.text for part in parts)
    return joined(parts)


@cache
def guidance(tokenizer):
    return llguidance.LLTokenizer(tokenizer.backend.to_str(), eos_token=[tokenizer.eos_id])


def matcher_of(tokenizer, lark):
    matcher = llguidance.LLMatcher(guidance(tokenizer), llguidance.LLMatcher.grammar_from_lark(lark), log_level=0)
    assert not matcher.is_error(), matcher.get_error()
    return matcher


def accepts(tokenizer, lark, text):
    matcher, ids = matcher_of(tokenizer, lark), tokenizer.encode(text)
    return matcher.try_consume_tokens(ids) == len(ids) and matcher.is_accepting()
