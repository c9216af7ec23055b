from torch import Tensor

from plait.config.fields import Fields
from plait.layers.kit import Kit
from plait.layers.linear import Around, Contract, Expand, projection
from plait.ops.types import Activation
from plait.protocol.errors import ConfigError, shown

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def activation_of(fields: Fields, key: str = "hidden_act") -> Activation:
    name = fields.read(str, key, default="silu")
    if name not in _ACTIVATIONS:
        raise ConfigError(f"The activation {shown(name)} is not supported; use a model with silu or gelu_pytorch_tanh.")
    return _ACTIVATIONS[name]


class GatedMLP:
    """The block down(activation(gate(u)) * up(u))."""

    def __init__(
        self, kit: Kit, name: str, around: Around, gate: Activation, *, widened: int = 1, bias: bool = False
    ) -> None:
        width = kit.spec.fields.size("intermediate_size") * widened
        halves = [projection(kit, f"{name}.{half}", width) for half in ("gate_proj", "up_proj")]
        self._gate_up = Expand(kit, halves, around.before, bias=bias, gate=gate)
        self._down = Contract(kit, f"{name}.down_proj", width, around, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._gate_up(x), residual=x)
