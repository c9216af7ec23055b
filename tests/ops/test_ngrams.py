"""Which rows the n-gram tables give, from the reference op and the kernel, against hashes in Python's integers."""

import pytest
import torch

from plait.config.families.longcat_flash import GramShape, gram_shape
from plait.layers.ngrams import hash_factors
from plait.ops.reference import REFERENCE
from plait.ops.types import Grams
from plait.state.arena import reserve
from plait.state.transfer import pinned
from tests.support.cores import preset_of
from tests.support.kernels import DEVICE, GPU, ints, tuned
from tests.support.ngrams import plain_rows
from tests.support.steps import HEADS, TREE, Step

BACK_ENDS = pytest.mark.parametrize("ops", [lambda: REFERENCE, tuned], ids=["reference", "tuned"])


def grams_of(tables, heights, factors, eos):
    numbers = ([table.data_ptr() for table in tables], heights, factors)
    return Grams(tables, *(torch.tensor(part, device=DEVICE) for part in numbers), eos, tables[0].dtype, 0.5)


@BACK_ENDS
@pytest.mark.parametrize("host", [False, pytest.param(True, marks=pytest.mark.skipif(not GPU, reason="pins memory"))])
def test_a_token_is_hashed_with_its_own_past_and_a_draft_with_its_ancestors(ops, host):
    sequences = [(9, 9), (0, 4), (1, 1)], [(0, 5), (16, 4)]
    step, shape = Step((*sequences, 2), HEADS["odd"], torch.float32), GramShape((101, 103, 107), (2, 3, 4), 3)
    step.table.tokens[1:] %= 6  # so that many are EOS, and some 0
    tables = tuple(torch.arange(height, device=DEVICE).float()[:, None] * 2 for height in shape.heights)
    if host:
        tables = tuple(pinned(table.nbytes).view(table.dtype)[:, None].copy_(table) for table in tables)
    expected = []
    for index, (row, (computed, new)) in enumerate(zip(step.rows, step.sequences, strict=True)):
        tokens, paths = step.table.tokens[row].tolist(), []
        if index >= step.decodes:
            step.table.lengths[row] = computed + new + 2  # its prompt goes on
        for node in range(new):
            before = paths[TREE[node] if index < step.decodes else node - 1] if node else tokens[:computed]
            paths.append([*before, tokens[computed + node]])
        expected += [plain_rows(path, 1000, shape.heights, 1, 3)[-1] for path in paths]
    grams = grams_of(tables, shape.heights, hash_factors(shape, 1000), shape.eos)
    found = ops().ngrams(ops().prepare(step.layout, step.table, step.shape), step.table, grams)
    assert found[: step.live].tolist() == expected and found.isfinite().all()


@BACK_ENDS
def test_the_hashes_and_offsets_of_longcat_flash_lite_need_64_bits(ops):
    expected = {
        0: [131071, 4161552, 600783, 1495116, 4324682, 99999, 404279],
        5: [131071, 4144752, 8144022, 10063958, 3198434, 99999, 391459],
        11: [131071, 4124592, 2793720, 8667737, 505966, 99999, 376075],
    }
    spec = preset_of("longcat-flash-lite").target.spec
    shape = gram_shape(spec.fields, spec.vocab_size, spec.hidden_size)
    assert sum(shape.heights) == 122_683_536
    step = Step(([], [(0, 7)], 0), HEADS["odd"], torch.float32)
    step.table.tokens[1, :7], step.table.lengths[1] = ints([131071, 100000, 77777, 54321, 2, 99999, 12345]), 7
    table = reserve(max(shape.heights) * 512, DEVICE).view(torch.float16).view(-1, 256)  # a CPU leaves it untouched
    for row in {row for rows in expected.values() for row in rows}:
        table[row] = torch.randn(256)
    heights, factors = ([part[index] for index in expected] for part in (shape.heights, hash_factors(shape, 131072)))
    batch = ops().prepare(step.layout, step.table, step.shape)
    found = ops().ngrams(batch, step.table, grams_of((table,) * 3, heights, factors, shape.eos))
    assert torch.equal(found, torch.cat([table[rows] for rows in expected.values()], dim=1) * 0.5)
