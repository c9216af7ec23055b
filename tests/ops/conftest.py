"""Each test here runs once for each tuned back end, which `tuned()` then gives. The mark `only` names one kind."""

from types import SimpleNamespace

import pytest
import torch

from plait.ops.cpu import packing
from plait.ops.cpu.build import runnable_tiles
from tests.support import kernels


def pytest_generate_tests(metafunc):
    only = metafunc.definition.get_closest_marker("only")
    kinds = only.args if only else ("cuda",) if metafunc.definition.get_closest_marker("gpu") else ("cuda", "cpu")
    tiles = [] if kernels.GPU else runnable_tiles()  # the tests' tensors lie on the GPU, if there is one
    if kinds != ("reference",):
        metafunc.parametrize("back_end", ["cuda"] * ("cuda" in kinds) + tiles * ("cpu" in kinds), indirect=True)


@pytest.fixture(autouse=True)
def back_end(request, monkeypatch):
    monkeypatch.setattr(kernels, "BACK_END", getattr(request, "param", "cuda"))
    # Each matrix in memory of its own, whose ends a sanitizer guards.
    monkeypatch.setattr(packing, "_REGIONS", SimpleNamespace(take=lambda size: torch.zeros(size, dtype=torch.uint8)))
    return kernels.BACK_END
