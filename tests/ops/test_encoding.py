"""An encoder's attention and the pooling, against each text alone."""

from itertools import accumulate

import pytest
import torch

from plait.ops.reference import REFERENCE
from plait.ops.types import Layout, Shape
from tests.support.kernels import DTYPES, assert_near, ints, randn, token_table, tuned

pytestmark = pytest.mark.only("cuda")  # a CPU runs the reference


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("lengths", "heads", "dim"),
    [
        ([70, 3, 3, 1], 3, 24),
        ([2] * 13, 1, 8),
        pytest.param([512, 300, *range(1, 120)], 12, 32, marks=pytest.mark.gpu),
        pytest.param([8192, 77], 4, 64, marks=pytest.mark.gpu),
    ],
)
def test_each_text_attends_to_all_of_itself_and_no_other(dtype, lengths, heads, dim):
    offsets, count = list(accumulate(lengths, initial=0)), len(lengths)
    layout = Layout(*map(ints, ([count, 0, 0], list(range(1, count + 1)), [0] * count, offsets)))
    qkv = randn(offsets[-1] + 5, 3, heads, dim, dtype=dtype)
    qkv[offsets[-1] :] = torch.nan  # padding
    expected = []
    for text in qkv[: offsets[-1]].double().split(lengths):
        q, k, v = text.permute(1, 2, 0, 3)
        expected.append(((q @ k.mT * dim**-0.5).softmax(-1) @ v).transpose(0, 1).flatten(1))
    for ops in (tuned(), REFERENCE):
        batch = ops.prepare(layout, token_table(count, max(lengths)).table, Shape(len(qkv), 0, True))
        assert_near(ops.attend_within(qkv, batch)[: offsets[-1]], torch.cat(expected))


@pytest.mark.parametrize("dtype", DTYPES)
def test_every_mode_of_pooling(dtype):
    hidden = torch.cat([randn(12, 10, dtype=dtype), randn(2, 10, dtype=dtype) * torch.nan])
    modes = ("cls", "max", "mean", "mean_sqrt_len_tokens", "lasttoken")
    expected = [
        torch.cat([text[0], text.amax(0), text.mean(0), text.sum(0) / len(text) ** 0.5, text[-1]])
        for text in hidden[:12].double().split([7, 1, 4])
    ]
    assert_near(tuned().pool(hidden, ints([0, 7, 8, 12]), modes), torch.stack(expected))
