from dataclasses import replace
from itertools import product

from plait.config.families import ENCODER, PADDED_POSITIONS, Family


def _named(*stems: str) -> tuple[str, ...]:
    return tuple(map("".join, product(stems, ("Model", "ForSequenceClassification", "ForMaskedLM", "ForPreTraining"))))


_COMMON = {**ENCODER, "layer_norm_eps": 1e-12, "max_position_embeddings": 512}

FAMILY = Family(
    "bert",
    _named("Bert"),
    defaults={**_COMMON, "hidden_act": "gelu", "type_vocab_size": 2},
    built_as="bert",
    renames={r"^(bert|roberta|distilbert)\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"},
)
CONTRIEVER = replace(FAMILY, name="contriever", architectures=("Contriever",), embeds_by="mean")
ROBERTA = replace(
    FAMILY,
    name="roberta",
    architectures=_named("Roberta", "XLMRoberta", "Camembert"),
    defaults={**FAMILY.defaults, **PADDED_POSITIONS},
)
DISTILBERT = replace(
    FAMILY,
    name="distilbert",
    architectures=_named("DistilBert"),
    defaults={**_COMMON, "activation": "gelu"},
    renames={
        **FAMILY.renames,
        r"^transformer\.": "encoder.",
        r"\.q_lin\.": ".self.query.",
        r"\.k_lin\.": ".self.key.",
        r"\.v_lin\.": ".self.value.",
        r"\.out_lin\.": ".output.dense.",
        r"\.sa_layer_norm\.": ".attention.output.LayerNorm.",
        r"\.ffn\.lin1\.": ".intermediate.dense.",
        r"\.ffn\.lin2\.": ".output.dense.",
        r"\.output_layer_norm\.": ".output.LayerNorm.",
    },
)
