"""RoBERTa, XLM-RoBERTa and CamemBERT: BERT, with positions that count on from the padding's id."""

from plait.config.pooling import Dense, label_count
from plait.layers.encoder import Encoder
from plait.layers.kit import Kit


def build(kit: Kit) -> Encoder:
    first = Dense("classifier.dense", kit.spec.hidden_size, "tanh")
    return Encoder(kit, [first, Dense("classifier.out_proj", label_count(kit.spec.fields))])
