"""Texts and pairs of texts to encode, tokenized together and perhaps cut short."""

from collections.abc import Sequence
from typing import Any

from plait.text.chat import Prompt
from plait.text.tokenizer import Tokenizer

Passage = str | tuple[str, str]


def tokenize_passages(
    tokenizer: Tokenizer, passages: Sequence[Passage], cut_at: int | None, cut_any: bool, raw: bool
) -> list[Prompt]:
    """Texts are cut to `cut_at` tokens, but unless `cut_any`, not those that are past the context.

    If they are `raw`, they get the BOS that their model needs.
    """
    backend, typed = tokenizer.backend, "token_type_ids" in tokenizer.published.model_input_names
    clip = tokenizer.clipped if cut_any else tokenizer.checked
    inputs = [clip(own) if isinstance(own, str) else tuple(map(clip, own)) for own in passages]
    prompts = []
    for own, encoding in zip(inputs, backend.encode_batch_fast(inputs), strict=True):
        if cut_at and cut_at < len(encoding) and (cut_any or len(encoding) <= tokenizer.context_length):
            encoding = _cut(backend, [own] if isinstance(own, str) else list(own), cut_at)
        types = encoding.type_ids if typed and not isinstance(own, str) else []
        ids = tokenizer.with_bos(encoding.ids) if raw else encoding.ids
        prompts.append(Prompt(ids, second_text=types.index(1) if 1 in types else None))
    return prompts


def _cut(backend: Any, texts: list[str], limit: int) -> Any:
    """As transformers does it: the special tokens stay, and the longer text of a pair gives way first."""
    room = max(limit - backend.num_special_tokens_to_add(len(texts) == 2), len(texts))
    parts = [backend.encode(text, add_special_tokens=False) for text in texts]
    *shorter, longer = sorted(parts, key=len)
    for part in shorter:
        part.truncate(room // 2)
    longer.truncate(room - sum(map(len, shorter)))
    return backend.post_process(*parts)
