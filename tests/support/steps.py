"""Steps for testing attention."""

import math
import random
from dataclasses import replace
from itertools import accumulate

import torch

from plait.config.memory import PAGE, pages_for
from plait.ops.reference import REFERENCE
from plait.ops.types import Attend, Layout, Norm, PagedKV, Shape
from tests.support.kernels import DEVICE, assert_finite, assert_near, ints, randn, token_table, tuned

TREE = [0, 0, 0, 1, 1, 2, 3, 6, 7]  # the parent of each node
STEPS = {  # (computed, new) of decode rows, the same of prompt rows, padding
    "one decode": ([(200, 1)], [], 0),
    "decodes": ([(0, 1), (15, 1), (16, 1), (131, 1), (47, 1)], [], 3),
    "mixed": ([(70, 1), (3, 1)], [(0, 1), (0, 67), (48, 90), (32, 1)], 5),
    "trees": ([(60, 9), (14, 4), (31, 1)], [(16, 5)], 2),
    "only trees": ([(45, 9), (0, 2)], [], 3),
}
HEADS = {"odd": (6, 2, 24), "plain": (2, 2, 64)}


class Step:
    """A step over shuffled pages, in which everything that must not be read is NaN."""

    def __init__(self, name, heads, dtype, window=None, normed=False, page_gap=0):
        torch.manual_seed(0)
        decodes, prompts, padding = STEPS[name] if isinstance(name, str) else name
        self.sequences, self.decodes = decodes + prompts, len(decodes)
        query_heads, kv_heads, dim = heads
        counts = [new for _, new in self.sequences]
        self.live, longest = sum(counts), max(map(sum, self.sequences))
        tables = token_table(len(counts), longest)
        self.table, pages = tables.table, tables.pages[0]
        self.table.parents[:, : len(TREE)] = ints(TREE)
        self.table.tokens.copy_(torch.randint(1000, self.table.tokens.shape))
        free = list(range(1, 1 + sum(pages_for(sum(pair)) for pair in self.sequences)))
        random.Random(0).shuffle(free)
        size = 2 * kv_heads * PAGE * dim
        arena = torch.full((len(free) + 1, size + page_gap), math.nan, dtype=dtype, device=DEVICE)
        self.planes = arena[:, :size].view(-1, 2, kv_heads, PAGE, dim)
        self.rows = list(range(len(counts), 0, -1))
        for row, (computed, new) in zip(self.rows, self.sequences, strict=True):
            pages[row, : pages_for(computed + new)] = ints([free.pop() for _ in range(pages_for(computed + new))])
            self.table.lengths[row] = computed + 1
            slots = torch.arange(max(0, computed - (window or computed + 1) + 1), computed, device=DEVICE)
            self.planes[pages[row, slots // PAGE], :, :, slots % PAGE] = randn(
                len(slots), 2, kv_heads, dim, dtype=dtype
            )
        self.pages, offsets = pages, list(accumulate(counts, initial=0))
        decode_tokens, tokens = offsets[self.decodes], self.live + padding
        sizes, starts = (
            [len(counts), self.decodes, decode_tokens],
            [0] * self.decodes + [computed for computed, _ in prompts],
        )
        self.layout = Layout(ints(sizes), ints(self.rows), ints(starts), ints(offsets))
        keys = sum(map(sum, prompts))
        self.shape = Shape(tokens, decode_tokens + padding, bool(prompts), decode_tokens > self.decodes, keys=keys)
        self.qkv = randn(tokens, (query_heads + 2 * kv_heads) * dim, dtype=dtype)
        angles = randn(longest + 1, dim // 2, scale=3)
        norms = [Norm(1 + randn(dim, dtype=dtype, scale=0.2), 1e-6) if normed else None for _ in "qk"]
        rotary = torch.cat([angles.cos(), angles.sin()], 1)
        self.attend, self.heads = Attend(dim**-0.5, rotary, dim // 2, window, *norms), heads

    def vary(self, pairs, reach, **changes):
        """Only some pairs turn."""
        cos, sin = self.attend.rotary.chunk(2, dim=1)
        self.attend = replace(
            self.attend, rotary=torch.cat([cos[:, :pairs], sin[:, :pairs]], 1), reach=reach, **changes
        )
        return self

    def run(self, ops, planes, stores=True):
        batch, (heads, kv_heads, dim) = ops.prepare(self.layout, self.table, self.shape), self.heads
        q, *kv = self.qkv.clone().unflatten(1, (-1, dim)).split([heads, kv_heads, kv_heads], dim=1)
        cache = PagedKV(planes[:, 0], planes[:, 1], self.pages)
        out = ops.attention(q, tuple(kv) if stores else None, batch, cache, self.attend)
        assert_finite(ops, out, self.live)
        return batch, out[: self.live]

    def check_tuned(self):
        before = self.planes.clone()
        expected_batch, expected = self.run(REFERENCE, before)
        batch, actual = self.run(tuned(), self.planes)
        for field in ("ids", "places", "slots", "starts", "ancestors"):
            assert torch.equal(getattr(batch, field), getattr(expected_batch, field)), field
        assert_near(actual, expected)
        assert torch.equal(self.planes[1:].isnan(), before[1:].isnan())
        assert_near(self.planes[1:].nan_to_num(1), before[1:].nan_to_num(1))
        return expected
