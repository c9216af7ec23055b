"""Two ranks and four give what one gives, and what transformers gives."""

import json
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from plait.ops.reference import REFERENCE
from tests.models.test_packed_checkpoints import FOLDER, NAMES, TOLERANCE, errors
from tests.models.test_quantized import scores
from tests.models.test_references import cases_of
from tests.models.test_references import check as check_reference
from tests.support.checkpoints import REFERENCES, greedy, random_ids
from tests.support.cores import OpenEngine, meta
from tests.support.drafters import CHAIN, LOOKUP, NEXTN, TREE, assistant, blurred, drafted_by, narrowed
from tests.support.encoders import assert_same, vectors, write_encoder
from tests.support.kernels import GPU
from tests.support.prediction import PlainPrediction
from tests.support.ranks import split_engine

LONG = [5 + token % 3 for token in random_ids(40)] + random_ids(285)
PROMPTS = [LONG, [8, 299, 150], LONG[39::-1]]
PARAMS = [greedy(4), greedy(5, temperature=0.8, top_p=0.9, seed=1), narrowed(10, temperature=2, seed=2)]
SIZES = (2,) if GPU else (2, 4)  # there each rank compiles its own kernels
SMALL = {"max_running_requests": 4, "chunked_prefill_size": 256}
DRAFTERS = {
    "llama-biased": ("blurred", CHAIN),
    "mistral": ("lookup", CHAIN),
    "qwen2-mixed": ("undivided", TREE),
    "qwen3": ("blurred", {}),
    "phi3": ("lookup", CHAIN),
    "olmo2": ("blurred", CHAIN),
    "gemma2": ("lookup", CHAIN),
    "gemma3": ("lookup", CHAIN),
    "gemma4": ("assistant", TREE),
    "gemma4-unified": ("assistant", CHAIN),
    "gemma4-moe": ("assistant", CHAIN),
    "qwen3.5": ("prediction", TREE),
    "jet-nemotron": ("blurred", TREE),
    "mixtral": ("lookup", CHAIN),
    "qwen3-moe": ("lookup", CHAIN),
    "qwen3-next": ("prediction", CHAIN),
    "qwen3.5-moe-multimodal": ("lookup", CHAIN),
    "gpt-oss": ("lookup", CHAIN),
    "glm4-moe": ("prediction", CHAIN),
    "deepseek-v2": ("lookup", CHAIN),
    "deepseek-v3": ("prediction", TREE),
    "longcat-lite": ("lookup", CHAIN),
}
AKIN = {  # each is split as one of the others is
    *("mistral", "qwen3", "phi3", "gemma2", "gemma3", "gemma4-unified", "qwen3.5", "mixtral", "qwen3-moe"),
    *("qwen3.5-moe-multimodal", "glm4-moe", "deepseek-v2"),
}


def drafting(tiny, name):
    checkpoint, (drafter, shape) = tiny(name, by_four=True), DRAFTERS[name]
    if drafter == "lookup":
        return LOOKUP | shape
    if drafter == "prediction":
        return NEXTN | shape | {"model_path": PlainPrediction(checkpoint, name).folder}
    if drafter == "assistant":
        return drafted_by(assistant(checkpoint, name)[0], shape)
    return drafted_by(blurred(checkpoint) if drafter == "blurred" else tiny().folder, shape)  # whose 6 heads 4 miss


def logprobs(result):
    fields = ("input_token_logprobs", "output_token_logprobs")
    return [value or 0 for field in fields for value, _, _ in result["meta_info"].get(field) or ()]


def assert_alike(results, expected):
    for result, plain in zip(results, expected, strict=True):
        assert result["output_ids"] == plain["output_ids"]
        assert logprobs(result) == pytest.approx(logprobs(plain), abs=1e-3)
    return results


def assert_split(engine, ranks, whole):
    """It holds a part of the weights, and its steps were those of the tuned ops."""
    runner = engine.runner
    assert runner.limits.memory.weights < whole.runner.limits.memory.weights * (0.3 + 1 / ranks)
    assert runner.ops.name == runner.device.type
    assert GPU or [own.passes.replays for own in engine.runners] == [runner.passes.replays] * (ranks - 1)


@pytest.mark.skipif(GPU, reason="each rank would compile its own kernels; the matrix has every family on two")
@pytest.mark.parametrize("name", [pytest.param(name, marks=[pytest.mark.long] * (name in AKIN)) for name in DRAFTERS])
def test_every_family_on_four_with_a_drafter_and_on_a_cache_hit(tiny, name):
    checkpoint = tiny(name, by_four=True)
    alone = OpenEngine(checkpoint.folder, **SMALL, disable_cuda_graph=True)
    expected = alone.generate(PROMPTS, PARAMS, return_logprob=True)
    with split_engine(checkpoint.folder, 4, **SMALL, **drafting(tiny, name)) as engine:
        cold = assert_alike(engine.generate(PROMPTS, PARAMS, return_logprob=True), expected)
        warm = assert_alike(engine.generate(PROMPTS[:1], PARAMS[:1], return_logprob=True), expected[:1])
    checkpoint.assert_greedy(LONG, cold[0])
    assert meta(warm, "cached_tokens") == [320] and sum(meta(cold, "spec_num_correct_drafts")) > 0


@pytest.mark.parametrize("name", ["jet-nemotron", "gemma4", "longcat-ngram"])
def test_the_reference_checkpoints_without_a_drafter(name):
    cases = cases_of(name)
    prompts, whole = [case["prompt_ids"] for case in cases], OpenEngine(REFERENCES / name, disable_cuda_graph=True)
    with split_engine(REFERENCES / name, 2) as engine:
        results = check_reference(cases, engine.generate(prompts, greedy(24), return_logprob=True))
        assert engine.generate(prompts[0], greedy(24))["output_ids"] == results[0]["output_ids"]
        assert GPU or engine.runner.draws.replays > 20
        assert_split(engine, 2, whole)


def test_six_ranks_score_prompts_obey_a_grammar_and_are_preempted(tiny):
    """Only the first rank has the masks."""
    options = {"text": True, **SMALL, **LOOKUP}
    params = [greedy(20), greedy(20, regex="(ab|c){4,6}", ignore_eos=False), narrowed(30), narrowed(30)]
    prompts, folder = [random_ids(22, seed) for seed in range(4)], tiny("qwen3").folder
    expected = OpenEngine(folder, **options).generate(prompts, params, return_logprob=True, logprob_start_len=0)
    with split_engine(folder, 6, **options) as engine:
        engine.squeeze(pages=8)
        results = assert_alike(engine.generate(prompts, params, return_logprob=True, logprob_start_len=0), expected)
        assert sum(meta(results, "num_retractions")) > 0 and set(results[1]["text"]) <= set("abc")


@pytest.mark.parametrize("architecture", ["BertModel", "RobertaForSequenceClassification", "DistilBertModel"])
def test_encoders(tmp_path, architecture):
    write_encoder(tmp_path, architecture)
    prompts = [[0, *(5 + token % 26 for token in random_ids(length)), 2] for length in (3, 40)]
    expected = vectors(OpenEngine(tmp_path).encode(prompts))
    for ranks in SIZES:
        with split_engine(tmp_path, ranks) as engine:
            assert_same(vectors(engine.encode(prompts)), expected)


def exact_ops():
    """A CPU's kernels round the inputs of integer weights, which lets a difference in the last bit grow."""
    return None if GPU else REFERENCE


@pytest.mark.parametrize("name", NAMES)
def test_quantized_checkpoints(name):
    """Among them are groups that no rank can have whole, and activation orders."""
    recurrent = json.loads((FOLDER / name / "config.json").read_text()).get("linear_num_key_heads", 4)
    with split_engine(FOLDER / name, ranks := min(recurrent, 2 + NAMES.index(name) % 2 * 2), exact_ops()) as engine:
        assert errors(engine, name).max() < TOLERANCE, ranks


@pytest.mark.parametrize("name", ["gptq", "gptq-moe", "awq-moe", "fp8-block", "modelopt-nvfp4", "mxfp4"])
def test_quantized_shares_in_the_tuned_kernels(name):
    whole = OpenEngine(FOLDER / name, disable_cuda_graph=True)
    with split_engine(FOLDER / name, 2) as engine:
        assert errors(engine, name).median() < 2 * errors(whole, name).median() + 1e-3
        assert len(engine.generate([1, 2, 3], greedy(4))["output_ids"]) == 4
        assert_split(engine, 2, whole)


@pytest.mark.parametrize(("name", "method"), [("qwen3", "int4"), ("llama-biased", "int8"), ("gpt-oss", "fp8")])
def test_weights_are_rounded_at_load_as_on_one_rank(tiny, name, method):
    folder, options = tiny(name, by_four=True).folder, {"quantization": method, **SMALL}
    expected = OpenEngine(folder, exact_ops(), **options).generate(PROMPTS[1:], PARAMS[1:], return_logprob=True)
    with split_engine(folder, 4, exact_ops(), **options) as engine:
        assert_alike(engine.generate(PROMPTS[1:], PARAMS[1:], return_logprob=True), expected)


def test_an_output_layer_that_differs_from_its_twin_on_one_rank_is_untied_on_all(tiny, tmp_path):
    path = shutil.copytree(tiny("qwen3").folder, tmp_path / "model") / "model.safetensors"
    tensors = load_file(path)
    head = tensors["model.embed_tokens.weight"].clone()
    head[-40:] = torch.randn(40, 72)
    save_file(tensors | {"lm_head.weight": head}, path)
    expected = OpenEngine(path.parent).generate(PROMPTS[1:], PARAMS[1:], return_logprob=True)
    with split_engine(path.parent, 2) as engine:
        assert_alike(engine.generate(PROMPTS[1:], PARAMS[1:], return_logprob=True), expected)


def test_each_head_of_an_fp8_cache_keeps_its_scale(tiny, tmp_path):
    """A difference in the last bit can move a number to its neighbour in 8 bits, so a few may differ by more."""
    path = shutil.copytree(tiny("gemma4", by_four=True).folder, tmp_path / "model") / "model.safetensors"
    scales = {f"model.layers.{at}.self_attn.{of}_scale": torch.tensor([0.003, 5.3]) for at in (0, 1) for of in "kv"}
    save_file(load_file(path) | scales, path)
    expected = scores(OpenEngine(path.parent, kv_cache_dtype="fp8"), LONG[:60])
    with split_engine(path.parent, 4, kv_cache_dtype="fp8") as engine:
        assert (scores(engine, LONG[:60]) - expected).abs().median() < 1e-3
