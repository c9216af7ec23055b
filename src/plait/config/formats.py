"""The few packed forms in which plait keeps weights, however a checkpoint stores them."""

import math
from dataclasses import dataclass, replace
from typing import Literal

Code = Literal["int8", "int4", "fp8", "fp4"]  # the last two are E4M3 and E2M1
BITS: dict[Code, int] = {"int8": 8, "int4": 4, "fp8": 8, "fp4": 4}
FP8_MAX = 448.0
SMALLEST_GROUP = 16
PADDING = 128  # on a GPU, a packed row has a multiple of so many inputs


@dataclass(frozen=True)
class Format:
    code: Code
    group: int = 0  # neighbouring inputs that share a scale; 0: all of a row
    zeros: bool = False  # whether each group has a zero point of its own
    order: bytes | None = None  # int32; the input that each column meets, if columns were sorted into their groups

    @property
    def bits(self) -> int:
        return BITS[self.code]

    @property
    def weight_bytes(self) -> float:
        """Of one weight, with its share of the scale and the zero point."""
        return self.bits / 8 + (4 / (self.groups_per_word * self.group) if self.group else 0)

    def from_input(self, first: int) -> "Format":
        """For the columns from that one on. Groups that are cut there become smaller ones with the same scales."""
        group = self.group and math.gcd(self.group, first)
        return replace(self, group=group if has_kernels(group) else SMALLEST_GROUP)

    @property
    def groups_per_word(self) -> int:
        """Those whose scales and zero points share 32 bits on a GPU, where no word may reach past 128 inputs."""
        most = 1 if self.zeros else 4 if self.code == "fp4" else 2
        return most if self.group and 128 % (most * self.group) == 0 else 1


AT_LOAD = {"fp8": Format("fp8"), "int8": Format("int8", 32), "int4": Format("int4", 32)}  # what plait rounds to itself
HEAD_AT_LOAD = {"int8": AT_LOAD["int8"], "int4": AT_LOAD["int8"]}  # every logit bears the output layer's error


def has_kernels(group: int) -> bool:
    return group == SMALLEST_GROUP or group % 32 == 0
