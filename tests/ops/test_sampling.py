import itertools
import math

import pytest
import torch
import transformers

from plait.ops.reference import REFERENCE
from plait.ops.reference.sampling import gumbel
from plait.ops.types import Masks
from tests.support.kernels import DEVICE, DTYPES, GPU, ints, randn, token_table, tuned

VOCABULARY = 151_936 if GPU else 2_501
FILTERS = [  # temperature, top_k, top_p, min_p
    (0, 0, 1, 0),
    (1, 0, 1, 0),
    (0.7, 5, 1, 0),
    (1.3, 0, 0.8, 0),
    (1, 0, 1, 0.05),
    (2, 50, 0.6, 0.01),
    (1, VOCABULARY, 1e-9, 0),
    (1e-5, 2000, 0.5, 0),
]


def settings(filters, seed=0):
    table, count = token_table(len(filters), 64).table, len(filters)
    for field, column in zip(("temperature", "top_k", "top_p", "min_p"), zip(*filters, strict=True), strict=True):
        getattr(table, field)[1 : count + 1] = torch.tensor(column)
    torch.manual_seed(seed)
    for words in (table.seed_low, table.seed_high):
        words.copy_(torch.randint(-(2**31), 2**31, words.shape))
    table.prompt_lengths.fill_(3)
    return table, ints([list(range(1, count + 1)), [2 + index % 50 for index in range(count)]])


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("shift", [0, -30])
def test_tuned_sampling_draws_the_same_tokens(dtype, shift):
    table, places = settings(FILTERS, seed=shift)
    scores = randn(len(FILTERS), VOCABULARY, dtype=dtype, scale=3) + shift
    scores[:, 1::7] = -math.inf
    floors = [ops.cutoff(scores, places, table) for ops in (tuned(), REFERENCE)]
    assert torch.equal(scores >= floors[0][:, None], scores >= floors[1][:, None])
    for own, reference in (floors, (None, None)):
        tokens = tuned().sample(scores, places, table, own)
        assert tokens.tolist() == REFERENCE.sample(scores, places, table, reference).tolist()


@pytest.mark.parametrize("shape", ["flat", "peaked", "clustered", "tied"])
def test_the_floor_is_found_however_the_best_tokens_lie_among_the_groups(shape):
    table, places = settings([(1, 20, 0.95, 0), (0.6, 0, 0.9, 0), (1, 300, 1, 0)])
    scores = randn(3, VOCABULARY if GPU else 9_001, dtype=torch.bfloat16, scale=0.5 if shape == "flat" else 5)
    scores = {"clustered": scores.sort().values, "tied": scores.round()}.get(shape, scores)
    scores = scores if GPU else scores.half()
    scores[:, 5] = math.nan
    own, reference = (ops.cutoff(scores, places, table)[:, None] for ops in (tuned(), REFERENCE))
    assert torch.equal(scores >= own, scores >= reference)


def test_the_highest_perturbed_score_is_the_token_drawn():
    table, places = settings(FILTERS[:4])
    scores = randn(4, VOCABULARY, scale=3)
    own, reference = (ops.perturb(scores, places, table) for ops in (tuned(), REFERENCE))
    torch.testing.assert_close(own, reference, atol=1e-4, rtol=1e-5)
    assert reference.argmax(1).tolist() == REFERENCE.sample(scores, places, table, None).tolist()


@pytest.mark.only("reference")
def test_the_filters_keep_what_transformers_keeps():
    filters = FILTERS[1:]
    table, places = settings(filters)
    scores = randn(len(filters), 2501, scale=3)
    floors = REFERENCE.cutoff(scores, places, table)
    for row, floor, (temperature, top_k, top_p, min_p) in zip(scores, floors, filters, strict=True):
        kept = transformers.TopKLogitsWarper(top_k or len(row))(None, row[None] / temperature)
        kept = transformers.MinPLogitsWarper(min_p)(None, transformers.TopPLogitsWarper(top_p)(None, kept))
        assert torch.equal(row >= floor, kept[0].isfinite())


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_broken_logits_still_give_a_token_of_the_vocabulary():
    table, places = settings([(1, 5, 0.9, 0.1), (1, 0, 1, 0), (0, 0, 1, 0)])
    for ops, value in itertools.product((tuned(), REFERENCE), (math.nan, -math.inf, math.inf)):
        scores = torch.full((3, 2501), value, device=DEVICE)
        tokens = ops.sample(scores, places, table, ops.cutoff(scores, places, table))
        assert 0 <= tokens.min() <= tokens.max() < 2501
        assert ops.logprobs(scores, tokens[:, None], 2)[0].isfinite().all()


@pytest.mark.parametrize("vary", ["seed", "high word", "index"])
@pytest.mark.only("reference")
def test_draws_follow_the_softmax(vary):
    logits, draws = torch.tensor([2.0, 1, 0, 0, -1, 0.5]), 4000
    keys = {"seed": lambda n: (n, 0, 0), "high word": lambda n: (7, n, 3), "index": lambda n: (7, 0, n)}[vary]
    winners = torch.stack([(logits + gumbel(*keys(n), torch.arange(6))).argmax() for n in range(draws)])
    expected = logits.softmax(0) * draws
    assert ((winners.bincount(minlength=6) - expected) ** 2 / expected).sum() < 20.5  # chi-squared at 0.001


@pytest.mark.only("reference")
def test_noise_is_finite_and_depends_only_on_the_token():
    noise = gumbel(-5, 12, 9, torch.arange(1_000_000))
    assert noise.isfinite().all()
    assert (noise.mean(), noise.var()) == pytest.approx((0.5772, math.pi**2 / 6), abs=0.01)
    assert torch.allclose(gumbel(-5, 12, 9, torch.tensor([99, 4])), noise[[99, 4]])


def test_commit_appends_to_each_row():
    for ops in (tuned(), REFERENCE):
        table = token_table(4, 64).table
        ops.commit(ints([11, 22]), ints([[3, 1], [9, 40]]), table)
        assert (table.tokens[3, 10], table.tokens[1, 41], table.lengths[3], table.lengths[1]) == (11, 22, 11, 42)


@pytest.mark.parametrize("dtype", DTYPES)
def test_the_tuned_mask_bars_the_same_tokens(dtype):
    scores, words = randn(4, VOCABULARY, dtype=dtype), VOCABULARY // 32 + 3
    masks = Masks(torch.randint(-(2**31), 2**31, (3, words), dtype=torch.int32, device=DEVICE), ints([2, 0, 2, 1]))
    masks.allowed[0] = -1
    masked = tuned().mask(scores, masks)
    assert torch.equal(masked, REFERENCE.mask(scores, masks)) and torch.equal(masked[1], scores[1])
    assert 0.4 < masked[0].isinf().float().mean() < 0.6
