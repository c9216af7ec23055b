"""Architectures that plait has no file for, on transformers' layers. With a GPU, attention is the tuned op."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import plait
from tests.support.checkpoints import SHAPE, Oracle, greedy, random_ids, unsettled
from tests.support.cores import OpenEngine, meta
from tests.support.drafters import drafted_by, rewrite_config
from tests.support.kernels import GPU

STRANGERS = {
    "GPT2LMHeadModel": {"num_key_value_heads": None, "scale_attn_by_inverse_layer_idx": True},  # learned positions
    "Starcoder2ForCausalLM": {"sliding_window": 40, "rope_parameters": {"rope_type": "dynamic", "factor": 2.0}},
    "GraniteForCausalLM": {"logits_scaling": 0.5, "embedding_multiplier": 3.0, "attention_multiplier": 0.2},
    "Cohere2ForCausalLM": {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]},
    "OlmoeForCausalLM": {"num_experts": 4, "num_experts_per_tok": 2},
}


def write(folder, architecture, **changes):
    torch.manual_seed(0)
    kind, shape = getattr(transformers, architecture), {**SHAPE, **STRANGERS.get(architecture, {}), **changes}
    model = unsettled(kind(kind.config_class(**shape)))
    model.save_pretrained(folder)
    return Oracle(model)


def check(engine, oracle, prompts, tokens):
    results = engine.generate(prompts, greedy(tokens), return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        oracle.assert_greedy(prompt, result)
    return results


@pytest.mark.parametrize("architecture", STRANGERS)
def test_equals_transformers_batched_chunked_on_a_hit_and_preempted(tmp_path, caplog, architecture):
    oracle, long = write(tmp_path, architecture), random_ids(340)
    engine = OpenEngine(tmp_path, chunked_prefill_size=100)
    assert "runs on transformers' layers" in caplog.text
    check(engine, oracle, [long, [5], random_ids(17, 1)], 8)
    assert meta(check(engine, oracle, [[*long, 1], [6, 7]], 4), "cached_tokens") == [336, 0]
    engine.squeeze(pages=8)
    assert any(meta(check(engine, oracle, [random_ids(26, seed) for seed in range(4)], 12), "num_retractions"))
    assert (engine.runner.passes.replays[0] > 0) == (
        GPU and architecture not in ("Starcoder2ForCausalLM", "OlmoeForCausalLM")
    )


@pytest.mark.parametrize("name", ["gemma2", "phi3-longrope", "gpt-oss", "gemma3-multimodal"])
def test_a_native_family_can_be_forced_through_it_with_its_caps_and_sinks(tiny, name):
    checkpoint = tiny(name)
    override = {"swiglu_limit": 1.5} if name == "gpt-oss" else {}
    engine = OpenEngine(checkpoint.folder, model_impl="transformers", json_model_override_args=override)
    for layer in engine.runner.model._model.whole.model.layers if override else ():  # older releases do not read it
        layer.mlp.experts.limit = 1.5
    check(engine, checkpoint, [random_ids(50), [3]], 5)


def test_a_native_family_falls_back_for_a_rope_that_plait_lacks_and_its_context_is_shortened(tmp_path):
    oracle = write(tmp_path, "LlamaForCausalLM", rope_parameters={"rope_type": "dynamic", "factor": 2.0})
    with plait.Engine(tmp_path, dtype="float32", max_total_tokens=64, skip_tokenizer_init=True) as engine:
        oracle.assert_greedy([1, 2], engine.generate(input_ids=[1, 2], sampling_params=greedy(5)))
        info = engine.get_server_info()
    assert (info["model_impl"], info["context_length"], plait.ModelSpec.from_pretrained(tmp_path).context_length) == (
        "transformers", 1024, 2048,
    )  # fmt: skip


def test_it_drafts_and_verifies_trees_up_to_the_end_of_its_positions(tmp_path):
    oracle = write(tmp_path, "GPT2LMHeadModel", max_position_embeddings=40)
    engine = OpenEngine(tmp_path, **drafted_by(tmp_path, {"speculative_num_steps": 3, "speculative_eagle_topk": 2}))
    assert min(meta(check(engine, oracle, [random_ids(20), random_ids(9)], 20), "spec_num_correct_drafts")) > 5


def test_a_config_as_people_save_it_and_random_weights(tmp_path):
    oracle = write(tmp_path, "GraniteForCausalLM")
    config = json.loads((tmp_path / "config.json").read_text()) | {"hidden_size": "72", "logits_scaling": "0.5"}
    config |= {"mlp_bias": None, "attention_bias": "false", "return_dict": False, "_attn_implementation": "some/kernel"}
    config |= {"sliding_window": float("inf"), "embedding_multiplier": "3"}
    (tmp_path / "config.json").write_text(json.dumps(config, indent=1), "utf-8-sig", newline="\r\n")
    check(OpenEngine(tmp_path), oracle, [[1, 2, 3]], 3)
    (tmp_path / "model.safetensors").unlink()
    first, second = (OpenEngine(tmp_path, load_format="dummy", dtype="auto").generate([1], greedy(9)) for _ in "ab")
    assert first["output_ids"] == second["output_ids"]


def test_a_drafter_with_fewer_positions_than_its_target(tmp_path, tiny):
    write(tmp_path, "GPT2LMHeadModel", max_position_embeddings=24)
    results = check(OpenEngine(tiny().folder, **drafted_by(tmp_path)), tiny(), [random_ids(9), random_ids(40)], 30)
    assert [count > 0 for count in meta(results, "spec_num_proposed_drafts")] == [True, False]


YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 256}


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    ("in_file", "overrides"),
    [
        ({}, {"rope_theta": 50, "rope_scaling": YARN, "rms_norm_eps": 0.1}),
        ({}, {"text_config": {"rope_parameters": {**YARN, "rope_theta": 50}, "rms_norm_eps": 0.1}}),
        ({"rope_parameters": {"rope_theta": "50"}, "rope_scaling": YARN, "rms_norm_eps": "0.1"}, {}),
    ],
)
def test_overrides_and_untidy_values_reach_the_text_model(tmp_path, nested, in_file, overrides):
    text = {**SHAPE, "rope_parameters": {**YARN, "rope_theta": 50.0}, "rms_norm_eps": 0.1}
    tower = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    whole = transformers.LlavaConfig(text_config={**text, "model_type": "llama"}, vision_config=tower)
    model = (
        transformers.LlavaForConditionalGeneration(whole)
        if nested
        else transformers.GraniteForCausalLM(transformers.GraniteConfig(**text))
    )
    unsettled(model).save_pretrained(tmp_path)
    changes = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}, "rms_norm_eps": 1e-6, **in_file}
    changes |= {"attention_bias": None, "max_position_embeddings": 1024.0}
    rewrite_config(tmp_path, changes) if nested else rewrite_config(tmp_path, **changes)
    check(OpenEngine(tmp_path, json_model_override_args=overrides), Oracle(model), [random_ids(30)], 2)


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"architectures": ["NovelForCausalLM"]}, {}, "no layers of its own .* transformers has no such class"),
        ({"architectures": ["CpmAntForCausalLM"]}, {}, "does not accept an outside attention function"),
        ({}, {"model_impl": "native"}, "no layers of its own for 'Starcoder2ForCausalLM'; leave out model_impl"),
        ({}, {"context_length": 1025}, "its positions hold for 1024 tokens"),
        ({"layer_types": ["mamba", "full_attention"]}, {}, "it has recurrent layers"),
        ({"attention_chunk_size": 8}, {}, "it has chunked attention"),
        ({"alibi": True}, {}, "ALiBi"),
        ({"use_sliding_window": False}, {}, "layer 0 sees all earlier tokens, but its mask differs"),
        ({"num_kv_heads": 1}, {}, r"its keys and values are \(9, 2, 12\)"),
        ({"hidden_act": "odd"}, {}, "it raised KeyError"),
    ],
)
def test_what_it_cannot_serve_is_refused_with_the_reason(tmp_path, changes, options, message):
    write(tmp_path, "Starcoder2ForCausalLM")
    with pytest.raises(plait.ConfigError, match=message):
        OpenEngine(rewrite_config(tmp_path, **changes), **options)


def test_a_model_that_keeps_its_own_attention_is_refused_also_when_forced(tmp_path, caplog):
    write(tmp_path, "OpenAIGPTLMHeadModel", num_key_value_heads=None)
    with pytest.raises(plait.ConfigError, match="fallback cannot serve OpenAIGPTLMHeadModel"):
        OpenEngine(tmp_path, model_impl="transformers")
    assert "does not accept an outside attention function" in caplog.text


def test_missing_and_spare_tensors_are_named(tmp_path):
    write(tmp_path, "GraniteForCausalLM")
    tensors = load_file(path := tmp_path / "model.safetensors")
    lacking = {name: tensor for name, tensor in tensors.items() if name != "model.norm.weight"}
    for stored, message in ((lacking, "lacks 'model.norm.weight'"), ({**tensors, "odd": torch.ones(1)}, "'odd'")):
        save_file(stored, path)
        with pytest.raises(plait.ConfigError, match=message):
            OpenEngine(tmp_path)


OWN_CODE = '''
"""It attends through ALL_ATTENTION_FUNCTIONS, as its base class does."""
import pathlib
import transformers

pathlib.Path({mark!r}).touch()


class OwnForCausalLM(transformers.GraniteForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.register_forward_hook(lambda module, inputs, x: {change})
'''


@pytest.mark.parametrize("change", ["x", "x + x.roll(1, 1)"])
def test_a_checkpoints_code_runs_only_when_trusted_and_may_not_mix_tokens(tmp_path, monkeypatch, change):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder, mark = tmp_path / f"own{len(change)}", tmp_path / "ran"
    oracle = write(folder, "GraniteForCausalLM")
    (folder / "own.py").write_text(OWN_CODE.format(mark=str(mark), change=change))
    rewrite_config(folder, architectures=["OwnForCausalLM"], auto_map={"AutoModelForCausalLM": "own.OwnForCausalLM"})
    with pytest.raises(plait.ConfigError, match="runs only with trust_remote_code"):
        OpenEngine(folder)
    assert plait.ModelSpec.from_pretrained(folder, trust_remote_code=True).task == "generate" and not mark.exists()
    if change == "x":
        check(OpenEngine(folder, trust_remote_code=True), oracle, [[1, 2, 3]], 3)
    else:
        with pytest.raises(plait.ConfigError, match="tokens affect each other outside attention"):
            OpenEngine(folder, trust_remote_code=True)
    shutil.rmtree(tmp_path / "modules")


@pytest.mark.hub
@pytest.mark.long
def test_real_gpt2_batched_and_on_a_hit():
    name = "openai-community/gpt2"
    oracle, tokenizer = Oracle(transformers.GPT2LMHeadModel.from_pretrained(name)), transformers.AutoTokenizer
    tokenizer, story = tokenizer.from_pretrained(name), " ".join(f"On day {day} it rained." for day in range(55))
    with plait.Engine(name, dtype="float32", max_total_tokens=1024) as engine:
        for texts, hits in (([story, "The capital of France is"], [0, 0]), ([story + " Then", "Hello"], [384, 0])):
            results = engine.generate(texts, greedy(6), return_logprob=True)
            assert meta(results, "cached_tokens") == hits
            for text, result in zip(texts, results, strict=True):
                oracle.assert_greedy(tokenizer.encode(text), result)
