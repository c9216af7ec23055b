from torch import Tensor

from plait.config.activation import activation_of
from plait.layers.kit import Kit
from plait.layers.linear import Around, Contract, Expand, projection
from plait.layers.splits import cut_of
from plait.layers.weights import sections
from plait.state.context import StepContext


class GatedMLP:
    """The block down(activation(gate(u)) * up(u))."""

    def __init__(
        self,
        kit: Kit,
        name: str,
        around: Around,
        *,
        width: int | None = None,
        bias: bool = False,
        fused: str | None = None,
    ) -> None:
        """A checkpoint may hold gate and up as one module, which `fused` names."""
        width = width or kit.spec.fields.size("intermediate_size")
        cut = cut_of(kit, width, f"{name}.down_proj.weight")
        halves = [projection(kit, f"{name}.{half}", width, cut.unit, cut.order) for half in ("gate_proj", "up_proj")]
        halves = sections(f"{name}.{fused}.weight", halves) if fused else halves
        self._gate_up = Expand(kit, halves, around.before, bias=bias, gate=activation_of(kit.spec.fields))
        self._down = Contract(kit, f"{name}.down_proj", width, around, cut, bias=bias)

    def __call__(self, x: Tensor, context: StepContext) -> Tensor:
        return self.onto(x, x)

    def onto(self, x: Tensor, residual: Tensor) -> Tensor:
        return self._down(self._gate_up(x), residual)

    def part(self, x: Tensor) -> Tensor:
        """This rank's term of the block's result, for a later block to add its own to."""
        return self._down.part(self._gate_up(x), x)
