"""Compiles the kernels of a few steps for a GPU that need not exist, and prints each one's shared memory."""

import json
import sys
from dataclasses import replace

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.runtime.jit import JITFunction

from plait.config.formats import Format
from plait.config.latent import LatentShape
from plait.config.routing import Routing
from plait.ops.cuda import (
    CUDA,
    attention,
    card,
    clusters,
    convolve,
    delta,
    experts,
    latent,
    linear,
    packed,
    rowwise,
    within,
)
from plait.ops.types import Attend, Delta, Grams, Latent, Layout, Masks, Mixture, Norm, PagedKV, Router, Shape, States
from plait.protocol.limits import Limits
from plait.state.table import TokenTable


class NoDriver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


def compile_all(capability, shared_bytes):
    triton.runtime.driver.set_active(NoDriver(capability))
    for module in (attention, clusters, convolve, delta, experts, latent, linear, packed, rowwise, within):
        module.card = lambda device: card.Card(132, shared_bytes, capability // 10, capability >= 89)
    kernels, launch = [], JITFunction.run
    JITFunction.run = lambda self, *args, **options: kernels.append(launch(self, *args, **{**options, "warmup": True}))

    def empty(*shape):
        return torch.empty(shape, dtype=torch.bfloat16)

    for rows in (1, 32, 64, 2048):
        CUDA.linear(empty(rows, 1024), empty(6144, 1024), norm=Norm(empty(1024), 1e-6), gate="silu")
        CUDA.linear(empty(rows, 3072), empty(1024, 3072), residual=empty(rows, 1024))
    for form, counts in (
        (Format("int4", 128, True), (1, 16, 128)),
        (Format("fp4", 16), (32,)),
        (Format("fp8"), (128,)),
    ):
        matrix = CUDA.pack((256, 1024), [CUDA.quantize(empty(256, 1024), form)], True)
        for rows in counts:
            CUDA.linear(empty(rows, 1024), matrix, norm=Norm(empty(1024), 1e-6), gate="silu")
    CUDA.gather(matrix, torch.empty(2, dtype=torch.int32))
    tables = TokenTable(Limits(slabs=1, rows=256, step_tokens=1, request_tokens=64), 1, torch.device("cpu"))
    layout = Layout(*(torch.zeros(size, dtype=torch.int32) for size in (3, 256, 256, 257)))
    cache, norm = PagedKV(empty(2, 8, 16, 128), empty(2, 8, 16, 128), tables.pages[0]), Norm(empty(128), 1e-6)
    unlimited = (Shape(1, 1, False), Shape(64, 64, False), Shape(256, 256, False), Shape(4096, 0, True))
    windowed = (Shape(1, 1, False), Shape(1024, 8, True, True))
    for shape, window in [(shape, None) for shape in unlimited] + [(shape, 99) for shape in windowed]:
        batch = CUDA.prepare(layout, tables.table, shape)
        q, *kv = empty(shape.tokens, 32, 128).split([16, 8, 8], dim=1)
        CUDA.attention(q, kv, batch, cache, Attend(1.0, torch.empty(64, 128), 64, window, norm, norm))

    cache, batch = (
        replace(cache, keys=cache.keys.byte(), values=cache.keys.byte()),
        CUDA.prepare(layout, tables.table, Shape(512, 8, True)),
    )
    q, *kv = empty(512, 32, 128).split([16, 8, 8], dim=1)
    CUDA.attention(q, kv, batch, cache, Attend(1.0, torch.empty(64, 128), 64, scales=torch.empty(2, 8)))

    cache, norm = PagedKV(empty(2, 1, 16, 512), empty(2, 1, 16, 512), tables.pages[0]), Norm(empty(512), 1e-6)
    wide = Attend(1.0, torch.empty(64, 128), 256, q_norm=norm, k_norm=norm, v_norm=True, cap=50.0)
    states = States(torch.empty(2, 12, 256, 96), tables.pages[0], torch.empty(2, 5, 12, 356))
    tails = States(empty(2, 3, 3072), tables.pages[0], empty(2, 5, 3072))
    for shape in (Shape(1, 1, False), Shape(4096, 1, True), Shape(8, 8, False, True), Shape(8, 8, False, True, True)):
        batch = CUDA.prepare(layout, tables.table, shape)
        q, *kv = empty(shape.tokens, 10, 512).split([8, 1, 1], dim=1)
        CUDA.attention(q, kv, batch, cache, wide)
        if shape.tentative:
            CUDA.attention(q, None, CUDA.prepare(layout, tables.table, replace(shape, frozen=True)), cache, wide)
        q, k, v, a, b = empty(shape.tokens, 5400).split([1152, 1152, 3072, 12, 12], dim=1)
        v = CUDA.convolve(CUDA.activate(v, "gelu"), empty(shape.tokens, 4, 3072), batch, tails)
        v = CUDA.delta(q, k, v, a, b, batch, states, Delta(torch.empty(12), torch.empty(12)))
    CUDA.cap(CUDA.norm(v, Norm(empty(256), 1e-6), gate=v, residual=v, scale=torch.empty(1)), 30.0)
    scores, places = empty(2, 151936), batch.places[:, :2]
    tokens = CUDA.sample(scores, places, tables.table, CUDA.cutoff(scores, places, tables.table))
    CUDA.commit(tokens, places, tables.table)
    CUDA.mask(scores, Masks(torch.empty(2, 4748, dtype=torch.int32), tokens))
    CUDA.perturb(scores, places, tables.table)
    CUDA.look_up(layout.rows[:2], tables.table, 4, range(2, 17))
    CUDA.clustered(empty(1, 256), empty(1, 2048), empty(262144, 256), torch.empty(2048, 128, dtype=torch.int32), 32)
    paths = CUDA.accept(tokens, places, layout.offsets[:2], tables.table, 5)
    CUDA.move(States(empty(2, 3, 16, 16, 128), tables.pages[0]), paths)
    CUDA.fold(*(States(s.buffer[:, None], s.table, s.log[:, None]) for s in (states, tails)), paths)

    routing = Routing(16, 768, 4, 8, True, True, 4, 2, 2, True, shared_width=768, shared_gate=True)
    router = Router(routing, torch.empty(25, 2048), torch.empty(24), preferences=torch.empty(24))
    mixture = Mixture(router, empty(17, 1536, 2048), empty(17, 2048, 768), "silu")
    for rows in (1, 1024):
        CUDA.experts(empty(rows, 2048), torch.empty(rows, dtype=torch.int32), mixture, empty(rows, 2048))
    cache, turning = PagedKV(*[empty(2, 1, 16, 576)] * 2, tables.pages[0]), Attend(1.0, torch.empty(64, 64), 32)
    layer = Latent(LatentShape(512, 128, 64, 128), turning, True, norm, empty(32, 256, 512))
    batch = CUDA.prepare(layout, tables.table, Shape(128, 32, True, True, keys=256))
    CUDA.latent(empty(128, 32, 192), empty(128, 576), batch, cache, layer)
    CUDA.activate(CUDA.attend_within(empty(128, 3, 12, 64), batch), "exact_gelu")
    numbers = torch.empty(12, 4, dtype=torch.int64)
    CUDA.ngrams(batch, tables.table, Grams((empty(9, 256),), numbers[0], numbers[1], numbers, 2, torch.bfloat16, 0.1))
    return kernels


if __name__ == "__main__":
    print(json.dumps([(kernel.name, kernel.metadata.shared) for kernel in compile_all(*map(int, sys.argv[1:]))]))
