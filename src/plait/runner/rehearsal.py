"""A dry run of every kind and size of step, so that no request waits for a kernel to be compiled or loaded."""

from collections.abc import Iterator
from itertools import product

import torch
from msgspec.structs import replace

from plait.config.spec import ModelSpec
from plait.ops.types import Masks
from plait.protocol.limits import SCORED_AT_ONCE, Limits
from plait.protocol.params import SamplingParams
from plait.protocol.request import LogprobOptions, Request
from plait.protocol.step import Join, Score, StepPlan
from plait.runner.runner import Runner
from plait.state.dry_run import dry_run

_LONG_CHUNK = 256


@torch.inference_mode()
def rehearse(runner: Runner, spec: ModelSpec) -> None:
    """Before any request: it writes over rows of the token table. The largest step takes its full working space."""
    limits, table = runner.limits, runner.tables.table
    words = torch.zeros(limits.decode_tokens + limits.rows, dtype=torch.int32, device=runner.device)
    masks = Masks(words.new_zeros(1, -(-spec.vocab_size // 32)), words)
    with dry_run():
        for plan in _generating(limits) if spec.task == "generate" else _pooling(limits):
            table.lengths[1:], table.followed[1:] = 2, 1  # as after a step that really ran
            runner.forward(plan)
            runner.sample(masks if plan.guided else None).result()


def _generating(limits: Limits) -> Iterator[StepPlan]:
    """Kernels are chosen by a step's tokens, by its decodes and by its requests' features, each apart from the rest."""
    depth = min(limits.drafts.depth, 2)  # deeper levels repeat the second
    lengths = _sizes(limits.step_tokens) + [3 * size for size in _sizes(_LONG_CHUNK // 4)]  # tokens are not rounded
    for own, most in {0: limits.rows, depth: limits.decode_tokens}.items():
        plans = [_plan(limits, own, *sizes) for sizes in product(_sizes(most), (0, _LONG_CHUNK))]
        for plan in plans + [_plan(limits, own, own, tokens, limits.rows) for tokens in lengths]:
            if plan.starts:  # the last layers then see the prompts too; a tail alone has a decode's kernels
                plan.joins = [_join(plan.rows[-1], SamplingParams())]
                plan.scores = [Score(plan.rows[-1], 0, [0] * min(sum(plan.counts), SCORED_AT_ONCE))]
            yield plan
    for adjusted, filtered, guided in product((False, True), repeat=3):
        bias = {0: 1.0} if adjusted else {}
        params = SamplingParams(top_p=0.5 if filtered else 1, presence_penalty=adjusted, logit_bias=bias)
        yield replace(_plan(limits, 0, 0, 1), joins=[_join(1, params)], guided=guided)
        if depth:
            yield replace(_plan(limits, depth, 2, 0), guided=guided)
    yield _plan(limits, depth, limits.decode_tokens, limits.step_tokens)


def _pooling(limits: Limits) -> Iterator[StepPlan]:
    for tokens, chunks in product(_sizes(limits.step_tokens), (1, limits.rows)):
        plan = _plan(limits, 0, 0, tokens, chunks)
        yield replace(plan, samples=[], pools=plan.samples)


def _plan(limits: Limits, depth: int, decodes: int, tokens: int, chunks: int = 1) -> StepPlan:
    """As far as the limits allow, so many tokens of decode rows, and then so many `tokens` of prompts."""
    drafts, kept = limits.drafts, min(tokens, 1)
    rows = min(max(decodes // (1 + drafts.count(depth)), 1), decodes, limits.rows - kept)
    counts = _shares(min(decodes, rows * (1 + drafts.most if depth else 1), limits.step_tokens - kept), rows)
    tokens, depth = min(tokens, limits.step_tokens - sum(counts)), depth if rows else 0
    counts += _shares(tokens, min(chunks, tokens, limits.rows - rows))
    return StepPlan(
        rows=list(range(1, 1 + len(counts))),
        counts=counts,
        starts=[0] * (len(counts) - rows),
        samples=list(range(len(counts))),
        depth=depth,
        unfollowed=sum(counts) if depth and drafts.stateful else 0,
        longest=min(sum(counts), limits.request_tokens),
    )


def _join(row: int, params: SamplingParams) -> Join:
    return Join(row, Request(key=0, prompt=[0], params=params, max_tokens=1, logprobs=LogprobOptions(top=2)), [0])


def _sizes(most: int) -> list[int]:
    """The powers of two, to which an eager step's decodes are rounded up."""
    return sorted({min(1 << power, most) for power in range(most.bit_length() + 1)})


def _shares(total: int, parts: int) -> list[int]:
    return [(total + part) // parts for part in range(parts)]
