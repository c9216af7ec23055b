"""BERT, and the many embedding models and cross-encoders that are made from it."""

from plait.config.pooling import Dense, label_count
from plait.layers.encoder import Encoder
from plait.layers.kit import Kit


def build(kit: Kit) -> Encoder:
    first = Dense("pooler.dense", kit.spec.hidden_size, "tanh")
    return Encoder(kit, [first, Dense("classifier", label_count(kit.spec.fields))])
