from torch import Tensor

from plait.config.fields import Fields
from plait.layers.kit import Kit
from plait.layers.linear import Around, Contract, Expand, projection
from plait.ops.types import Activation
from plait.protocol.errors import ConfigError, shown
from plait.state.context import StepContext

_ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "swish": "silu", "gelu_pytorch_tanh": "gelu", "gelu_new": "gelu"}


def activation_of(fields: Fields, key: str = "hidden_act") -> Activation:
    name = fields.read(str, key, default="silu")
    if name not in _ACTIVATIONS:
        raise ConfigError(f"The activation {shown(name)} is not supported; use a model with silu or gelu_pytorch_tanh.")
    return _ACTIVATIONS[name]


class GatedMLP:
    """The block down(activation(gate(u)) * up(u))."""

    def __init__(
        self, kit: Kit, name: str, around: Around, gate: Activation, *, width: int | None = None, bias: bool = False
    ) -> None:
        width = width or kit.spec.fields.size("intermediate_size")
        halves = [projection(kit, f"{name}.{half}", width) for half in ("gate_proj", "up_proj")]
        self._gate_up = Expand(kit, halves, around.before, bias=bias, gate=gate)
        self._down = Contract(kit, f"{name}.down_proj", width, around, bias=bias)

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        return self.onto(x, x)

    def onto(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down(self._gate_up(x), residual)
