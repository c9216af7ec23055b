"""Every family with every drafter that fits it gives what it gives alone, and what transformers gives."""

from itertools import pairwise

import pytest

from plait.config.memory import PAGE
from plait.config.states import Windowed
from tests.support.checkpoints import HYBRIDS, greedy, random_ids
from tests.support.cores import OpenEngine, assert_replayed, meta
from tests.support.drafters import (
    ASSISTANTS,
    CHAIN,
    LOOKUP,
    NEXTN,
    TREE,
    assistant,
    blurred,
    drafted_by,
    narrowed,
    noise,
    watch_drafts,
)
from tests.support.kernels import GPU
from tests.support.prediction import PREDICTING, PlainPrediction

FAMILIES = ["llama", "mistral", "qwen2-mixed", "qwen3", *HYBRIDS, "gemma4-unified"]
SHAPES = {"chain": CHAIN, "tree": TREE, "adaptive": {}}
CHAINS = [(name, drafter, "chain") for name in FAMILIES for drafter in ("lookup", "blurred")]  # as in tests/matrix
CASES = [pytest.param(*case, marks=pytest.mark.long) for case in CHAINS]
CASES += [(name, "blurred", "tree") for name in FAMILIES]
CASES += [(name, "assistant", shape) for name in ASSISTANTS for shape in ("chain", "tree")]
CASES += [("llama", "jet-nemotron", "tree"), ("qwen3.5", "gemma4", "chain"), ("gemma4", "qwen3.5", "adaptive")]
CASES += [("jet-nemotron", "lookup", "adaptive"), ("gemma4", "assistant", "adaptive")]
CASES += [(name, "prediction", ("tree", "chain")[index % 2]) for index, name in enumerate(PREDICTING)]
CASES += [(name, "lookup", "chain") for name in ("mixtral", "qwen3-moe", "deepseek-v2", "longcat-lite")]
CASES += [("gpt-oss", "blurred", "tree"), ("longcat-lite", "blurred", "tree"), ("gemma4-moe", "assistant", "chain")]

FAMILIAR = [5 + token % 3 for token in random_ids(80)]  # so that a lookup has matches early in a narrowed output
SHARED = FAMILIAR + random_ids(250)
PROMPTS = [SHARED + random_ids(9, 1), [8], random_ids(5, 2), random_ids(20, 3), SHARED[:321], random_ids(70, 4)]
PARAMS = [
    greedy(20),
    narrowed(25, presence_penalty=0.5, frequency_penalty=0.3),
    greedy(22, temperature=0.8, top_p=0.9, seed=1),
    narrowed(26, temperature=1.5, seed=2, frequency_penalty=0.4, repetition_penalty=1.2),
    narrowed(20, temperature=1, seed=4),
    narrowed(28, temperature=1, top_k=2, seed=3),
]
CROWD = (
    [[first, *FAMILIAR[20 * first :][:19], 1, 2] for first in range(4)],
    [*(narrowed(16, temperature=n, seed=n, frequency_penalty=1) for n in range(3)), greedy(16, frequency_penalty=2)],
)


def options_for(tiny, name, drafter, shape):
    if drafter == "lookup":
        return LOOKUP | SHAPES[shape]
    if drafter == "prediction":
        return NEXTN | SHAPES[shape] | {"model_path": PlainPrediction(tiny(name), name).folder}
    if drafter == "assistant":
        return drafted_by(assistant(tiny(name), name)[0], SHAPES[shape])
    return drafted_by(blurred(tiny(name)) if drafter == "blurred" else tiny(drafter).folder, SHAPES[shape])


@pytest.fixture(scope="module")
def alone(tiny):
    made = {}

    def get(name):
        if name not in made:
            engine = OpenEngine(tiny(name).folder, max_running_requests=8, chunked_prefill_size=128)
            made[name] = [engine.generate(*call, return_logprob=True) for call in ((PROMPTS, PARAMS), CROWD)]
            tiny(name).assert_greedy(PROMPTS[0], made[name][0][0])
        return made[name]

    return get


def check(results, expected):
    for result, plain in zip(results, expected, strict=True):
        assert result["output_ids"] == plain["output_ids"]
        own, theirs = ([entry[0] for entry in r["meta_info"]["output_token_logprobs"]] for r in (result, plain))
        assert own == pytest.approx(theirs, abs=1e-3)
    assert 0 < sum(meta(results, "spec_num_correct_drafts")) < sum(meta(results, "spec_num_proposed_drafts"))
    return results


@pytest.mark.parametrize(("name", "drafter", "shape"), CASES)
def test_batched_on_cache_hits_and_under_preemption(tiny, alone, name, drafter, shape):
    """The sequences pass every window. The second call resumes from what speculating requests left."""
    mixed, crowded = alone(name)
    options = {"max_running_requests": 8, "chunked_prefill_size": 128, **options_for(tiny, name, drafter, shape)}
    engine = OpenEngine(tiny(name).folder, max_total_tokens=4096, **options)
    check(engine.generate(PROMPTS, PARAMS, return_logprob=True), mixed)
    assert engine.core.overlapped_steps > 10
    engine.runner.runs_ahead = GPU
    warm = check(engine.generate(PROMPTS[::4], PARAMS[::4], return_logprob=True), mixed[::4])
    assert meta(warm, "cached_tokens")[0] == 336
    assert_replayed(engine, 1, tails=drafter != "prediction")

    engine.squeeze(pages=8)
    assert sum(meta(check(engine.generate(*CROWD, return_logprob=True), crowded), "num_retractions")) > 0


@pytest.mark.parametrize(("name", "shape", "nodes"), [("qwen3.5", CHAIN, 5), ("jet-nemotron", TREE, 8)])
def test_a_prompt_as_long_as_a_round_is_not_taken_for_one(tiny, name, shape, nodes):
    """The second and third share a step with the first's rounds. The others follow hits, or run alone."""
    engine, long = OpenEngine(tiny(name).folder, max_running_requests=2, **drafted_by(tiny(name).folder, shape)), SHARED
    steps, forward = [], engine.runner.forward
    engine.runner.forward = lambda plan: steps.append((plan.decodes, plan.counts)) or forward(plan)
    short = random_ids(nodes, 1)
    prompts = [long[:321], short, [7], long[: 320 + nodes], long[:321]]
    results = engine.generate(prompts, [greedy(60), *[greedy(2)] * 4], return_logprob=True)
    results.append(engine.generate(short, greedy(2), return_logprob=True))
    for prompt, result in zip([*prompts, short], results, strict=True):
        tiny(name).assert_greedy(prompt, result)
    assert meta(results, "cached_tokens") == [0, 0, 0, 320, 320, 0]
    assert (1, [nodes, nodes]) in steps and (1, [nodes, 1]) in steps and (0, [nodes]) in steps


@pytest.mark.parametrize("ahead", [True, False])
@pytest.mark.parametrize("name", ["qwen3.5", "jet-nemotron"])
def test_recurrent_state_holds_an_accepted_lookup_when_the_next_finds_nothing(tiny, name, ahead):
    """The prompt holds the output's first six tokens, so one round accepts three drafts and no other has any."""
    engine = OpenEngine(tiny(name).folder, max_running_requests=1, **LOOKUP, **CHAIN)
    engine.runner.runs_ahead = ahead
    prompt = [*engine.generate([1], noise(6))["output_ids"], 1, 2]
    result = engine.generate(prompt, noise(12), return_logprob=True)
    tiny(name).assert_scores(prompt, result)
    keys = ("spec_verify_ct", "spec_num_proposed_drafts", "spec_num_correct_drafts")
    assert [result["meta_info"][key] for key in keys] == [8, 4, 3]


def test_lookup_finds_nothing_of_the_request_that_had_its_row_before(tiny):
    engine = OpenEngine(tiny().folder, max_running_requests=1, **LOOKUP, **CHAIN)
    output = engine.generate([1], noise(12))["output_ids"]
    results = engine.generate([[*random_ids(20), *output, 1], [1]], noise(12))
    assert [result["output_ids"] for result in results] == [output] * 2
    assert meta(results, "spec_num_correct_drafts")[0] > 4 and meta(results, "spec_num_proposed_drafts")[1] == 0


@pytest.mark.parametrize(("drafter", "shape"), [("blurred", "chain"), ("assistant", "tree")])
def test_drafts_that_are_rejected_across_the_windows_edge_free_no_page_too_soon(tiny, drafter, shape):
    checkpoint, prompt = tiny("gemma4"), random_ids(20)
    options = {"max_running_requests": 1, "disable_radix_cache": True}
    engine = OpenEngine(checkpoint.folder, **options, **options_for(tiny, "gemma4", drafter, shape))
    [group] = [i for i, group in enumerate(engine.runner.arena.plan.groups) if isinstance(group.state, Windowed)]
    seen, freed, step = watch_drafts(engine), [], engine.core.step

    def watched():
        for run in engine.core.scheduler.running:
            freed.append(run.lease.first[group] * PAGE)
            assert freed[-1] <= max(len(run.sequence.tokens) - 24, 0)
        return step()

    engine.core.step, params = watched, narrowed(50, temperature=1, seed=1)
    result = engine.generate(prompt, params, return_logprob=True)
    assert result["output_ids"] == OpenEngine(checkpoint.folder, **options).generate(prompt, params)["output_ids"]
    checkpoint.assert_scores(prompt, result)
    rounds = [
        (len(known), len(after), max(map(len, paths), default=0)) for (known, paths), (after, _) in pairwise(seen)
    ]
    rejected = [(start, start + depth) for start, end, depth in rounds if end <= start + depth]
    assert any(start <= 24 < reach for start, reach in rejected) and any(start > 48 for start, _ in rejected)
    assert max(freed) > 0 and any(start > 48 and end > start + 1 for start, end, _ in rounds)
