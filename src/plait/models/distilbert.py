"""DistilBERT: BERT without token types, under other tensor names."""

from plait.config.pooling import Dense, label_count
from plait.layers.encoder import Encoder
from plait.layers.kit import Kit


def build(kit: Kit) -> Encoder:
    first = Dense("pre_classifier", kit.spec.hidden_size, "relu")
    return Encoder(kit, [first, Dense("classifier", label_count(kit.spec.fields))])
