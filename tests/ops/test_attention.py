"""Tuned attention against the reference, and the reference against attention written out token by token."""

import pytest
import torch

from plait.config.memory import PAGE
from plait.ops.reference import REFERENCE
from plait.ops.types import Layout, Shape
from tests.support.kernels import DTYPES, WIDE_UNLESS_GPU, assert_near, ints, randn, tuned
from tests.support.steps import HEADS, STEPS, TREE, Step


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize(("heads", "window", "normed"), [("odd", None, True), ("odd", 3, False), ("plain", 40, False)])
def test_tuned_attention(dtype, name, heads, window, normed):
    Step(name, HEADS[heads], dtype, window, normed=normed).check_tuned()


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize("name", ["decodes", "mixed"])
@pytest.mark.parametrize(("pairs", "reach", "changes"), [(3, 12, {"v_norm": True}), (4, 4, {"cap": 1.5})])
def test_partial_rotation_normed_values_and_capped_scores(dtype, name, pairs, reach, changes):
    Step(name, HEADS["odd"], dtype, 40, normed=True).vary(pairs, reach, **changes).check_tuned()


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize("name", ["one decode", "trees"])
def test_sinks_take_a_share_of_the_attention(dtype, name):
    step = Step(name, (4, 2, 24), dtype, 150)
    plain = step.run(REFERENCE, step.planes.clone())[1]
    drained = step.vary(12, 12, sinks=randn(4) + 4).check_tuned()
    assert (drained.float().norm(dim=1) < 0.95 * plain.float().norm(dim=1)).all()


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize("name", ["one decode", "mixed", "trees", "only trees"])
def test_a_layer_that_shares_a_cache_reads_what_its_owner_stored(dtype, name):
    step = Step(name, (2, 1, 24), dtype, 40, normed=True)
    expected, stored = step.check_tuned(), step.planes.clone()
    for ops in (tuned(), REFERENCE):
        assert_near(step.run(ops, step.planes, stores=False)[1], expected)
        assert torch.equal(step.planes.nan_to_num(1), stored.nan_to_num(1))


@pytest.mark.parametrize("window", [None, 2])
def test_a_tree_in_several_passes_equals_one(window):
    """As a draft model runs it: the root after the known token before it, and then a few nodes at a time."""
    whole = Step(([(30, 9)], [], 0), HEADS["odd"], torch.float32, window)
    expected, qkv = whole.check_tuned(), whole.qkv
    for first, count in ((1, 2), (3, 3), (6, 1), (7, 1), (8, 1)):
        whole.layout, whole.shape = (
            Layout(*map(ints, ([1, 1, count], [1], [first], [0, count]))),
            Shape(4, 4, False, True),
        )
        whole.qkv, whole.live = qkv.roll(-first, 0)[:4], count
        assert_near(whole.check_tuned(), expected[first : first + count])


@pytest.mark.parametrize("dtype", DTYPES)
def test_heads_too_wide_for_one_pass(dtype):
    Step(([(40, 1)], [(16, 70)], 1), (2, 1, 400), dtype, normed=True).vary(50, 200, v_norm=True).check_tuned()


@pytest.mark.parametrize(("heads", "window"), [((2, 1, 200), 40), ((4, 4, 80), None)])
def test_a_lone_decode_in_many_small_programs(heads, window):
    """A wide head's parts are merged by several programs; with more KV heads, each split takes several passes."""
    for length in (0, 300):
        Step(([(length, 1)], [], 0), heads, torch.float16, window, normed=True).check_tuned()


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize("name", ["decodes", "trees"])
def test_with_no_pair_to_turn_keys_are_stored_as_they_come(dtype, name):
    step = Step(name, HEADS["odd"], dtype).vary(0, 1)
    step.check_tuned()
    slot = step.sequences[0][0]
    stored = step.planes[step.pages[step.rows[0], slot // PAGE], 0, :, slot % PAGE]
    assert torch.equal(stored, step.qkv.view(-1, 10, 24)[0, 6:8])


@pytest.mark.parametrize("name", ["decodes", "mixed", "trees"])
@pytest.mark.only("reference")
def test_the_reference_scores_a_few_queries_at_a_time_to_the_same_result(name, monkeypatch):
    step = Step(name, HEADS["odd"], torch.float32).vary(12, 12, cap=3.0, sinks=randn(6))
    whole = step.run(REFERENCE, step.planes)[1]
    monkeypatch.setattr("plait.ops.reference.attention._SCORES", 1000)
    assert_near(step.run(REFERENCE, step.planes)[1], whole)


def test_more_short_prompts_than_the_grid_has_programs():
    Step(([], [(0, 2)] * 12, 0), (1, 1, 16), torch.float32).check_tuned()


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "window"),
    [((32, 8, 128), None), ((28, 4, 80), 500), ((8, 1, 256), 512), ((8, 1, 512), None), ((32, 8, 64), None)],
)
def test_real_sizes(dtype, heads, window):
    decodes = [(length, 1) for length in range(5, 3000, 41)]
    for step in ((decodes, [], 7), ([(5000, 1)], [], 0), (decodes[::9], [(0, 1500), (1024, 700)], 0)):
        Step(step, heads, dtype, window, normed=True).check_tuned()
    for step in (([(2000, 5)], [], 3), ([(length, 9) for length, _ in decodes], [], 0)):
        Step(step, heads, dtype, window, normed=True).check_tuned()


@pytest.mark.gpu
def test_pages_past_four_billion_elements():
    for name in ("decodes", "mixed"):
        step = Step(name, HEADS["plain"], torch.bfloat16, page_gap=1 << 29)
        assert len(step.planes) * step.planes.stride(0) > 1 << 32
        step.check_tuned()
        del step
    torch.cuda.empty_cache()


@pytest.mark.parametrize(("name", "window"), [("mixed", None), ("mixed", 20), ("trees", None), ("trees", 3)])
@pytest.mark.only("reference")
def test_the_reference_is_attention(name, window):
    step = Step(name, HEADS["odd"], torch.float32, window)
    _, actual = step.run(REFERENCE, step.planes)
    qkv, expected = iter(step.qkv.view(-1, 10, 24)), []

    def turn(x, position):
        (cos, sin), (first, second) = step.attend.rotary[position].chunk(2), x.chunk(2, -1)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)

    for index, (row, (computed, new)) in enumerate(zip(step.rows, step.sequences, strict=True)):
        past = [step.planes[step.pages[row, slot // PAGE], :, :, slot % PAGE] for slot in range(computed)]
        decoding, paths, queries = index < step.decodes, [], []
        for node in range(new):
            q, k, v = next(qkv).split([6, 2, 2])
            before = paths[TREE[node] if decoding else node - 1] if node else past
            paths.append([*before, torch.stack([turn(k, len(before)), v])])
            queries.append(turn(q, len(before)))
        for q, path in zip(queries, paths, strict=True):
            seen = path[-(window or 10**6) :]
            keys, values = torch.stack(seen).repeat_interleave(3, dim=2).unbind(1)
            weights = (torch.einsum("hd,nhd->hn", q, keys) * 24**-0.5).softmax(-1)
            expected.append(torch.einsum("hn,nhd->hd", weights, values).flatten())
    assert_near(actual, torch.stack(expected))
