"""A wrong drafter only costs speed, so the drafts themselves are held to oracles."""

import json

import pytest
import torch

import plait
from plait.ops.reference.sampling import gumbel
from tests.support.checkpoints import HYBRIDS, REFERENCES, greedy, random_ids
from tests.support.cores import OpenEngine, meta
from tests.support.drafters import ASSISTANTS, CHAIN, LOOKUP, NEXTN, TREE, assistant, drafted_by, narrowed, watch_drafts
from tests.support.prediction import PREDICTING, PlainPrediction

CASES = json.loads((REFERENCES / "gemma4-assistant" / "expected.json").read_text())["cases"]
REFERENCE_PAIR = drafted_by(REFERENCES / "gemma4-assistant")


@pytest.mark.parametrize("case", CASES, ids=lambda case: len(case["prompt_ids"]))
def test_the_assistants_recorded_drafts(case, monkeypatch):
    engine, logprobs = OpenEngine(REFERENCES / "gemma4", max_running_requests=2, **REFERENCE_PAIR), []
    model, seen = engine.runner.drafter._assistant, watch_drafts(engine)
    logits = model.logits
    monkeypatch.setattr(model, "logits", lambda x: logprobs.append(logits(x).log_softmax(1).max().item()) or logits(x))
    engine.generate(case["prompt_ids"], greedy(9))
    known, paths = seen[0]
    assert (known[-1], list(paths[-1])) == (case["first_id"], case["draft_ids"])
    assert logprobs[:4] == pytest.approx(case["draft_logprobs"], abs=1e-3)


def test_the_assistants_recorded_rounds_together_and_on_a_warm_cache():
    options = {"dtype": "float32", "skip_tokenizer_init": True, "max_total_tokens": 2048, "max_running_requests": 4}
    with plait.Engine(REFERENCES / "gemma4", **options, **REFERENCE_PAIR) as engine:
        for cached in (0, 144):
            lengths, call = [[] for _ in CASES], {"input_ids": [case["prompt_ids"] for case in CASES], "stream": True}
            for chunk in engine.generate(**call, sampling_params=greedy(40)):
                lengths[chunk["index"]].append(len(chunk["output_ids"]))
                assert chunk["index"] < 3 or chunk["meta_info"]["cached_tokens"] == cached
            for case, own in zip(CASES, lengths, strict=True):
                assert (torch.tensor(own).diff() - 1).tolist()[: len(case["accepted"])] == case["accepted"]


def best_tree(expand, depth, width, count):
    """The paths that the rule in docs/speculation.md keeps. `expand(path)` gives the log-probabilities after one."""
    frontier, found = [(0.0, ())], []
    for _ in range(depth):
        tops = [(score, path, expand(path).topk(width)) for score, path in frontier]
        children = [(s + v, (*p, t)) for s, p, top in tops for v, t in zip(*(x.tolist() for x in top), strict=True)]
        found += children
        frontier = sorted(children, reverse=True)[:width]
    return [path for _, path in sorted(found, key=lambda entry: -entry[0])[:count]]


def rule(shape):
    return (3, 3, 7) if shape is TREE else (4, 1, 4)


@torch.no_grad()
def assistants_tree(whole, model, known, shape):
    """What transformers' assistant drafts for a `narrowed` request."""
    target = getattr(whole.model, "language_model", whole.model)
    ran = target(torch.tensor([known[:-1]]), return_shared_kv_states=True, use_cache=False)
    cache = dict(ran.shared_kv_states)
    cache["sliding_attention"] = tuple(x[:, :, -24:] for x in cache["sliding_attention"])

    def expand(path):
        hidden, position = ran.last_hidden_state[:, -1:], torch.tensor([[len(known) - 2]])
        for token in (known[-1], *path):
            both = torch.cat([target.embed_tokens(torch.tensor([[token]])), hidden], dim=-1)
            out = model(inputs_embeds=both, position_ids=position, shared_kv_states=cache)
            hidden, logits = out.last_hidden_state, out.logits[0, 0]
        if model.masked_embedding:  # transformers leaves the other clusters some probability
            logits[logits == logits.min()] = -torch.inf
        logits[5:8] += 30
        return logits.log_softmax(0)

    return best_tree(expand, *rule(shape))


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("name", ASSISTANTS)
def test_assistants_equal_transformers_and_write_nothing(tiny, name, shape):
    checkpoint = tiny(name)
    folder, model = assistant(checkpoint, name)
    engine = OpenEngine(checkpoint.folder, max_running_requests=2, **drafted_by(folder, shape))
    seen, drafter, arena = watch_drafts(engine), engine.runner.drafter, engine.runner.arena.bytes
    propose = drafter.propose

    def harmless(plan):
        before = arena.clone()
        propose(plan)
        assert torch.equal(arena, before)

    drafter.propose = harmless
    engine.generate([random_ids(45), random_ids(3, 1)], narrowed(24))
    for known, paths in seen[:8]:
        assert paths == assistants_tree(checkpoint.model, model, known, shape)


@pytest.mark.parametrize("temperature", [0, 0.7])
@pytest.mark.parametrize("name", ["mistral", "longcat-lite", "gemma4", "qwen3.5", "jet-nemotron"])
def test_a_draft_models_trees_equal_those_of_its_oracle(tiny, name, temperature):
    engine = OpenEngine(tiny().folder, max_running_requests=2, **drafted_by(tiny(name).folder, TREE))
    seen, prompts = watch_drafts(engine), [random_ids(45), random_ids(45, 1)]
    engine.generate(prompts, narrowed(30, temperature=temperature, seed=11, frequency_penalty=0.3))
    for known, paths in seen[:8]:

        def expand(path, known=known):
            output, scores = [*known[45:], *path], tiny(name).logprobs([*known, *path])[-1]
            scores[5:8] += 30 - 0.3 * torch.tensor([output.count(token) for token in (5, 6, 7)])
            if temperature:
                scores = scores / temperature + gumbel(11, 0, len(output), torch.arange(len(scores)))
            return scores.log_softmax(0)

        assert paths == best_tree(expand, *rule(TREE))


def check_predictions(plain, seen, shape, resumed=0):
    assert seen
    for known, paths in seen:

        def expand(path, known=known):
            logits = plain.logits(known, path, resumed)
            logits[5:8] += 30
            return logits.log_softmax(0)

        assert paths == best_tree(expand, *rule(shape))


@pytest.mark.parametrize("shape", [CHAIN, TREE], ids=["chain", "tree"])
@pytest.mark.parametrize("name", PREDICTING)
def test_a_prediction_layers_drafts_equal_its_plain_computation(tiny, name, shape):
    """The prompts come in chunks, beside another's rounds. The third takes a row that another has left."""
    plain = PlainPrediction(tiny(name), name)
    engine = OpenEngine(plain.folder, max_running_requests=2, chunked_prefill_size=32, **NEXTN, **shape)
    engine.runner.drafter._ring.normal_()  # nothing that a row's last owner left may be read
    seen = watch_drafts(engine)
    results = engine.generate([[9], random_ids(70), random_ids(5, 1)], narrowed(22))
    whole = [entry for entry in seen if len(entry[1]) == rule(shape)[2]]
    check_predictions(plain, whole[:: len(whole) // 5], shape)
    assert sum(meta(results, "spec_num_correct_drafts")) > 0


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next"])
def test_a_prediction_layer_resumes_from_a_cache_hit_and_after_standing_idle(tiny, name):
    plain, prompt = PlainPrediction(tiny(name), name), random_ids(325)
    engine = OpenEngine(plain.folder, max_running_requests=2, **NEXTN)
    engine.generate(prompt, greedy(1))
    engine.runner.drafter._ring.normal_()
    depths, seen = iter([0] * 45 + [4] * 2 + [0] * 99), watch_drafts(engine)
    engine.core.scheduler._depths.choose = lambda rows, deepest: next(depths)
    assert engine.generate(prompt, narrowed(60))["meta_info"]["cached_tokens"] == 320
    check_predictions(plain, [entry for entry in seen if entry[1]], CHAIN, resumed=320)


@pytest.mark.parametrize("name", ["llama", "mistral", "longcat-lite", *HYBRIDS])
def test_a_model_that_drafts_for_itself_is_always_right_also_after_a_cache_hit(tiny, name):
    options = {"max_total_tokens": 4096, "max_running_requests": 4, "chunked_prefill_size": 128}
    engine = OpenEngine(tiny(name).folder, **options, **drafted_by(tiny(name).folder))
    prompts = [random_ids(330), [3], random_ids(30, 1)]
    params = [greedy(41), greedy(41, temperature=1, seed=5), greedy(41, temperature=0.7, top_k=20, frequency_penalty=1)]
    for turn in range(2):
        results = engine.generate(prompts, params)
        assert meta(results, "spec_accept_rate") == [1] * 3 and meta(results, "spec_verify_ct") == [8] * 3
        assert (meta(results, "cached_tokens")[0] >= 320) == bool(turn)
        prompts = [prompt + result["output_ids"] for prompt, result in zip(prompts, results, strict=True)]


@pytest.mark.parametrize("name", ["mistral", "jet-nemotron"])
def test_a_draft_model_that_stood_idle_has_caught_up(tiny, name):
    engine = OpenEngine(tiny(name).folder, max_running_requests=2, **drafted_by(tiny(name).folder, {}))
    depths = iter([0] * 45 + [2] * 3 + [0] * 5 + [6] * 99)
    engine.core.scheduler._depths.choose = lambda rows, deepest: next(depths)
    results = engine.generate([random_ids(20), [9]], greedy(95))
    assert meta(results, "spec_accept_rate") == [1, 1] and min(meta(results, "spec_num_correct_drafts")) > 30


def test_lookup_offers_what_followed_the_longest_match_and_nothing_without_one(tiny):
    engine = OpenEngine(tiny().folder, max_running_requests=2, **LOOKUP, **CHAIN)
    seen, forced = watch_drafts(engine), greedy(7, logit_bias={3: 100})
    results = engine.generate([[0, 1, 2, 3, 10, 11, 12, 13, 9, 1, 2, 3, 20, 21, 0, 1, 2], [50, 51]], forced)
    assert seen[0][1][-1] == (10, 11, 12, 13)
    # The second has a match only once it has four equal tokens, and then room for two drafts.
    assert meta(results, "spec_num_proposed_drafts")[1] == meta(results, "spec_num_correct_drafts")[1] == 2
