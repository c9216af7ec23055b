"""Compiles the kernels of a few steps for a GPU that need not exist, and prints each one's shared memory."""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from plait.ops.cuda import CUDA, attention, card, linear, rowwise
from plait.ops.types import Attend, Layout, Norm, PagedKV, Shape
from plait.protocol.limits import Limits
from plait.state.table import TokenTable


class NoDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_all(capability, shared_bytes):
    triton.runtime.driver.set_active(NoDriver(capability))
    for module in (attention, linear, rowwise):
        module.card = lambda device: card.Card(132, shared_bytes, pdl=capability >= 90)
    kernels, launch = [], JITFunction.run
    JITFunction.run = lambda self, *args, **options: kernels.append(launch(self, *args, **{**options, "warmup": True}))

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    for rows in (1, 64):
        CUDA.linear(empty(rows, 1024), empty(6144, 1024), norm=Norm(empty(1024), 1e-6), gated=True)
        CUDA.linear(empty(rows, 3072), empty(1024, 3072), residual=empty(rows, 1024))
    tables = TokenTable(Limits(slabs=1, rows=256, step_tokens=1, request_tokens=64), 1, torch.device("cpu"))
    layout = Layout(*(torch.zeros(size, dtype=torch.int32) for size in (3, 256, 256, 257)))
    cache, norm = PagedKV(empty(2, 8, 16, 128), empty(2, 8, 16, 128), tables.pages[0]), Norm(empty(128), 1e-6)
    for shape, window in ((Shape(1, 1, False), None), (Shape(256, 256, False), None), (Shape(1024, 8, True, True), 99)):
        batch = CUDA.prepare(layout, tables.table, shape)
        attend = Attend(16, 1.0, torch.empty(64, 128), window, True, norm, norm)
        CUDA.attention(empty(shape.tokens, 4096), batch, cache, attend)
    scores, places = empty(2, 151936), batch.places[:, :2]
    tokens = CUDA.sample(scores, places, tables.table, CUDA.cutoff(scores, places, tables.table))
    CUDA.commit(tokens, places, tables.table)
    return kernels


if __name__ == "__main__":
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compile_all(*map(int, sys.argv[1:]))]))
