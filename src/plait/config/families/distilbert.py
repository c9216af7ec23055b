from plait.config.conventions import ENCODER
from plait.config.families import Family, bert

FAMILY = Family(
    bert.named("DistilBert"),
    defaults={**ENCODER, "activation": "gelu", "layer_norm_eps": 1e-12, "max_position_embeddings": 512},
    renames={
        **bert.RENAMES,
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
