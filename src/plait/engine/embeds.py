"""A caller's `input_embeds`, checked."""

from operator import length_hint
from typing import Any

import numpy as np
from numpy.typing import NDArray

from plait.config.spec import ModelSpec
from plait.protocol.errors import RequestError, shown
from plait.text.chat import Prompt

_LARGEST = 65504  # that float16 holds
_READS_IDS = ("hidden_size_per_layer_input", "ngram_vocab_size_ratio", "oe_vocab_size_ratio")


def is_batch(embeds: Any) -> bool:
    """One prompt's are [tokens, width]."""
    try:
        return len(embeds[0][0]) >= 0
    except (TypeError, LookupError):
        return False


def embeds_prompt(spec: ModelSpec, embeds: Any, ids: list[int] | None) -> Prompt:
    """`ids` serve whatever reads tokens and not their embeddings. Without them, zeros stand in."""
    if (count := length_hint(embeds)) > spec.context_length:
        raise RequestError(
            f"This model's maximum context length is {spec.context_length} tokens, but input_embeds has {count} rows; "
            "shorten it."
        )
    if (rows := _matrix(embeds)) is None or rows.shape[1] != spec.hidden_size:
        given = shown(embeds) if rows is None else f"of shape {rows.shape}"
        raise RequestError(f"input_embeds must have a row of {spec.hidden_size} numbers for each token, not {given}.")
    if not (np.abs(rows) <= _LARGEST).all():
        raise RequestError(f"input_embeds holds NaN, or a number beyond {_LARGEST}; send finite embeddings.")
    if ids is None and any(map(spec.fields.says, _READS_IDS)):
        raise RequestError("This model reads a token's id as well as its embedding; give input_ids with input_embeds.")
    if ids is not None and len(ids) != len(rows):
        raise RequestError(f"input_embeds has {len(rows)} rows for {len(ids)} input_ids; give one for each.")
    return Prompt(ids or [0] * len(rows), embeds=rows.astype(np.float32).tobytes(), has_ids=ids is not None)


def _matrix(embeds: Any) -> NDArray[Any] | None:
    try:
        rows = np.asarray(embeds.detach().float().cpu() if hasattr(embeds, "detach") else embeds)
    except (TypeError, ValueError, RuntimeError):
        return None
    return rows if rows.ndim == 2 and rows.dtype.kind in "fiu" else None
