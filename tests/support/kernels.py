"""Where tuned ops are tested: on the GPU if there is one, else in Triton's interpreter, which has no bfloat16."""

import pytest
import torch

from plait.protocol.limits import Limits
from plait.state.table import TokenTable

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda", 0) if GPU else torch.device("cpu")
DTYPES = [torch.float32, torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.gpu)]
WIDE_UNLESS_GPU = [torch.float32, *(pytest.param(d, marks=pytest.mark.gpu) for d in (torch.float16, torch.bfloat16))]
_TOLERANCE = {torch.float32: 1e-5, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}  # TF32 would give 3e-4


def tuned():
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


def token_table(rows, tokens):
    return TokenTable(Limits(slabs=1, rows=rows, step_tokens=1, request_tokens=tokens), 1, DEVICE)
