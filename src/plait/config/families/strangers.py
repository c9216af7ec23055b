"""What the configs of models that plait does not build imply and do not say."""

import re
from collections.abc import Mapping
from typing import Any

from plait.config.families import ENCODER, PADDED_POSITIONS, SINKS
from plait.config.fields import Fields

_IMAGES: dict[str, Any] = {"vision_config": {}}
_AUDIO: dict[str, Any] = {"audio_config": {}}
_SLIDING_PREDICTION = {"mtp_slides": True}

_IMPLIED: dict[str, Mapping[str, Any]] = {
    "falcon": {"multi_query": True, "activation": "gelu"},
    "bloom": {"alibi": True, "activation": "gelu"},
    "whisper": _AUDIO,
    "phi4mm": _IMAGES | _AUDIO,
    **dict.fromkeys(("llava", "llava_llama", "llava_mistral", "llava_qwen", "phi3_v"), _IMAGES),
    **dict.fromkeys(("granite_swa", "granitemoe_swa"), SINKS),
    **dict.fromkeys(("mpnet", "longformer", "xlm-roberta", "xlm-roberta-xl", "camembert"), PADDED_POSITIONS),
    **dict.fromkeys(("mimo_v2", "mimo_v2_flash", "step3p5"), _SLIDING_PREDICTION),
    "modernbert": ENCODER,
}


def unstated(model_type: str, text: Fields) -> Mapping[str, Any]:
    if model_type == "baichuan":
        return {"alibi": text.size("hidden_size") != 4096}
    return _IMPLIED.get(model_type, {})


def is_flat(architecture: str) -> bool:
    """Whether the top level describes the language model, whatever is nested in it."""
    return bool(re.fullmatch(r"Llava.*ForCausalLM", architecture))
