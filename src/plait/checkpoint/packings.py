"""Recognizes how each library packs a quantized weight, from the names, types and shapes of its module's tensors."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from plait.checkpoint.files import FLOATS, StoredTensor, mismatched
from plait.checkpoint.packed import PackedTensor, Plane
from plait.config.formats import Code, Format, has_kernels
from plait.config.quantization import Quantization
from plait.ops.reference.quantized import unpaired
from plait.protocol.errors import ConfigError, shown

# plait scales inputs as they come, or leaves them wide, so it has no use for the scales that were calibrated for them.
_UNREAD = (
    *("input_scale", "input_scale_ub", "input_zero_point", "input_global_scale", "activation_scale"),
    "weight_shape",  # which the config gives too
)
_READ = (
    *("weight", "weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_global_scale"),
    *("weight_zero_point", "weight_g_idx", "qweight", "qzeros", "scales", "g_idx"),
)
PARTS = re.compile(rf"\.({'|'.join(_READ + _UNREAD)})$")  # of a module that may be quantized
_AWQ_NIBBLES = [0, 4, 1, 5, 2, 6, 3, 7]  # where a word has each of its eight outputs


def holds_packed(tensors: Mapping[str, StoredTensor], name: str) -> bool:
    """Whether codes of that weight lie under another name."""
    return any(name.removesuffix("weight") + part in tensors for part in ("weight_packed", "qweight"))


def take_packed(
    tensors: dict[str, StoredTensor], name: str, shape: tuple[int, ...], quantization: Quantization
) -> PackedTensor | None:
    """The weight of that name, if it is quantized. The tensors that hold it leave `tensors`; any others stay."""
    module = name.removesuffix("weight")
    if len(shape) != 2 or module == name or (name in tensors and tensors[name].dtype in FLOATS):
        return None
    if name not in tensors and not holds_packed(tensors, name):
        return None
    reader = _Module(tensors, module, (shape[0], shape[1]), quantization)
    packed = reader.transposed() if reader.has("qweight") else reader.row_by_row()
    for part in _UNREAD:
        tensors.pop(module + part, None)
    return packed


class _Module:
    def __init__(
        self, tensors: dict[str, StoredTensor], name: str, shape: tuple[int, int], quantization: Quantization
    ) -> None:
        self._tensors, self._name, self._shape, self._quantization = tensors, name, shape, quantization
        # With several schemes, which of them a module has is only a guess.
        self._needs = Quantization(quantization.method) if quantization.targeted else quantization

    def has(self, part: str) -> bool:
        return self._name + part in self._tensors

    def row_by_row(self) -> PackedTensor:
        """As all but AWQ and GPTQ store it."""
        tensor = self._take("weight_packed", "weight")
        code = self._code(tensor)
        bits, planes = Format(code).bits, {}
        planes["codes"] = self._packed(tensor, (1, 1), 1, bits)
        stored = self._take("weight_scale", "weight_scale_inv")  # both multiply
        planes["scales"] = scales = self._scales(stored, code)
        if code == "fp4" and stored.dtype == "F8_E4M3":
            power = -1 if self.has("weight_global_scale") else 1
            factor = self._take("weight_global_scale", "weight_scale_2")
            planes["factors"] = self._checked(Plane(_grid(factor), self._shape, decode=lambda x: x.float() ** power))
        if (self.has("weight_zero_point") or self._needs.zeros) and code.startswith("int"):
            planes["zeros"] = self._packed(_grid(self._take("weight_zero_point")), scales.cell, 0, bits)
        return self._whole(code, planes, "weight_g_idx")

    def transposed(self) -> PackedTensor:
        """AWQ packs its codes along the outputs and GPTQ along the inputs. Both pack zero points along the outputs."""
        tensor, zeros, stored = (self._take(part).viewed(_flipped) for part in ("qweight", "qzeros", "scales"))
        method, settings = self._quantization.method, self._quantization.settings
        for own in (tensor, zeros):
            if method not in ("awq", "gptq") or own.dtype != "I32":
                raise self._error(own, f"is packed in a way that {shown(method)} does not have")
        code = "int4" if method == "awq" else self._code(tensor)
        bits, scales = Format(code).bits, self._scales(stored, code)
        if method == "awq":
            planes = {"codes": self._packed(tensor, (1, 1), 0, 4, awq=True)}
            planes |= {"scales": scales, "zeros": self._packed(zeros, scales.cell, 0, 4, awq=True)}
            return self._whole(code, planes, "g_idx")
        # The first version takes one from each zero point of a word at once, so a zero borrows from its neighbour.
        second = settings.read(str, "checkpoint_format", "format", default="").lower().endswith("v2")
        ones = 0 if second else 0x11111111 if bits == 4 else 0x01010101
        planes = {"codes": self._packed(tensor, (1, 1), 1, bits), "scales": scales}
        return self._whole(code, planes | {"zeros": self._packed(zeros, scales.cell, 0, bits, ones=ones)}, "g_idx")

    def _whole(self, code: Code, planes: Mapping[str, Plane], groups: str) -> PackedTensor:
        inputs, group = self._shape[1], planes["scales"].cell[1]
        if group < inputs and not has_kernels(group):
            raise self._error(planes["scales"].tensor, f"implies groups of {group}, for which plait has no kernels")
        needed = self._needs.ordered and group < inputs
        order = self._order(self._take(groups), group) if needed or self.has(groups) else None
        return PackedTensor(self._shape, Format(code, group * (group < inputs), "zeros" in planes, order), planes)

    def _order(self, tensor: StoredTensor, group: int) -> bytes | None:
        """With activation order, the tensor gives each input's group."""
        plain = torch.arange(self._shape[1])
        if tensor.shape != plain.shape or tensor.dtype not in ("I32", "I64"):
            raise self._error(tensor, f"should hold a group's number for each of {len(plain)} inputs")
        groups, order = tensor.mapped().long().sort(stable=True)
        if not groups.equal(plain // group):
            raise self._error(tensor, f"does not put {group} inputs into each group")
        return None if order.equal(plain) else order.int().numpy().tobytes()

    def _code(self, tensor: StoredTensor) -> Code:
        inputs, width = self._shape[1], sum(tensor.shape[-1:])
        codes: dict[tuple[str, int], Code] = {
            ("F8_E4M3", inputs): "fp8",
            ("I8", inputs): "int8",
            ("U8", -(-inputs // 2)): "fp4",
            ("I32", -(-inputs // 4)): "int8",
            ("I32", -(-inputs // 8)): "int4",
        }
        if (tensor.dtype, width) not in codes:
            raise self._error(tensor, f"is no packing that plait knows of a weight of {self._shape}")
        return codes[tensor.dtype, width]

    def _scales(self, tensor: StoredTensor, code: Code) -> Plane:
        """The last group or block may be short, so their size is the config's where that fits."""
        grid, (place, matrices), (outputs, inputs) = _grid(tensor), tensor.serves, self._shape
        declared = self._quantization.scheme_of(self._name).cell
        rows, columns = (
            size if count <= 1 else span if span and -(-size // span) == count else max(size // count, 1)
            for size, count, span in zip((outputs * matrices, inputs), grid.shape, declared, strict=True)
        )
        decode: Callable[[Tensor], Tensor]
        if tensor.dtype in ("U8", "F8_E8M0"):
            decode = _powers_of_two
        elif tensor.dtype in FLOATS or (tensor.dtype == "F8_E4M3" and code == "fp4"):
            decode = Tensor.float if tensor.dtype in FLOATS else Tensor.detach
        else:
            raise self._error(tensor, "is of no type that scales have")
        if code == "fp4" and (rows > 1 or columns > 32):
            raise self._error(tensor, "should hold a scale for every 16 or 32 inputs of each row")
        return replace(self._checked(Plane(grid, (rows, columns), decode=decode), matrices), above=place * outputs)

    def _packed(
        self, tensor: StoredTensor, cell: tuple[int, int], axis: int, bits: int, awq: bool = False, ones: int = 0
    ) -> Plane:
        """Of codes, several of which may share an entry along that axis."""
        if tensor.dtype not in ("I32", "I8", "U8", "F8_E4M3"):
            raise self._error(tensor, "is of no type that codes have")
        count = (32 if tensor.dtype == "I32" else 8) // bits
        decode = partial(_unpacked, axis=axis, bits=bits, awq=awq, ones=ones)
        return self._checked(Plane(tensor, cell, (1, count) if axis else (count, 1), decode))

    def _checked(self, plane: Plane, matrices: int = 1) -> Plane:
        whole = plane.index((slice(0, self._shape[0] * matrices), slice(0, self._shape[1])))
        if plane.tensor.shape != tuple(own.stop for own in whole) or not plane.tensor.readable:
            raise self._error(plane.tensor, f"does not fit the weight of {self._shape} that the config implies")
        return plane

    def _take(self, *parts: str) -> StoredTensor:
        for part in filter(self.has, parts):
            return self._tensors.pop(self._name + part)
        raise mismatched(f"The checkpoint lacks {self._name + parts[0]!r}, which its quantized weight needs")

    def _error(self, tensor: StoredTensor, problem: str) -> ConfigError:
        return mismatched(f"{tensor.name[:200]!r} ({tensor.dtype}, {tensor.file_shape}) {problem}")


def _flipped(x: Tensor) -> Tensor:
    return x.permute(tuple(reversed(range(x.ndim))))


def _powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.int() << 23).view(torch.float32)


def _grid(tensor: StoredTensor) -> StoredTensor:
    """With two axes. A scale for the tensor may have none, those for rows one, and ModelOpt's for blocks four."""
    return tensor if len(tensor.shape) == 2 else tensor.viewed(lambda x: x.flatten(1) if x.ndim > 1 else x.view(-1, 1))


def _unpacked(entries: Tensor, axis: int, bits: int, awq: bool, ones: int) -> Tensor:
    """A code in each byte. The first of an entry lies in its lowest bits, and signed ones get the middle code added."""
    along = (entries + ones if ones else entries).movedim(axis, -1)
    codes = along.flatten().contiguous().view(torch.uint8).view(len(along), -1)
    codes = codes ^ 128 if entries.dtype == torch.int8 else codes
    codes = unpaired(codes) if bits == 4 else codes
    return (codes.unflatten(-1, (-1, 8))[..., _AWQ_NIBBLES].flatten(-2) if awq else codes).movedim(-1, axis)
