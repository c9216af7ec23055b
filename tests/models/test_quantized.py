"""Weights that are rounded at load, against transformers on the same rounded numbers."""

import copy
import json
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import plait
from plait.checkpoint.loader import survey_model
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.formats import AT_LOAD, HEAD_AT_LOAD
from plait.config.weights import count_weights, stored_bytes
from plait.ops.cpu import cpu_ops
from plait.ops.cpu.build import chosen_tiles
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import dequantize, quantize
from tests.support.checkpoints import HYBRIDS, MIXTURES, Oracle, greedy, random_ids
from tests.support.cores import OpenEngine, assert_replayed, preset_of, spec_of
from tests.support.drafters import assistant, blurred, drafted_by
from tests.support.kernels import GPU

PROMPT = random_ids(330)


def scores(engine, prompt):
    result = engine.generate(prompt, greedy(0), return_logprob=True, logprob_start_len=0)
    return torch.tensor([entry[0] for entry in result["meta_info"]["input_token_logprobs"][1:]])


@pytest.mark.parametrize("method", AT_LOAD)
@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_it_equals_transformers_on_the_rounded_weights(tiny, name, method):
    """With the reference's ops on a CPU, whose own kernels round the inputs of integer weights too."""
    model, prompt = copy.deepcopy(tiny(name).model), PROMPT[:40]
    for key, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and (
            form := (HEAD_AT_LOAD if key == "lm_head" else AT_LOAD).get(method)
        ):
            module.weight.data = dequantize(quantize(module.weight.data, form))
    engine = OpenEngine(tiny(name).folder, None if GPU or method == "fp8" else REFERENCE, quantization=method)
    Oracle(model).assert_greedy(prompt, engine.generate(prompt, greedy(6), return_logprob=True))


@pytest.mark.parametrize(("index", "name"), list(enumerate(["llama-biased", *HYBRIDS, *MIXTURES])))
def test_every_family_agrees_with_the_reference_ops(tiny, index, name):
    options = {"device": "cpu", "quantization": ("int8", "int4")[index % 2]}
    engine, *others = (OpenEngine(tiny(name).folder, ops, **options) for ops in (None, cpu_ops("portable"), REFERENCE))
    own, portable, expected = (scores(each, PROMPT[:60]) for each in (engine, *others))
    rounding = (expected - tiny(name).logprobs(PROMPT[:60])[range(59), PROMPT[1:60]]).abs().median()
    assert rounding > 1e-3 and (portable - expected).abs().median() < 0.05 * rounding  # it keeps 16 bits of an input
    bounds = (6, 0.5) if chosen_tiles()[:1] == ("avx2",) else (3, 0.3)  # x86 keeps 8 bits, and AVX2's int8 fewer
    assert (own - expected).abs().median() < bounds[index % 2] * rounding
    engine.generate(PROMPT[:5], greedy(10))
    assert_replayed(engine, 8)


@pytest.mark.parametrize("method", AT_LOAD)
@pytest.mark.parametrize("preset", ["llama-3.2-1b", "qwen3.5-9b", "qwen3-30b-a3b", "deepseek-v2-lite"])
def test_the_plan_counts_the_bytes_that_are_loaded(preset, method):
    spec = preset_of(preset, quantization=method, json_model_override_args={"num_hidden_layers": 4}).target.spec
    planned = sum(stored_bytes(spec, weights) for weights in count_weights(spec))
    assert survey_model(spec)[0].bytes == pytest.approx(planned, rel=0.005)


def test_a_draft_model_is_rounded_with_its_target_and_an_assistant_is_not(tiny):
    target = tiny("gemma4")
    for folder, rounded in ((blurred(target), True), (assistant(target, "gemma4")[0], False)):
        config = EngineConfig.parse({"model_path": target.folder, "quantization": "int4", **drafted_by(folder)})
        assert bool(draw_up(config).drafter.spec.quantization) == rounded


def test_the_fallback_refuses_it(tiny):
    with pytest.raises(plait.ConfigError, match=r"fallback cannot serve it: .* leave quantization out"):
        plait.Engine(tiny().folder, model_impl="transformers", quantization="int8")


PEAK = """
import gc, sys
from plait import Engine

def kilobytes(field):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))

def serve(folder, method):
    with Engine(folder, device="cpu", quantization=method, dtype="bfloat16", skip_tokenizer_init=True) as engine:
        engine.generate(input_ids=list(range(40)), sampling_params={"max_new_tokens": 4})

for method in ("int4", "int8", None):  # the smallest first, since the peak only grows
    serve(sys.argv[1], method)  # which imports all that is needed
    gc.collect()
    before = kilobytes("VmRSS")
    serve(sys.argv[2], method)
    print(1024 * (kilobytes("VmHWM") - before))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of the peak")
def test_loading_keeps_one_copy_of_the_weights(tiny, tmp_path):
    """Of a tied model, whose largest matrix is a third of it."""
    config = json.loads((tiny().folder / "config.json").read_text())
    config |= {"hidden_size": 1024, "intermediate_size": 8192, "vocab_size": 32768, "num_hidden_layers": 3}
    (tmp_path / "config.json").write_text(json.dumps(config | {"tie_word_embeddings": True}))
    row = torch.randn(8192).bfloat16() * 0.02
    shapes = {name: weight.shape for name, weight in survey_model(spec_of(tmp_path))[0].weights.items()}
    save_file(
        {name: row[: own[-1]].expand(own).clone() for name, own in shapes.items()}, tmp_path / "model.safetensors"
    )
    peaks = subprocess.check_output([sys.executable, "-c", PEAK, tiny().folder, tmp_path], text=True).split()
    for method, peak in zip(("int4", "int8", None), peaks, strict=True):
        weights = survey_model(spec_of(tmp_path, quantization=method, dtype="bfloat16"))[0].bytes
        assert 0.9 < int(peak) / weights < 1.3, method
