"""Between codes and numbers, without the conversion instructions that are slow or that older cards lack.

A code's bits, put where a wider type keeps its lowest ones, already are its number times a tiny power of two. GPUs
multiply such subnormal numbers at full speed.
"""

import triton
import triton.language as tl
from triton.language import constexpr
from triton.language.target_info import cuda_capability_geq

from plait.config import formats
from plait.ops.cuda.card import Block

FP8_MAX = tl.constexpr(formats.FP8_MAX)
_SMALL = {"fp8": (3, 7), "fp4": (1, 1)}  # bits of the mantissa, and the exponent's bias
_WIDE = {"bf16": (7, 127), "f16": (10, 15), "f32": (23, 127)}


@triton.constexpr_function
def bits_of(code: str) -> int:
    return int(code[-1])


@triton.constexpr_function
def is_integer(code: str) -> bool:
    return code not in _SMALL


@triton.constexpr_function
def deficit(code: str, at: int) -> int:
    """The power of two by which `tiny` falls short."""
    mantissa, bias = _WIDE["f32"]
    if code in _SMALL:
        return bias - _SMALL[code][1]
    return bias - 1 + mantissa - (at if at + bits_of(code) <= 24 else at - 16)


@triton.jit
def tiny(words: Block, AT: constexpr, CODE: constexpr) -> Block:
    """Of the codes that begin at this bit of the int32 words. An integer is not shifted where it need not be."""
    BITS: tl.constexpr = bits_of(CODE)
    if not is_integer(CODE):
        EXPONENT: tl.constexpr = 4 if CODE == "fp8" else 2
        placed = words << 32 - BITS - AT >> 8 - EXPONENT & (-(1 << 31) | (1 << BITS - 1) - 1 << 24 - BITS + EXPONENT)
    elif AT + BITS <= 24:
        placed = words & (1 << BITS) - 1 << AT
    else:
        placed = words >> 16 & (1 << BITS) - 1 << AT - 16
    return placed.to(tl.float32, bitcast=True)


@triton.jit
def number(codes: Block, AT: constexpr, CODE: constexpr) -> Block:
    return tiny(codes.to(tl.int32), AT, CODE) * 2.0**100 * 2.0 ** (deficit(CODE, AT) - 100)


@triton.constexpr_function
def _widening(code: str, at: int, wide: str, scaled: bool) -> str:
    """PTX for two codes at once. It leaves an integer short by what the wide type's largest power cannot make up."""
    bits = bits_of(code)
    mantissa, bias = _WIDE[wide]
    if code in _SMALL:
        lowest, gain = mantissa - _SMALL[code][0], bias - _SMALL[code][1]
        placing = (
            f"shl.b32 b, $1, {16 - bits - at}; and.b32 b, b, 0x80008000; "
            f"sh{'l' if lowest > at else 'r'}.b32 a, $1, {abs(lowest - at)}; "
            f"lop3.b32 a, a, {((1 << bits - 1) - 1 << lowest) * 0x10001}, b, 0xEA;"
        )
    else:
        placing, gain = f"shr.b32 a, $1, {at}; and.b32 a, a, {((1 << bits) - 1) * 0x10001};", bias
    raising = f"mov.b32 b, {(gain + bias << mantissa) * 0x10001}; fma.rn.{wide}x2 a, a, b, $2;"
    scaling = f"mov.b32 b, 0x80008000; fma.rn.{wide}x2 a, a, $3, b;" * scaled
    return f"{{ .reg .b32 a, b; {placing} {raising} {scaling} mov.b32 $0, a; }}"


@triton.jit
def weights_of(
    words: Block, AT: constexpr, zeros: Block, scales: Block, CODE: constexpr, SCALED: constexpr, DTYPE: constexpr
) -> Block:
    """(number - zero) * scale, of the codes at this bit of the int16 words. Unless SCALED, the scales are all one."""
    if tl.float32 == DTYPE or not cuda_capability_geq(8, 0):  # the latter is the interpreter
        weights = ((number(words, AT, CODE) - zeros) * scales).to(DTYPE)
    else:
        WIDE: tl.constexpr = "bf16" if tl.bfloat16 == DTYPE else "f16"
        SHORT: tl.constexpr = 2.0 ** (6 if tl.bfloat16 == DTYPE else 9) if is_integer(CODE) else 1.0
        offsets, factors = (zeros * (-1 / SHORT)).to(DTYPE), (scales * SHORT).to(DTYPE)
        weights = tl.inline_asm_elementwise(
            _widening(CODE, AT, WIDE, SCALED or is_integer(CODE)), "=r,r,r,r", [words, offsets, factors],
            factors.dtype, is_pure=True, pack=2,
        )  # fmt: skip
    return weights


@triton.jit
def to_fp8(x: Block) -> Block:
    """The bytes of the nearest E4M3 numbers. What is too large becomes the largest."""
    if cuda_capability_geq(8, 9):
        codes = x.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        size = (tl.minimum(tl.abs(x), FP8_MAX) * 2.0**-120).to(tl.int32, bitcast=True)
        codes = (size + 0x7FFFF + (size >> 20 & 1) >> 20 | x.to(tl.int32, bitcast=True) >> 24 & 0x80).to(tl.uint8)
    return codes


@triton.jit
def from_fp8(codes: Block) -> Block:
    """In float16."""
    if cuda_capability_geq(8, 9):
        x = codes.to(tl.float8e4nv, bitcast=True).to(tl.float16)
    else:
        x = (codes.to(tl.int8, bitcast=True).to(tl.int16) << 7 & ~0x4000).to(tl.float16, bitcast=True) * 256
    return x
