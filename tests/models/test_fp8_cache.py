"""A cache in FP8, in whole models."""

import copy
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

from plait.config.formats import AT_LOAD
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import dequantize, quantize
from tests.models.test_quantized import PROMPT, scores
from tests.speculative.test_drafts import assistants_tree
from tests.support.checkpoints import HYBRIDS, Oracle, greedy
from tests.support.cores import OpenEngine, assert_replayed, meta
from tests.support.drafters import TREE, assistant, drafted_by, narrowed, watch_drafts

FP8 = {"kv_cache_dtype": "fp8"}
SCALES = {"k": 0.037, "v": 5.3}  # far from one, and no powers of two


def with_scales(folder, target, layers):
    shutil.copytree(folder, target)
    own = {
        f"model.layers.{at}.self_attn.{of}_scale": torch.tensor(scale) for at in layers for of, scale in SCALES.items()
    }
    save_file(load_file(target / "model.safetensors") | own, target / "model.safetensors")
    return target


def rounding_attention(module, q, k, v, *more, **options):
    k, v = (
        (x / s).clamp(-448, 448).to(torch.float8_e4m3fn).float() * s
        for x, s in zip((k, v), SCALES.values(), strict=True)
    )
    return sdpa_attention_forward(module, q, k, v, *more, **options)


def rounding(model):
    transformers.AttentionInterface.register("rounding", rounding_attention)
    transformers.AttentionMaskInterface.register("rounding", sdpa_mask)
    model.set_attn_implementation("rounding")
    return model


@pytest.mark.parametrize("name", ["llama", "mistral", "gemma4"])
def test_it_equals_transformers_on_rounded_keys_and_values(tiny, tmp_path, name):
    """Gemma 4's last two layers read the others' caches, and so with their scales."""
    model, prompt = rounding(copy.deepcopy(tiny(name).model)), PROMPT[:60]
    exact, expected = (own.logprobs(prompt)[range(59), prompt[1:]] for own in (tiny(name), Oracle(model)))
    folder = with_scales(tiny(name).folder, tmp_path / name, range(2))
    assert (
        (scores(OpenEngine(folder, **FP8), prompt) - expected).abs().median() < 1e-3 < (exact - expected).abs().median()
    )
    assert (scores(OpenEngine(folder), prompt) - exact).abs().max() < 1e-3


@pytest.mark.parametrize("name", [*HYBRIDS, "gpt-oss", "deepseek-v3", "longcat-lite"])
def test_every_kind_of_state_agrees_with_the_reference_ops(tiny, name):
    engine, reference = (OpenEngine(tiny(name).folder, ops, quantization="fp8", **FP8) for ops in (None, REFERENCE))
    own, expected = (scores(each, PROMPT[:40]) for each in (engine, reference))
    assert (own - expected).abs().median() < 1e-3
    stacks = (engine.runner.arena.stacks(index) for index in range(len(engine.runner.arena.plan.groups)))
    assert {own[0].dtype for own in stacks if len(own) == 1} == {torch.uint8}  # recurrent state has two buffers
    engine.generate(PROMPT[:5], greedy(10))
    assert_replayed(engine, 8)


def test_the_fallback_takes_it(tiny):
    native, hosted = (OpenEngine(tiny().folder, model_impl=kind, **FP8) for kind in ("native", "transformers"))
    assert (scores(native, PROMPT[:40]) - scores(hosted, PROMPT[:40])).abs().median() < 1e-3


def test_an_assistant_keeps_its_precision_and_reads_the_cache_with_its_targets_scales(tiny, tmp_path):
    """A mistake would only lower the acceptance, so the drafts are held to transformers'. Few may meet a near tie."""
    checkpoint = tiny("gemma4-k-is-v")
    folder, (own_folder, own) = (
        with_scales(checkpoint.folder, tmp_path / "target", range(3)),
        assistant(checkpoint, "gemma4-k-is-v"),
    )
    target = rounding(copy.deepcopy(checkpoint.model))
    for module in target.model.layers.modules():
        if isinstance(module, torch.nn.Linear):
            module.weight.data = dequantize(quantize(module.weight.data, AT_LOAD["fp8"]))
    engine = OpenEngine(folder, max_running_requests=2, quantization="fp8", **FP8, **drafted_by(own_folder, TREE))
    seen = watch_drafts(engine)
    results = engine.generate([PROMPT[:45], PROMPT[50:53]], narrowed(24))
    assert sum(paths == assistants_tree(target, rounding(own), known, TREE) for known, paths in seen[:8]) >= 7
    assert min(meta(results, "spec_accept_length")) > 1.3
