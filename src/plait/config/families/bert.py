from itertools import product

from plait.config.conventions import ENCODER
from plait.config.families import Family


def named(*stems: str) -> tuple[str, ...]:
    return tuple(map("".join, product(stems, ("Model", "ForSequenceClassification", "ForMaskedLM", "ForPreTraining"))))


RENAMES = {r"^(bert|roberta|distilbert)\.": "", r"\.gamma$": ".weight", r"\.beta$": ".bias"}

FAMILY = Family(
    (*named("Bert"), "Contriever"),
    defaults={
        **ENCODER,
        "hidden_act": "gelu",
        "layer_norm_eps": 1e-12,
        "type_vocab_size": 2,
        "max_position_embeddings": 512,
    },
    renames=RENAMES,
)
