"""Descriptions of small configs, against transformers where it has an opinion."""

import json

import pytest
import torch
import transformers

from plait import ConfigError
from plait.config.states import Paged, Windowed
from tests.support.cores import spec_of

SHAPE = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 4}
SHAPE |= {"vocab_size": 200, "intermediate_size": 16, "max_position_embeddings": 8192}
YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 8192}
LLAMA3 = {**YARN, "type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3["original_max_position_embeddings"] = 1024
PLAIN = {"rope_type": "default", "rope_theta": 1e6}


@pytest.fixture
def describe(tmp_path):
    def run(changes=(), family="Llama", generation=None, **options):
        config = {"architectures": [f"{family}ForCausalLM"], "model_type": family.lower(), **SHAPE, **dict(changes)}
        (tmp_path / "config.json").write_text(json.dumps(config))
        if generation:
            (tmp_path / "generation_config.json").write_text(json.dumps(generation))
        return spec_of(tmp_path, **options)

    return run


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Llama", {}),
        ("Llama", {"rope_theta": 5e5, "rope_scaling": LLAMA3, "head_dim": 32}),
        ("Llama", {"rope_scaling": {"type": "linear", "factor": 2.0}, "num_key_value_heads": None}),
        ("Llama", {"rope_scaling": {"type": "yarn", "factor": 4.0}, "original_max_position_embeddings": 2048}),
        ("Llama", {"rope_scaling": LLAMA3, "original_max_position_embeddings": 2048}),
        ("Qwen2", {"rope_theta": 1e6, "rope_scaling": YARN, "sliding_window": 64}),
        ("Qwen2", {"rope_scaling": {**YARN, "beta_fast": 8, "truncate": False, "attention_factor": 1.3}}),
        ("Qwen2", {"rope_scaling": {**YARN, "mscale": 1.0, "mscale_all_dim": 0.7}}),
        ("Qwen2", {"use_sliding_window": True, "sliding_window": 64, "max_window_layers": 3}),
        ("Qwen3", {"rope_parameters": PLAIN, "rope_scaling": None}),
        ("Mistral", {}),
        ("Mistral", {"sliding_window": None}),
    ],
)
def test_heads_rotation_and_windows_are_those_of_transformers(describe, tmp_path, family, changes):
    spec, config = describe(changes, family), transformers.AutoConfig.from_pretrained(tmp_path)
    model = transformers.AutoModel.from_config(config)
    torch.testing.assert_close(torch.tensor(spec.ropes[0].frequencies), model.rotary_emb.inv_freq, rtol=1e-5, atol=0)
    assert spec.ropes[0].scale == pytest.approx(model.rotary_emb.attention_scaling)
    for [state], layer in zip(spec.layers, model.layers, strict=True):
        window = getattr(layer.self_attn, "sliding_window", getattr(config, "sliding_window", None))
        shape = (config.num_key_value_heads, layer.self_attn.head_dim)
        assert state == (Windowed(*shape, window) if window else Paged(*shape))


def test_keys_of_other_families_change_nothing(describe):
    stray = {"sliding_window_pattern": 2, "sliding_window": 64, "text_config": {"hidden_size": 32}}
    spec = describe(stray, "Qwen3")
    assert (spec.layers, spec.hidden_size) == (describe({}, "Qwen3").layers, 64)


def test_a_window_as_long_as_the_context_is_full_attention(describe):
    assert describe({"sliding_window": 8192}, "Mistral").layers[0] == (Paged(2, 8),)


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({}, 8192),
        ({"max_position_embeddings": None}, 2048),
        ({"max_sequence_length": 100}, 100),
        ({"rope_scaling": LLAMA3}, 8192),
        ({"rope_scaling": YARN}, 32768),
        ({"rope_scaling": {**YARN, "original_max_position_embeddings": 1024}}, 8192),
        ({"rope_scaling": {"type": "linear", "factor": 1.5}}, 12288),
    ],
)
def test_the_context_length_follows_the_rope_settings(describe, changes, length):
    assert describe(changes).context_length == length


@pytest.mark.parametrize("variable", ["PLAIT_ALLOW_LONGER_CONTEXT", "SGLANG_ALLOW_OVERWRITE_LONGER_CONTEXT_LEN"])
def test_a_longer_context_needs_an_opt_in(describe, monkeypatch, caplog, variable):
    assert describe(context_length=8192).context_length == 8192
    with pytest.raises(ConfigError, match=r"9000 is more than the 8192 .* PLAIT_ALLOW_LONGER_CONTEXT=1"):
        describe(context_length=9000)
    monkeypatch.setenv(variable, "1")
    assert describe(context_length=9000).context_length == 9000 and "output may be worse" in caplog.text


def test_yarn_is_switched_on_alike_in_an_old_file_a_new_file_and_an_override(describe):
    specs = [
        describe({"rope_theta": 1e6, "rope_scaling": YARN}),
        describe({"rope_parameters": PLAIN, "rope_scaling": YARN}),
        describe({"rope_parameters": PLAIN}, json_model_override_args={"rope_scaling": YARN}),
        describe({"rope_theta": 1e6}, json_model_override_args=json.dumps({"rope_parameters": YARN})),
    ]
    assert {(spec.ropes, spec.context_length) for spec in specs} == {(specs[0].ropes, 32768)}


def test_overrides_can_switch_scaling_off_and_change_the_base_frequency(describe):
    expected = describe({"rope_theta": 1e6}).ropes
    scaled = {"rope_parameters": {**YARN, "rope_theta": 1e6}}
    assert describe(scaled, json_model_override_args={"rope_scaling": None}).ropes == expected
    other = {"rope_parameters": {**PLAIN, "rope_theta": 500}}
    assert describe(other, json_model_override_args={"rope_theta": 1e6}).ropes == expected != describe(other).ropes


@pytest.mark.parametrize(
    ("declared", "option", "dtype"),
    [
        ({}, "auto", "bfloat16"),
        ({"torch_dtype": "float32"}, "auto", "bfloat16"),
        ({"torch_dtype": "float16"}, "AUTO", "float16"),
        ({"torch_dtype": "float16", "dtype": "bfloat16"}, "auto", "bfloat16"),
        ({"dtype": "bfloat16"}, "Half", "float16"),
        ({"dtype": "bfloat16"}, "float", "float32"),
    ],
)
def test_dtype(describe, declared, option, dtype):
    assert describe(declared, dtype=option).dtype == dtype


def test_end_tokens_are_the_union_of_both_files(describe):
    assert describe({"eos_token_id": 1}, generation={"eos_token_id": [0, 106, 50]}).eos_token_ids == (0, 1, 50, 106)


def test_sampling_defaults_come_from_the_generation_config_alone(describe):
    generation = {"temperature": 0.6, "top_p": None, "do_sample": False, "max_new_tokens": 5}
    assert describe({"top_k": 50}, generation=generation).sampling_defaults == {"temperature": 0.6}
    with pytest.raises(ConfigError, match=r"generation_config.json, top_p cannot be 7"):
        describe(generation={"top_p": 7})


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"architectures": ["FalconForCausalLM"]}, "no layers of its own for 'FalconForCausalLM'"),
        ({"architectures": None}, "has no 'architectures'"),
        ({"architectures": "LlamaForCausalLM"}, "'architectures' in .* Expected `array`"),
        ({"quantization_config": {"quant_method": "hqq"}}, "quantized with 'hqq'.*the 16-bit one"),
        ({"dual_chunk_attention_config": {"chunk_size": 64}}, "'dual_chunk_attention_config' in .* plait lacks"),
        ({"hidden_size": None}, "has no 'hidden_size'"),
        ({"hidden_size": "wide"}, "'hidden_size' in .* cannot be 'wide'"),
        ({"hidden_size": 4}, "8 heads, which do not divide its width of 4"),
        ({"num_attention_heads": 0}, "'num_attention_heads' in .* cannot be 0"),
        ({"num_key_value_heads": 3}, "3 KV heads must divide"),
        ({"num_hidden_layers": 10**9}, "'num_hidden_layers' in .* <= 512"),
        ({"vocab_size": 10**18}, "'vocab_size' in .* cannot be"),
        ({"eos_token_id": "</s>"}, "'eos_token_id' in .* cannot be '</s>'"),
        ({"layer_types": ["mamba"] * 4}, "has recurrent layers, unlike its family"),
        ({"layer_types": ["full_attention"]}, "for each of 4 layers"),
        ({"partial_rotary_factor": 0.5}, "only part of each head"),
        ({"rope_scaling": {"type": "dynamic", "factor": 2}}, "Rope type 'dynamic'"),
        ({"rope_scaling": {**YARN, "factor": float("inf")}}, "'factor' in .* cannot be inf"),
        ({"rope_scaling": YARN, "rope_theta": 1}, "'rope_theta' in .* above 1"),
        ({"rope_parameters": {"full_attention": 5}}, "'full_attention' in .* cannot be 5"),
        ({"layer_types": ["linear_attention"] * 4}, "has recurrent layers, unlike its family"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(describe, changes, message):
    with pytest.raises(ConfigError, match=message):
        describe(changes)


def test_quantization_may_be_declared_in_a_side_file(describe, tmp_path):
    (tmp_path / "hf_quant_config.json").write_text('{"quantization": {"quant_algo": "NVFP4"}}')
    assert describe().quantization.method == "modelopt_fp4"
