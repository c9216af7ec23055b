"""Where tuned ops are tested: Triton's on the GPU if there is one, else in its interpreter, which has no bfloat16."""

import pytest
import torch

from plait.ops.cpu import cpu_ops
from plait.protocol.limits import Limits
from plait.state.table import TokenTable

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
WIDE_UNLESS_GPU = [torch.float32, *(pytest.param(d, marks=pytest.mark.gpu) for d in (torch.float16, torch.bfloat16))]
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}  # TF32 would give 3e-4
BACK_END = "cuda"  # or the name of the CPU's tiles


def tuned():
    if BACK_END != "cuda":
        assert cpu_ops(BACK_END).name == "cpu"
        return cpu_ops(BACK_END)
    pytest.importorskip("triton")
    from plait.ops.cuda import CUDA

    return CUDA


def randn(*shape, dtype=torch.float32, scale=1.0):
    return (torch.randn(*shape, device=DEVICE) * scale).to(dtype)


def ints(values):
    return torch.tensor(values, dtype=torch.int32, device=DEVICE)


def assert_near(actual, expected, slack=1):
    """Row by row, so that one wrong row among many shows."""
    assert actual.shape == expected.shape
    error = (actual.double() - expected.double()).norm(dim=-1) / expected.double().norm(dim=-1).clamp(min=1e-6)
    assert error.max() < _TOLERANCE[actual.dtype] * slack, error.max()


def assert_finite(ops, out, live):
    """A graph's padding is run like any token. The CPU's kernels leave it unwritten."""
    assert out[: live if ops.name == "cpu" else None].isfinite().all()


def packed(ops, weight, gated=False):
    """In slices that end anywhere."""
    rows = weight if not isinstance(weight, torch.Tensor) else weight.flatten(0, -2)
    shape = weight.shape if isinstance(weight, torch.Tensor) else (len(weight), weight.inputs)
    return ops.pack(shape, [rows[:5], rows[5:]] if 5 < len(rows) < 10_000 else [rows], gated)


def token_table(rows, tokens):
    return TokenTable(Limits(slabs=1, rows=rows, step_tokens=1, request_tokens=tokens), 1, DEVICE)
