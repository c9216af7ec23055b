"""The activations that ops compute, and the names that configs have for them."""

from typing import Literal

from plait.config.fields import Fields
from plait.protocol.errors import Unsupported, shown

Activation = Literal["silu", "gelu", "exact_gelu", "relu", "sigmoid", "tanh"]  # gelu in its tanh form

_NAMES: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu": "exact_gelu", "relu": "relu"}
_NAMES |= dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), "gelu")


def activation_name(text: Fields) -> str:
    keys = ("hidden_activation", "hidden_act", "mlp_hidden_act", "activation_function", "activation")
    return str(text.read(str, *keys, default="silu"))


def activation_of(text: Fields) -> Activation:
    if (name := activation_name(text)) not in _NAMES:
        raise Unsupported(f"The activation {shown(name)} is not supported; use a model with {', '.join(_NAMES)}.")
    return _NAMES[name]
