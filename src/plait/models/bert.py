"""BERT, DistilBERT and the RoBERTas, whose wiring differs only in their classifiers."""

from plait.config.activation import Activation
from plait.config.pooling import Dense, label_count
from plait.layers.encoder import Encoder
from plait.layers.kit import Kit

_CLASSIFIERS: dict[str, tuple[str, Activation, str]] = {  # two projections, and what comes between
    "bert": ("pooler.dense", "tanh", "classifier"),
    "distilbert": ("pre_classifier", "relu", "classifier"),
    "roberta": ("classifier.dense", "tanh", "classifier.out_proj"),
}


def build(kit: Kit) -> Encoder:
    first, activation, second = _CLASSIFIERS.get(kit.spec.kin.name, _CLASSIFIERS["bert"])
    return Encoder(kit, [Dense(first, kit.spec.hidden_size, activation), Dense(second, label_count(kit.spec.fields))])
