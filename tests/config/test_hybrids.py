"""Configs of the hybrid families, in the forms in which they are published and resaved."""

import json

import pytest
import torch
import transformers

import plait
from plait.checkpoint.loader import survey_model
from plait.config.states import Buffer, Paged, Recurrent, SharedFrom, Windowed
from tests.support.cores import preset_of, spec_of

SHAPE = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 6}
SHAPE |= {"vocab_size": 200, "intermediate_size": 16, "head_dim": 32, "sliding_window": 64}
LINEAR = {"rope_type": "linear", "factor": 8.0}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32768}
K_IS_V = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "global_head_dim": 48}
TYPES = {"Gemma2": "gemma2", "Gemma3": "gemma3_text", "Gemma4": "gemma4_text", "Qwen3_5": "qwen3_5_text"}


@pytest.fixture
def describe(tmp_path):
    def run(family, changes=(), top=None, **options):
        config = {"architectures": [f"{family}ForCausalLM"], "model_type": TYPES.get(family), **SHAPE, **dict(changes)}
        if top is not None:
            config = {"architectures": [f"{family}ForConditionalGeneration"], "text_config": config, **top}
        (tmp_path / "config.json").write_text(json.dumps(config))
        return spec_of(tmp_path, **options)

    return run


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("Gemma2", {}),
        ("Gemma3", {}),
        ("Gemma3", {"rope_scaling": LINEAR, "rope_theta": 5e5, "rope_local_base_freq": 300}),
        ("Gemma4", {"num_global_key_value_heads": 1}),
        ("Gemma4", {**K_IS_V, "rope_parameters": None}),
        ("Qwen3_5", {}),
        ("Qwen3_5", {"rope_parameters": {**YARN, "rope_theta": 1e7, "partial_rotary_factor": 0.5}}),
    ],
)
def test_layers_and_rotations_are_those_of_transformers_also_once_it_resaves_the_file(
    describe, tmp_path, family, changes
):
    spec, config = describe(family, changes), transformers.AutoConfig.from_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModel.from_config(config)
    rotary = type(model.rotary_emb)(config)
    for [state], rope, layer, kind in zip(spec.layers, spec.ropes, model.layers, config.layer_types, strict=True):
        if kind == "linear_attention":
            assert isinstance(state, Recurrent) and rope is None
            continue
        dim = layer.self_attn.head_dim
        shape = (layer.self_attn.k_proj.out_features // dim, dim)
        assert state == (Windowed(*shape, 64) if kind == "sliding_attention" else Paged(*shape))
        expected = getattr(rotary, f"{kind}_inv_freq", None) if family in ("Gemma3", "Gemma4") else rotary.inv_freq
        assert rope.reach == len(expected)
        torch.testing.assert_close(torch.tensor(rope.frequencies), expected[expected > 0], rtol=1e-5, atol=0)
    config.save_pretrained(tmp_path)
    again = spec_of(tmp_path)
    assert (again.layers, again.ropes, again.context_length) == (spec.layers, spec.ropes, spec.context_length)


def test_flat_rope_settings_that_say_nothing_leave_those_of_each_kind_alone(describe):
    by_kind = {"full_attention": {**LINEAR, "rope_theta": 5e5}, "sliding_attention": {"rope_theta": 300}}
    expected = describe("Gemma3", {"rope_scaling": LINEAR, "rope_theta": 5e5, "rope_local_base_freq": 300}).ropes
    assert (
        describe("Gemma3", {"rope_parameters": {**by_kind, "rope_type": "default", "rope_theta": None}}).ropes
        == expected
    )
    changed = describe("Gemma3", {"rope_parameters": by_kind}, json_model_override_args={"rope_theta": 7e5}).ropes
    assert changed == describe("Gemma3", {"rope_scaling": LINEAR, "rope_theta": 7e5, "rope_local_base_freq": 300}).ropes


def test_float16_gets_a_warning_where_it_may_overflow(caplog):
    assert preset_of("qwen3.5-9b", dtype="float16") and preset_of("gemma-3-1b") and not caplog.text
    declared = preset_of("gemma-3-1b", json_model_override_args={"torch_dtype": "float16"})
    assert declared.target.spec.dtype == "float16" and "use bfloat16" in caplog.text


def test_a_factor_for_one_kind_of_layer_does_not_lengthen_the_context(describe):
    assert describe("Gemma3", {"rope_scaling": LINEAR}).context_length == 131072


def test_scaling_is_switched_off_without_losing_the_other_settings(describe):
    off = {"json_model_override_args": {"rope_scaling": None}}
    assert describe("Gemma3", {"rope_parameters": {"full_attention": LINEAR}}, **off).ropes == describe("Gemma3").ropes
    assert describe("Gemma4", **off).ropes == describe("Gemma4").ropes
    half = {"partial_rotary_factor": 0.5}
    assert describe("Qwen3_5", {"rope_parameters": YARN | half}, **off).ropes == describe("Qwen3_5", half).ropes


def test_a_nested_text_config_gives_the_shapes_and_the_top_level_the_rest(describe):
    top = {"hidden_size": 7, "vision_config": {"head_dim": 9}, "eos_token_id": [1, 106], "torch_dtype": "float16"}
    spec = describe("Gemma3", {"eos_token_id": 50}, top)
    assert (spec.hidden_size, spec.layers[5]) == (64, (Paged(2, 32),))
    assert (spec.eos_token_ids, spec.dtype) == ((1, 50, 106), "float16")
    assert describe("Gemma3", {"torch_dtype": "bfloat16"}, {"dtype": "float16"}).dtype == "bfloat16"
    assert describe("Gemma3", top={"quantization_config": {"quant_method": "fp8"}}).quantization.method == "fp8"


@pytest.mark.parametrize(("top", "nested"), [({}, False), ({}, True), (None, True)])
def test_an_override_reaches_the_text_config(describe, top, nested):
    changes = {"rope_scaling": YARN, "num_hidden_layers": 4}
    overrides = {"text_config": changes} if nested else changes
    spec = describe("Qwen3_5", {"rope_parameters": {"rope_theta": 1e7}}, top, json_model_override_args=overrides)
    assert spec.context_length == 131072
    assert spec.ropes == describe("Qwen3_5", {**changes, "rope_theta": 1e7}).ropes


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("Gemma4", {"enable_moe_block": True}, "has no .*'num_experts'"),
        ("Gemma4", {"use_bidirectional_attention": "all"}, "makes this an encoder"),
        ("Gemma3", {"use_bidirectional_attention": True}, "makes this an encoder"),
        ("Gemma4", {"num_kv_shared_layers": 1}, "no earlier full_attention layer for layer 5"),
        ("Gemma4", {"num_kv_shared_layers": 99}, "no earlier sliding_attention layer for layer 0"),
        ("Gemma4", {"num_kv_shared_layers": -1}, "'num_kv_shared_layers' in .* cannot be -1"),
        ("Gemma4", {**K_IS_V, "num_global_key_value_heads": 3}, "3 KV heads must divide"),
        ("Gemma4", {"per_layer_config": {"5": {"sliding_window": 9}}}, "sets 'sliding_window'"),
        ("Gemma4", {"per_layer_config": {"x": {"head_dim": 8}}}, "has the key 'x'"),
        ("Gemma4", {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 99}, "inputs for 99 tokens"),
        ("Gemma4", {"rope_parameters": {"rope_type": "odd", "partial_rotary_factor": 0.5}}, "Rope type 'odd'"),
        ("Gemma3", {"rope_parameters": {"global": LINEAR}}, "rope settings for 'global'"),
        ("Qwen3_5", {"partial_rotary_factor": 0.1}, "rotates 3 of a head's 32"),
        ("JetNemotron", {}, "has no 'layer_types'"),
        ("JetNemotron", {"layer_types": ["jet"] * 6}, "'jet' in 'efficient_attention_config' in .* no 'num_heads'"),
        ("JetNemotron", {"layer_types": ["swa"] * 6, "efficient_attention_config": {}}, "'swa' in .* no 'window_size'"),
        ("Gemma2", {"hidden_activation": "relu2"}, "activation 'relu2' is not supported"),
        ("Qwen3_5", {"linear_num_value_heads": 24}, "16 key heads must divide"),
        ("Qwen3_5", {"linear_conv_kernel_dim": 1}, "'linear_conv_kernel_dim' in .* cannot be 1"),
        ("Qwen3_5", {"hidden_act": "gelu_new"}, "must be silu"),
        ("Qwen3_5", {"layer_types": ["rwkv"] * 6}, "has 'rwkv', a kind of layer .* linear_attention"),
    ],
)
def test_a_config_that_cannot_be_served_is_refused_by_name(describe, family, changes, message):
    with pytest.raises(plait.ConfigError, match=message):
        survey_model(describe(family, changes))


def test_the_state_of_jet_nemotron_2b():
    spec = preset_of("jet-nemotron-2b").target.spec
    states = [state for [state] in spec.layers]
    assert (
        states.count(Recurrent((Buffer((12, 256, 96), "float32", (12, 356)), Buffer((3, 3072), None, (3072,))))) == 24
    )
    assert (states[14], *states[19:22]) == (Paged(2, 128),) * 2 + (Windowed(2, 128, 1152),) * 2


def test_the_state_of_gemma_4_e2b():
    spec = preset_of("gemma-4-e2b").target.spec
    states = [state for [state] in spec.layers]
    assert states[:15] == ([Windowed(1, 256, 512)] * 4 + [Paged(1, 512)]) * 3
    assert states[15:] == ([SharedFrom(13)] * 4 + [SharedFrom(14)]) * 4
