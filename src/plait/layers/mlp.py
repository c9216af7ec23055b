from torch import Tensor

from plait.layers.kit import Kit
from plait.layers.linear import Contract, Expand
from plait.ops.types import Norm
from plait.state.context import StepContext


class GatedMLP:
    """x + down(silu(gate(u)) * up(u)), where u = norm(x)."""

    def __init__(self, kit: Kit, name: str, norm: Norm, width: int, *, bias: bool) -> None:
        halves = {f"{name}.gate_proj": width, f"{name}.up_proj": width}
        self._gate_up = Expand(kit, halves, norm, bias=bias, gated=True)
        self._down = Contract(kit, f"{name}.down_proj", width, kit.spec.hidden_size, bias=bias)

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        return self._down(self._gate_up(x), residual=x)
