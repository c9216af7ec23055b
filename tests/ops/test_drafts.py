"""The ops of speculation in both back ends, against plain Python."""

import math
import random
from dataclasses import replace
from itertools import accumulate

import pytest
import torch
from torch.nn.functional import silu, softplus

from plait.config.memory import PAGE
from plait.config.states import DeltaShape
from plait.ops.reference import REFERENCE
from plait.ops.types import Delta, Layout, Paths, Shape, States
from tests.support.jet import delta_rule
from tests.support.kernels import DEVICE, DTYPES, GPU, assert_near, ints, randn, token_table, tuned

TREE, CHAIN = [0, 0, 0, 1, 1, 2, 3, 6, 7], [0, *range(8)]  # the parent of each node


@pytest.fixture(params=["tuned", "reference"])
def ops(request, back_end):
    return tuned() if request.param == "tuned" else REFERENCE


def path_to(node, parents):
    return [*path_to(parents[node], parents), node] if node else [0]


def paths_of(*entries):
    """From each sequence's row, root and nodes."""
    return Paths(ints([[row, root, len(path), 0, 0, *path, *[0] * (18 - len(path))] for row, root, path in entries]))


@pytest.mark.parametrize("matches", [range(2, 17), range(1, 3), range(5, 6)])
def test_look_up(ops, matches):
    draw = random.Random(0)
    texts = [[7], [7, 7], [1, 2, 1, 2], [4] * 30, list(range(40))]
    texts += [
        [draw.randrange(size) for _ in range(length)] for size, length in ((2, 9), (3, 50), (2, 5000), (40, 2100))
    ]
    table = token_table(len(texts), 5000).table
    table.tokens.fill_(-5)
    for row, text in enumerate(texts, 1):
        table.tokens[row, : len(text)], table.lengths[row] = ints(text), len(text)
    ops.look_up(ints(range(1, len(texts) + 1)), table, 6, matches)
    for row, text in enumerate(texts, 1):
        ends = (e for n in reversed(matches) for e in reversed(range(n, len(text))) if text[e - n : e] == text[-n:])
        end = next(ends, None)
        drafts = (text[-1 if end is None else end :] * 6)[:6]
        assert table.tokens[row, : len(text) + 7].tolist() == [*text, *drafts, -5]
        assert table.offered[row] == (0 if end is None else 6)


@pytest.mark.parametrize("nodes", [2, 9, 63])
def test_accept(ops, nodes):
    draw, table, rows = random.Random(nodes), token_table(24, 200).table, range(1, 25)
    counts = [draw.choice([1, nodes, nodes, draw.randint(1, nodes)]) for _ in rows]
    spans, sampled, places, expected = list(accumulate(counts, initial=0)), [], [], []
    for row, count in zip(rows, counts, strict=True):
        parents = [0] + [draw.choice([node, node, draw.randint(0, node)]) for node in range(nodes - 1)]
        own, offered = [draw.randrange(99) for _ in range(count)], draw.choice([0, 3, 62, 62])
        firsts = [parent not in parents[1:node] for node, parent in enumerate(parents)]
        drafts = [own[parents[n]] if firsts[n] and draw.random() < 0.9 else 100 + n for n in range(count)]
        table.tokens[row, row : row + count], table.parents[row, :nodes] = ints(drafts), ints(parents)
        table.offered[row] = offered
        ways = [path_to(node, parents) for node in range(min(count, offered + 1))]
        path = max((way for way in ways if all(drafts[node] < 100 for node in way[1:])), key=len)
        expected.append((path, [own[node] for node in path], len(ways) - 1, len(sampled) + path[-1]))
        sampled += own
        places += [(row, row)] * count
    paths = ops.accept(ints(sampled), ints(places).T.contiguous(), ints(spans), table, nodes)
    found = [path for _, _, path in paths.listed()], paths.tokens(), paths.offered.tolist(), paths.last_samples.tolist()
    assert list(zip(*found, strict=True)) == expected and max(len(path) for path in found[0]) > nodes**0.5
    for row, (_, tokens, *_) in zip(rows, expected, strict=True):
        assert table.tokens[row, row + 1 : table.lengths[row]].tolist() == tokens


def test_move(ops):
    pages, arena = ints([[0, 0], [3, 1], [2, 4]]), randn(5, 3, 50, PAGE, 24)
    expected = arena.clone()
    entries = [(1, 12, [0, 1, 3, 6, 7]), (2, 0, [0, 2])]
    for row, root, path in entries:
        for slot, source in enumerate((root + node for node in path), root):
            moved = arena[pages[row, source // PAGE], :2, :, source % PAGE]
            expected[pages[row, slot // PAGE], :2, :, slot % PAGE] = moved
    ops.move(States(arena[:, :2], pages), paths_of(*entries))
    assert torch.equal(arena, expected)


@pytest.mark.parametrize("dtype", DTYPES)
def test_clustered_logits_read_only_the_chosen_rows(ops, dtype):
    clusters, size, chosen, width = (2048, 128, 32, 256) if GPU else (20, 19, 3, 40)
    x, weight, scores = (randn(*shape, dtype=dtype) for shape in ((3, width), (clusters * size, width), (3, clusters)))
    scores[1], scores[2, ::2] = 1, math.nan
    members = torch.randperm(len(weight), device=DEVICE).int().view(clusters, size)
    ids = [
        members[sorted(range(clusters), key=lambda c: -row[c])[:chosen]].flatten()
        for row in scores.nan_to_num().tolist()
    ]
    unread = torch.ones(len(weight), dtype=torch.bool, device=DEVICE).index_fill(0, torch.cat(ids).long(), False)
    logits = ops.clustered(x, scores, weight.masked_fill(unread[:, None], math.nan), members, chosen)
    assert (logits == -math.inf).sum(1).tolist() == [len(weight) - chosen * size] * 3
    for row, own in enumerate(ids):
        assert_near(logits[row, own], weight[own].double() @ x[row].double())


class Layer:
    """The second of a group's two recurrent layers, with rows 2 and 1 on pages 1 and 3. All else is NaN."""

    def __init__(self, dtype, parents, shape):
        torch.manual_seed(0)
        self.shape, self.parents, tables = shape, parents, token_table(3, 99)
        self.table, self.rule = tables.table, Delta(randn(shape.heads) - 2, randn(shape.heads))
        self.table.lengths[1:], self.table.parents[:, :9], tables.pages[0][1:4, 0] = 40, ints(parents), ints([3, 1, 2])
        self.stacks = []
        for buffer, kind in zip(shape.state.buffers, (torch.float32, dtype), strict=True):
            stack, log = (randn(4, 2, *size, dtype=kind) for size in (buffer.shape, (9, *buffer.logged)))
            stack[0] = log[:] = math.nan
            self.stacks.append(States(stack, tables.pages[0], log))
        self.before = [stack.buffer[:, 1].double() for stack in self.stacks]
        self.widths = [shape.key_heads * shape.key_dim] * 2 + [shape.channels, shape.heads, shape.heads]
        self.inputs, self.taps = randn(3, 9, sum(self.widths), dtype=dtype), randn(3, 9, 4, shape.channels, dtype=dtype)

    def run(self, ops, first, counts, chunk=0, certain=False):
        """Some nodes of each row, and a prompt chunk of row 3: the convolution's and the rule's results."""
        picks = [(row, max(first, 0) + node) for row, count in enumerate([*counts, chunk]) for node in range(count)]
        rows, nodes = zip(*picks, (0, 0), strict=True)  # and one of padding
        offsets = list(accumulate([*counts, chunk], initial=0))
        layout = Layout(*map(ints, ([2 + bool(chunk), 2, offsets[2]], [2, 1, 3], [first, first, 20], offsets)))
        batch = ops.prepare(layout, self.table, Shape(len(rows), offsets[2] + 1, bool(chunk), True, certain))
        states, tails = (States(s.buffer[:, 1], s.table, s.log[:, 1]) for s in self.stacks)
        q, k, v, a, b = self.inputs[rows, nodes].split(self.widths, dim=1)
        convolved = ops.convolve(v, self.taps[rows, nodes], batch, tails)
        return picks, convolved[:-1], ops.delta(q, k, v, a, b, batch, states, self.rule)[:-1]

    def plainly(self, row, path):
        """The same two at the path's end, and the state and tail after it."""
        shape, (state, tail) = self.shape, (before[(1, 3, 2)[row]].clone() for before in self.before)
        q, k, v, a, b = self.inputs[row, path].double().split(self.widths, dim=1)
        q, k = (
            x.unflatten(1, (shape.key_heads, -1)).repeat_interleave(shape.heads // shape.key_heads, 1) for x in (q, k)
        )
        decays = (-self.rule.log_rate.exp() * softplus(a + self.rule.bias)).exp()
        read = delta_rule(q, k, v.unflatten(1, (shape.heads, -1)), decays, b.sigmoid(), state)[-1].flatten()
        inputs = torch.cat([tail, v])
        return silu((inputs[-4:] * self.taps[row, path[-1]]).sum(0)), read, state, inputs[-3:]

    def check(self, results, skipped=0):
        picks, *both = results
        plain = [self.plainly(row, path_to(node, CHAIN if row == 2 else self.parents)[skipped:]) for row, node in picks]
        for actual, expected in zip(both, zip(*plain, strict=True), strict=False):
            assert_near(actual, torch.stack(expected), slack=2)

    def check_states(self, paths):
        for row, path in enumerate(paths):
            for stack, expected in zip(self.stacks, self.plainly(row, path)[2:], strict=True):
                assert_near(stack.buffer[(1, 3)[row], 1].flatten(), expected.flatten())


SMALL = DeltaShape(key_heads=1, heads=2, key_dim=12, value_dim=6, channels=12, taps=4)
SHAPES = [SMALL, pytest.param(DeltaShape(12, 12, 96, 256, 3072, 4), marks=pytest.mark.gpu)]


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize(("parents", "chunk"), [(TREE, 0), (CHAIN, 0), (TREE, 5)])
def test_drafts_follow_their_ancestors_and_only_a_folded_path_changes_the_state(ops, dtype, shape, parents, chunk):
    layer = Layer(dtype, parents, shape)
    layer.check(layer.run(ops, 0, [9, 3], chunk))
    assert all(
        torch.equal(s.buffer[[1, 3], 1].double(), old[[1, 3]])
        for s, old in zip(layer.stacks, layer.before, strict=True)
    )
    paths = [path_to(8, parents), path_to(1, parents)]
    ops.fold(*layer.stacks, paths_of((2, 39, paths[0]), (1, 39, paths[1])))
    layer.check_states(paths)


@pytest.mark.parametrize("shape", SHAPES)
def test_a_drafters_later_passes_find_their_ancestors_in_the_log(ops, shape):
    layer = Layer(torch.float32, TREE, shape)
    for first, count in ((1, 2), (3, 3), (6, 1), (7, 1), (8, 1)):
        layer.check(layer.run(ops, first, [count, count]), skipped=1)


@pytest.mark.parametrize("shape", SHAPES)
def test_tokens_that_a_drafter_catches_up_with_enter_its_state_at_once(ops, shape):
    layer = Layer(torch.float32, CHAIN, shape)
    layer.table.parents[:, :9] = ints(TREE)  # of the last round, and of no concern to known tokens
    layer.check(layer.run(ops, -4, [5, 2], certain=True))
    layer.check_states([list(range(5)), [0, 1]])


def test_catching_up_and_standing_still(ops):
    table = token_table(3, 99).table
    table.tokens[:] = torch.arange(table.tokens.shape[1])
    table.lengths[1:4], table.followed[1:4] = ints([20, 30, 40]), ints([19, 5, 37])
    layout, last = ops.catch_up(Layout(*map(ints, ([2, 2, 2], [3, 1, 2], [0] * 3, range(4)))), table)
    batch = ops.prepare(layout, table, Shape(5, 5, False, True, True))
    assert batch.places.tolist() == [[3, 3, 3, 1, 0], [37, 38, 39, 19, 0]] and batch.ids.tolist() == [37, 38, 39, 19, 0]
    assert (last[:2].tolist(), batch.ancestors.tolist()) == ([2, 3], [1, 3, 7, 1, 1])
    assert table.followed[1:4].tolist() == [20, 5, 40]

    batch = ops.prepare(replace(layout, starts=ints([2] * 3)), table, Shape(5, 5, False, True, frozen=True))
    assert batch.ids.tolist() == [41, 42, 43, 21, 0] and batch.ancestors.tolist() == [1] * 5
    assert batch.places[1].tolist() == batch.slots.tolist() == batch.starts.tolist() == [38, 38, 38, 18, 0]
