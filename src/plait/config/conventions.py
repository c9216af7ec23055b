"""What a `model_type` implies and its configs do not say, put as the fields that would say it.

A family that plait builds has its own defaults, in `plait.config.families`.
"""

from collections.abc import Mapping
from typing import Any

from plait.config.fields import Fields

ENCODER = {"is_causal": False}
PADDED_POSITIONS = {**ENCODER, "positions_follow_padding": True}
SINKS = {"add_swa_attention_sink_bias": True, "add_full_attention_sink_bias": True}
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
NESTED_DEFAULTS: dict[str, Mapping[str, Any]] = {  # a whole config that lacks these is broken
    "llama": {
        "num_hidden_layers": 32,
        "hidden_size": 4096,
        "num_attention_heads": 32,
        "intermediate_size": 11008,
        "vocab_size": 32000,
    },
}
NESTED_DEFAULTS["mistral"] = {**NESTED_DEFAULTS["llama"], "intermediate_size": 14336}
MISTRAL_KEYS = {  # of its own format, params.json
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
}


def unstated(model_type: str, text: Fields) -> Mapping[str, Any]:
    if model_type == "baichuan":
        return {"alibi": text.size("hidden_size") != 4096}
    return _IMPLIED.get(model_type, {})


def from_mistral_format(params: Fields) -> Fields:
    values = {MISTRAL_KEYS.get(key, key): value for key, value in params.values.items()}
    architecture = "MixtralForCausalLM" if params.has("moe") else "MistralForCausalLM"
    implied = {"architectures": [architecture], "sliding_window": None}
    return Fields({**implied, **params.section("moe").values, **values}, params.origin)
