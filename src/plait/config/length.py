"""How long a model's context is, and the guard against asking for more."""

import logging
import os

from plait.config.fields import Fields
from plait.config.rope import stretched, trained_length
from plait.protocol.errors import ConfigError

_OPT_INS = ("PLAIT_ALLOW_LONGER_CONTEXT", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN")


def derived_length(text: Fields) -> int:
    return max(stretched(text, trained_length(text)) - reserved_positions(text), 1)


def reserved_positions(text: Fields) -> int:
    """RoBERTa and its kin number their tokens on from the padding's id."""
    return text.size("pad_token_id", default=1, least=0) + 1 if text.flag("positions_follow_padding") else 0


def longer_context_allowed() -> bool:
    return any(os.environ.get(name, "").lower() in ("1", "true") for name in _OPT_INS)


def context_length(derived: int, wanted: int | None) -> int:
    if wanted is not None and wanted > derived:
        problem = f"context_length {wanted} is more than the {derived} tokens that this model was made for"
        if not longer_context_allowed():
            raise ConfigError(f"{problem}; lower it, or set {_OPT_INS[0]}=1 to accept worse output.")
        logging.getLogger(__name__).warning("%s, so output may be worse.", problem)
    return wanted or derived
