"""Any mix of features gives what a plain run gives, and each feature is seen to act. MATRIX_SEED draws other mixes."""

import json
import os
import random
import re
from dataclasses import replace

import numpy as np
import pytest

from plait.config.families import all_families
from plait.config.states import FP8, Recurrent
from tests.matrix.choices import FALLBACK, FAMILIES, draw_cases, label
from tests.matrix.trial import PATTERN, PENALTIES, SHARED, Plain, asks_of, featured_engine, rounds, run_waves
from tests.support.cores import meta, spec_of
from tests.support.kernels import GPU

SEED = int(os.environ.get("MATRIX_SEED", 0))
CASES = draw_cases(SEED)
FEATURED = (1, 4, 0, 3)  # of the asks, the shortest first


def logprobs(result):
    info = result["meta_info"]
    entries = [entry for side in ("input", "output") for entry in info.get(f"{side}_token_logprobs") or ()]
    entries += [entry for top in info.get("output_top_logprobs") or () for entry in top]
    return [value or 0 for value, _, _ in entries]


@pytest.mark.parametrize("case", CASES, ids=label)
def test_a_mix_of_features_gives_the_plain_answer(tiny, case, record_property):
    record_property("case", json.dumps(case))
    draw = random.Random(f"{SEED} {label(case)}")
    for scarce in (640, 1024, 1536):  # too little memory may leave no prefix to hit; each try must give right answers
        if not (idle := check_a_draw(tiny, case, draw, scarce)):
            break
    assert not idle


def check_a_draw(tiny, case, draw, scarce):
    """Gives the features that did not act."""
    asks = asks_of(case, draw)
    with featured_engine(case, tiny, draw, scarce) as engine:
        outcome = run_waves(engine, case, asks, draw)
    plain, tie = Plain(case, tiny), 0.2 if rounds(case) else 1e-3
    errors = [0]
    for ask, result in zip(asks, outcome.results, strict=True):
        expected = plain.answer(ask, result["output_ids"], tie)
        assert result["output_ids"] == expected["output_ids"]
        assert result["meta_info"]["finish_reason"] == expected["meta_info"]["finish_reason"]
        assert not any(meta([expected] if case["cache"] else [expected, result], "cached_tokens"))
        errors += list(np.abs(np.subtract(logprobs(result), logprobs(expected))))
    assert np.median(errors) < 1e-2 if rounds(case) else max(errors) < 1e-3
    for index, result in outcome.aborted:
        tokens = result["output_ids"]
        assert result["meta_info"]["finish_reason"]["type"] == "abort"
        if tokens != outcome.results[index]["output_ids"][: len(tokens)]:
            assert tokens == plain.answer(asks[index], tokens, tie)["output_ids"][: len(tokens)]
    assert engine.runner.ops.name == engine.runner.device.type
    assert engine.runner.passes.replays[0] or case["family"] == FALLBACK or (GPU and case["ranks"])  # over gloo
    return [name for name, acted in evidence(case, engine, plain, asks, outcome).items() if case[name] and not acted()]


def test_it_has_every_family_that_generates(tiny):
    present = {spec_of(tiny(name).folder).family for name in FAMILIES if name != FALLBACK}
    generating = {
        name for name, own in all_families().items() if own.defaults.get("is_causal", True) and not own.assists
    }
    assert present == generating


def unpenalized(plain, ask):
    params = {key: value for key, value in ask.params.items() if key not in PENALTIES}
    return plain.answer(replace(ask, params=params))["output_ids"]


def evidence(case, engine, plain, asks, outcome):
    """For each choice, whether the run shows it at work."""
    results, plans = outcome.results, outcome.plans
    states = [group.state for group in engine.runner.arena.plan.groups if not isinstance(group.state, Recurrent)]
    branched = any(max(plan.counts[: plan.decodes], default=0) > 1 + plan.depth for plan in plans)
    scored = len(asks[0].prompt) - SHARED if case["logprobs"] == "prompt" else 0
    depths = {plan.depth for plan in plans}
    return {
        "quantization": lambda: plain.runner.limits.memory.weights < 0.8 * plain.stored_bytes,
        "drafter": lambda: sum(meta(results, "spec_num_correct_drafts")) > 0,
        "drafts": lambda: branched == (case["drafts"] == "tree") and len(depths) > 1,
        "ranks": lambda: engine.runner._ranks.count == 2,
        "logprobs": lambda: len(logprobs(results[0])) == 3 * len(results[0]["output_ids"]) + scored,
        "cache": lambda: meta(results, "cached_tokens")[3] >= SHARED,
        "chunks": lambda: any(0 < start < SHARED for plan in plans for start in plan.starts),
        "pressure": lambda: any(meta(results + [result for _, result in outcome.aborted], "num_retractions")),
        "grammar": lambda: all(re.fullmatch(PATTERN, results[index]["text"]) for index in FEATURED),
        "penalties": lambda: any(unpenalized(plain, asks[index]) != results[index]["output_ids"] for index in FEATURED),
        "fp8_cache": lambda: all(state.dtype == FP8 for state in states),
        "aborts": lambda: len(outcome.aborted) == 4,
        "ahead": lambda: engine.core.overlapped_steps > 10,
    }
