"""Tuned experts against the reference. The families' tests hold the reference to transformers."""

from dataclasses import replace

import pytest
import torch

from plait.config.routing import Routing
from plait.ops.reference import REFERENCE
from plait.ops.reference.experts import route
from plait.ops.types import Clamp, Mixture, Norm, Router
from tests.support.kernels import DEVICE, DTYPES, WIDE_UNLESS_GPU, assert_near, ints, packed, randn, tuned

GROUPED = {"groups": 3, "kept_groups": 2}
ROUTINGS = {
    "softmax": Routing(18, 20, 2, renormalize=True),
    "sigmoid": Routing(9, 20, 3, sigmoid=True, preferences=True, **GROUPED, group_best=2, shared_width=40),
    "best of a group": Routing(6, 20, 3, **GROUPED, shared_width=20, shared_gate=True),
    "identities": Routing(3, 20, 2, identities=4, preferences=True),
}


def mixture_of(routing, hidden, dtype, gate="silu", biased=False, router_dtype=None):
    torch.manual_seed(0)
    count, width = routing.experts + routing.shared, routing.width

    def weight(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device=DEVICE).normal_(0, shape[-1] ** -0.5)

    router = Router(
        routing,
        weight(routing.choices + routing.shared_gate, hidden, dtype=router_dtype or dtype),
        1 + randn(routing.choices, scale=0.2),
        randn(routing.choices, dtype=dtype) if biased else None,
        randn(routing.choices, scale=0.3 / routing.choices) if routing.preferences else None,
    )
    biases = (weight(count, 2 * width), weight(count, hidden)) if biased else ()
    return Mixture(router, weight(count, 2 * width, hidden), weight(count, hidden, width), gate, None, *biases)


def check(mixture, tokens, padding=0, residual=True):
    x = randn(tokens + padding, mixture.down.shape[1], dtype=mixture.down.dtype)
    x[tokens:] = torch.nan
    rows, onto = ints([1] * tokens + [0] * padding), randn(*x.shape, dtype=x.dtype, scale=0.05) if residual else None
    own = replace(mixture, gate_up=packed(tuned(), mixture.gate_up, True), down=packed(tuned(), mixture.down))
    actual = tuned().experts(x, rows, own, onto)[:tokens]
    assert actual.dtype == x.dtype
    assert_near(actual, REFERENCE.experts(x, rows, mixture, onto)[:tokens])
    assert torch.equal(actual, tuned().experts(x, rows, own, onto)[:tokens])


@pytest.mark.parametrize("dtype", WIDE_UNLESS_GPU)
@pytest.mark.parametrize(("tokens", "padding"), [(1, 0), (18, 1)])
@pytest.mark.parametrize("name", ROUTINGS)
def test_each_kind_of_routing(dtype, tokens, padding, name):
    check(mixture_of(ROUTINGS[name], 24, dtype), tokens, padding)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("tokens", [1, 2, 5])
def test_biases_clamped_gates_and_a_wider_router(dtype, tokens):
    mixture = mixture_of(ROUTINGS["softmax"], 41, dtype, Clamp(0.7, 1.702), biased=True, router_dtype=torch.float32)
    check(mixture, tokens, residual=False)


@pytest.mark.parametrize("tokens", [1, 3])
@pytest.mark.parametrize(("name", "own"), [("softmax", True), ("softmax", False), ("identities", False)])
def test_norms(tokens, name, own):
    mixture, norms = mixture_of(ROUTINGS[name], 24, torch.float32, "gelu"), [Norm(randn(24), 0.1) for _ in "ab"]
    check(replace(mixture, norm=norms[0], router=replace(mixture.router, norm=norms[1] if own else None)), tokens)


@pytest.mark.parametrize("name", ["softmax", "sigmoid"])
@pytest.mark.only("cuda")
def test_ties_go_to_the_first_nan_to_real_experts_and_padding_to_none(name):
    tuned()
    from plait.ops.cuda import experts

    router = replace(mixture_of(ROUTINGS[name], 8, torch.float32).router, preferences=None)
    routing, logits = router.routing, torch.zeros(3, router.routing.choices, device=DEVICE)
    logits[1] = torch.nan
    ids, weights = experts.route(logits, ints([1, 1, 0]), router)
    assert ids[0].tolist() == route(randn(1, 8, scale=0), router)[0][0].tolist()
    assert len(set(ids[1].tolist()) & set(range(routing.experts + routing.shared))) == routing.slots
    assert (ids[2] == -1).all() and not weights[2].any()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("routing", "hidden"),
    [
        (Routing(128, 768, 8, renormalize=True), 2048),
        (Routing(256, 1024, 12, identities=128, preferences=True), 3072),
        (Routing(256, 128, 8, sigmoid=True, groups=8, kept_groups=4, group_best=2, shared_width=128), 7168),
        (Routing(8, 14336, 2, renormalize=True), 4096),
    ],
)
def test_real_sizes(routing, hidden):
    mixture = mixture_of(routing, hidden, torch.bfloat16)
    for tokens in (1, 3, 40, 700):
        check(mixture, tokens, padding=tokens // 3)


@pytest.mark.gpu
def test_experts_past_four_billion_elements():
    mixture = mixture_of(Routing(1100, 1024, 8, preferences=True), 2048, torch.bfloat16)
    assert mixture.gate_up[:-8].numel() > 1 << 32
    mixture.router.preferences[-8:] = 1
    for tokens in (1, 40):
        check(mixture, tokens)
