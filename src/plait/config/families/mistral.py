from functools import partial

from plait.config.families import Family, llama
from plait.config.fields import Fields
from plait.config.routing import plain_routing

FAMILY = Family(
    "mistral",
    ("MistralForCausalLM",),
    defaults={"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    nested_defaults={**llama.FAMILY.nested_defaults, "intermediate_size": 14336},
)


MIXTRAL = Family(
    "mixtral",
    ("MixtralForCausalLM",),
    defaults={"num_key_value_heads": 8, "max_position_embeddings": 131072, "rope_theta": 1e6, "rms_norm_eps": 1e-5},
    built_as="mistral",
    routing=partial(plain_routing, width_key="intermediate_size"),
    renames={
        r"\.block_sparse_moe\.": ".mlp.",
        r"\.w1\.": ".gate_proj.",
        r"\.w2\.": ".down_proj.",
        r"\.w3\.": ".up_proj.",
    },
)

_PARAMS_KEYS = {
    "dim": "hidden_size",
    "hidden_dim": "intermediate_size",
    "n_kv_heads": "num_key_value_heads",
    "tied_embeddings": "tie_word_embeddings",
    "vision_encoder": "vision_config",
}


def from_params(params: Fields) -> Fields:
    """Mistral's own format of a config, as the usual one."""
    values = {_PARAMS_KEYS.get(key, key): value for key, value in params.values.items()}
    implied = {"architectures": (MIXTRAL if params.has("moe") else FAMILY).architectures, "sliding_window": None}
    return Fields({**implied, **params.section("moe").values, **values}, params.origin)
