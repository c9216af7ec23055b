"""Each rule that describes a config, on a small one of an architecture that plait has never seen."""

import json
import math

import pytest

from plait import ConfigError, ModelSpec
from plait.config.heads import Heads
from plait.config.prediction import prediction_spec
from plait.config.support import check_split

SHAPE = {"hidden_size": 64, "num_attention_heads": 8, "num_key_value_heads": 2, "num_hidden_layers": 6}
BASE = {"architectures": ["NovelForCausalLM"], **SHAPE, "vocab_size": 200, "max_position_embeddings": 1000}
NO_SHAPE = dict.fromkeys(SHAPE)
WINDOW = {"sliding_window": 100}
LATENT = {"kv_lora_rank": 32, "qk_nope_head_dim": 16, "qk_rope_head_dim": 9, "v_head_dim": 12, "head_dim": 999}
SPARSE = {**LATENT, "index_topk": 64, "index_n_heads": 4, "index_head_dim": 10}
YARN = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 500}


@pytest.fixture
def describe(tmp_path):
    def run(changes=(), files=(), **options):
        for name, values in {"config.json": {**BASE, **dict(changes)}, **dict(files)}.items():
            (tmp_path / name).write_text(json.dumps(values))
        return ModelSpec.from_pretrained(tmp_path, **options)

    return run


@pytest.mark.parametrize(
    ("changes", "letters"),
    [
        ({}, "ffffff"),
        (WINDOW, "ssssss"),
        ({"sliding_window": 1000}, "ffffff"),
        ({"sliding_window": math.inf, "window_size": 0}, "ffffff"),
        ({**WINDOW, "layer_types": ["attn", "swa", "conv", "mlp", "moe", "attention", "of an MTP layer"]}, "fsrmmf"),
        ({"layers_block_type": ["mamba", "deepseek_sparse_attention"], "num_hidden_layers": None}, "rf"),
        ({"hybrid_override_pattern": "M-*EM*", "full_attention_interval": 2}, "rmfmrf"),
        ({"linear_attn_config": {"kda_layers": [1, 2, 6]}}, "rrfffr"),
        ({"full_attention_interval": 3}, "rrfrrf"),
        ({**WINDOW, "hybrid_layer_pattern": [0, 1, 1, 0, 1, 1], "attention_chunk_size": 100}, "fssfss"),
        ({**WINDOW, "local_layer_ids": [0, 5]}, "sffffs"),
        ({"attention_chunk_size": 50, "no_rope_layers": []}, "cccfcc"),
        ({"attention_chunk_size": 50, "no_rope_layers": [1, 0] * 3}, "cfcfcf"),
        ({**WINDOW, "sliding_window_pattern": 3}, "ssfssf"),
        ({**WINDOW, "sliding_window_pattern": "LLLG"}, "sssfss"),
        ({**WINDOW, "model_type": "gemma2", "head_dim": 8}, "sfsfsf"),
        ({**WINDOW, "use_sliding_window": False}, "ffffff"),
        ({**WINDOW, "use_sliding_window": True, "max_window_layers": 4}, "ffffss"),
        ({"attn_layer_period": 3, "attn_layer_offset": 1}, "rfrrfr"),
        ({"attn_layer_indices": [2]}, "rrfrrr"),
        ({"state_size": 16, "num_attention_heads": None}, "rrrrrr"),
    ],
)
def test_kinds_of_layer(describe, changes, letters):
    facts = describe(changes).to_dict()
    assert "".join(kind[0] for kind in facts["layer_kinds"]) == letters
    assert facts["layers"] == {kind: letters.count(kind[0]) for kind in ("full", "sliding", "chunked", "recurrent")}
    assert facts["sliding_window"] == (100 if "s" in letters else None)
    assert facts["kv_bytes_per_token"] == letters.count("f") * 2 * (8 + 8) * 2


def block(group):
    return {"attention": {"no_op": group is None, "n_heads_in_group": group}}


ALTERNATING = {**WINDOW, "sliding_window_pattern": 2}
GLOBAL = {**ALTERNATING, "global_head_dim": 32, "num_global_key_value_heads": 1}


@pytest.mark.parametrize(
    ("changes", "blocks", "numbers"),
    [
        ({**NO_SHAPE, "n_layer": 2, "n_embd": 32, "n_head": 4}, 2, 2 * 4 * 16),
        ({**NO_SHAPE, "n_layers": 1, "d_model": 32, "n_heads": 4, "attn_config": {"kv_n_heads": 2}}, 1, 2 * 16),
        ({"kv_channels": 20, "v_head_dim": 0}, 6, 6 * 2 * 40),
        ({"attention_head_dim": 20, "v_head_dim": 10}, 6, 6 * 2 * 30),
        ({"model_type": "falcon"}, 6, 6 * 16),
        ({"multi_query": True, "new_decoder_architecture": True, "num_kv_heads": 4}, 6, 6 * 4 * 16),
        ({"num_key_value_heads": None, "multi_query_group_num": 4}, 6, 6 * 4 * 16),
        ({**ALTERNATING, "swa_head_dim": 99, "swa_num_key_value_heads": 8}, 3, 3 * 2 * 16),
        (GLOBAL, 3, 3 * 2 * 64),
        ({**GLOBAL, "attention_k_eq_v": True}, 3, 3 * 1 * 64),
        ({**ALTERNATING, "num_kv_shared_layers": 2}, 3, 2 * 2 * 16),
        ({"block_configs": [block(8), block(None), block(2)], "num_hidden_layers": 3}, 2, (1 + 4) * 16),
        ({"loop_num": 2}, 12, 12 * 2 * 16),
        ({**LATENT, "expert_ffn_hidden_size": 8, "num_layers": 2}, 4, 4 * 41),
        ({**LATENT, "use_mla_nope": True}, 6, 6 * 32),
        ({**LATENT, "mla_use_nope": True}, 6, 6 * 41),
        ({**LATENT, "use_mla": False, "head_dim": None}, 6, 6 * 2 * 20),
        (SPARSE, 6, 6 * 51),
        ({"backbone_hidden_size": 128, "num_kv_shared_layers": 6}, 6, 0),
    ],
)
def test_the_numbers_that_a_token_adds(describe, changes, blocks, numbers):
    facts = describe(changes, dtype="float32").to_dict()
    assert (facts["layers"]["full"], facts["kv_bytes_per_token"]) == (blocks, 4 * numbers)


def test_sliding_layers_and_single_layers_may_have_their_own_heads(describe):
    other = {"attention_other_setting": {"num_attention_groups": 4}, "swa_head_dim": 16, "swa_v_head_dim": 12}
    assert describe(ALTERNATING | other).layer_heads[:2] == (Heads(8, 4, 16, 12), Heads(8, 2, 8, 8))
    assert describe({"num_attention_heads_per_layer": [8, 4] * 3}).layer_heads[1] == Heads(4, 2, 8, 8)


@pytest.mark.parametrize(
    ("changes", "present"),
    [
        ({"indexer_types": ["full", "shared"] * 3, "cli_factor": 3}, "101010"),
        ({"cli_factor": 3, "index_topk_pattern": "FFFFFF"}, "100100"),
        ({"index_topk_pattern": "FSSSFF", "index_topk_freq": 2}, "100011"),
        ({"index_topk_freq": 2}, "110101"),
        ({"index_topk_freq": 3, "index_skip_topk_offset": 1}, "100100"),
    ],
)
def test_which_layers_have_an_indexer(describe, changes, present):
    spec = describe(SPARSE | changes)
    assert spec.indexer.present == tuple(digit == "1" for digit in present)
    assert (spec.attention, spec.kv_bytes_per_token) == ("mla", 2 * (6 * 41 + present.count("1") * 10))


@pytest.mark.parametrize(
    ("rope", "sharpening"),
    [({}, (1 + 0.05 * math.log(4)) ** 2), ({"type": "default"}, 1), ({"apply_scale": False}, 1), ({"factor": 1}, 1)],
)
def test_the_softmax_scale_of_latent_attention(describe, rope, sharpening):
    facts = describe({**LATENT, "rope_scaling": {**YARN, "mscale_all_dim": 0.5, **rope}}).to_dict()
    assert facts["latent"]["softmax_scale"] == pytest.approx(sharpening / 5)


def test_ranks_divide_heads_copy_kv_heads_and_keep_a_latent_whole(describe):
    spec, latent = describe(), describe(LATENT)
    assert [spec.split(ranks).layer_heads[0] for ranks in (2, 8)] == [Heads(4, 1, 8, 8), Heads(1, 1, 8, 8)]
    assert latent.split(4).kv_bytes_per_token == latent.kv_bytes_per_token
    for changes, ranks in (({}, 3), ({}, 16), ({"num_attention_heads": 6, "head_dim": 8}, 3)):
        with pytest.raises(ConfigError, match=f"tp_size {ranks} cannot split .*; use 1, 2, "):
            check_split(ranks, describe(changes))


@pytest.mark.parametrize(
    ("changes", "length"),
    [
        ({"seq_length": 300, "max_seq_len": 400}, 300),
        ({"model_max_length": 1e30}, 1000),
        ({"max_position_embeddings": None, "n_positions": 77}, 77),
        ({"max_position_embeddings": None, "model_type": "gemma3_text"}, 131072),
        ({"rope_scaling": {"type": "dynamic", "factor": 2.5}}, 2500),
        ({"rope_scaling": {**YARN, "type": "longrope"}}, 1000),
        ({"rope_parameters": {"main": YARN, "compress": YARN}}, 1000),
        ({"architectures": ["XLMRobertaModel"], "max_position_embeddings": 8194}, 8192),
    ],
)
def test_context_lengths(describe, changes, length):
    assert describe(changes).context_length == length


@pytest.mark.parametrize("path", ["thinker_config.text_config", "thinker_config", "llm_config", "language_config"])
def test_the_text_config_is_found_and_overrides_reach_it(describe, path):
    def nested(values):
        for key in reversed(path.split(".")):
            values = {key: values}
        return values

    changes = {"text_config": {**SHAPE, "hidden_size": 16}, **nested({**SHAPE, "hidden_size": 32, "eos_token_id": 0})}
    spec = describe({**changes, "eos_token_id": 5})
    assert (spec.hidden_size, spec.eos_token_ids, spec.multimodal) == (32, (0, 5), False)
    for overrides in ({"hidden_size": 128}, nested({"hidden_size": 128})):
        assert describe(changes, json_model_override_args=overrides).hidden_size == 128
    assert spec.hidden_size == 32 and describe({**changes, "architectures": ["LlavaQwenForCausalLM"]}).hidden_size == 64


def test_only_a_nested_llama_gets_its_shape_from_defaults(describe):
    spec = describe({"text_config": {"model_type": "llama"}})
    assert (spec.hidden_size, spec.kv_bytes_per_token) == (4096, 32 * 2 * 4096 * 2)
    with pytest.raises(ConfigError, match=r"config\.json has no 'num_hidden_layers'"):
        describe({"model_type": "llama", "num_hidden_layers": None})


@pytest.mark.parametrize(
    ("architecture", "changes", "task"),
    [
        ("NovelForTokenClassification", {"use_bidirectional_attention": True}, "classify"),
        ("NovelRewardModel", {}, "classify"),
        ("NovelModel", {}, "embed"),
        ("Contriever", {}, "embed"),
        ("NovelForCausalLM", {"use_bidirectional_attention": True}, "embed"),
        ("NovelForCausalLM", {"use_bidirectional_attention": "vision"}, "generate"),
        ("NovelModel", {"auto_map": {"AutoModelForCausalLM": "own.Novel"}}, "generate"),
        *((f"Novel{ending}Model", {}, "generate") for ending in ("LMHead", "Chat", "Draft")),
    ],
)
def test_tasks(describe, architecture, changes, task):
    assert describe({"architectures": [architecture], **changes}).task == task


def test_the_flag_or_a_pooling_module_makes_an_embedding_model(describe):
    assert describe(is_embedding=True).task == "embed"
    assert describe(files={"modules.json": [{"type": "sentence_transformers.models.Transformer"}]}).task == "generate"
    assert describe(files={"modules.json": [{"type": "sentence_transformers.models.Pooling"}]}).task == "embed"


def test_modalities(describe):
    thinker = {**SHAPE, "audio_config": {}, "image_token_index": 7, "rope_scaling": {"mrope_section": [1, 1, 2]}}
    media = {"images": False, "audio": True, "image_token": 7, "position_axes": 3}
    assert describe({"thinker_config": thinker, "vision_config": None}).to_dict()["media"] == media
    assert all(
        describe(own).multimodal for own in ({"vision_config": {}}, {"sound_config": {}}, {"model_type": "llava"})
    )
    assert not describe({"vision_config": {}, "language_model_only": True}, language_model_only=False).multimodal
    assert not describe({"vision_config": {}}, language_model_only=True).multimodal


def test_sinks(describe):
    assert describe({**ALTERNATING, "add_swa_attention_sink_bias": True}).to_dict()["sinks"] == ["sliding"]
    assert describe({**ALTERNATING, "model_type": "granite_swa"}).to_dict()["sinks"] == ["full", "sliding"]


@pytest.mark.parametrize(
    ("changes", "name"),
    [
        ({"compress_ratios": [0, 4]}, "sparse attention"),
        ({"sparse_attention_config": {"sparse_attention_freq": [1]}}, "sparse attention"),
        ({"layer_types": ["indexed_attention"] * 6}, "sparse attention"),
        ({"attn_config": {"alibi": True}}, "ALiBi"),
        ({"model_type": "baichuan"}, "ALiBi"),
        ({"model_type": "baichuan", "hidden_size": 4096, "alibi": "false"}, None),
        ({"is_encoder_decoder": True}, "an encoder-decoder's cross-attention"),
    ],
)
def test_other_attention_is_named(describe, changes, name):
    assert describe(changes).to_dict()["unsupported_attention"] == ([name] if name else [])


def test_prediction_layers_are_a_second_spec_and_tensor_names_decide(describe):
    own = {**ALTERNATING, "num_nextn_predict_layers": 2, "num_experts": 8, "mtp_num_experts": 4, "hc_mult": 4}
    facts = describe(own).to_dict()
    assert facts["prediction"] == {"layers": 2, "kind": "full", "kv_bytes_per_token": 64}
    assert facts["drafter_width"] == 256 and prediction_spec(describe(own)).to_dict()["experts"]["count"] == 4
    assert describe({**own, "mtp_local_layer_ids": [0]}).to_dict()["prediction"]["kind"] == "sliding"
    for changes, name, layers in (
        (own, "model.layers.5.w", None),
        ({}, "mtp.layers.0.w", 1),
        ({}, "model.layers.6.w", 1),
    ):
        index = {"model.safetensors.index.json": {"weight_map": {name: "file"}}}
        assert (describe(changes, index).to_dict()["prediction"] or {}).get("layers") == layers


def test_sampling_defaults_can_be_switched_off(describe):
    files = {"generation_config.json": {"top_k": 20}}
    assert describe({}, files).sampling_defaults == {"top_k": 20}
    assert describe({}, files, sampling_defaults="openai").sampling_defaults == {}


def mixed(algorithm):
    return {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"a": {"quant_algo": algorithm}}}


GROUPS = {"config_groups": {"group_0": {"weights": {"num_bits": 4, "group_size": 64}}}}


@pytest.mark.parametrize(
    ("settings", "details"),
    [
        ({"quant_method": "AWQ", "modules_to_not_convert": ["gate"]}, {"method": "awq", "skipped": ["gate"]}),
        ({"quant_method": "gptq", "bits": 8, "group_size": -1}, {"bits": 8, "group_size": None}),
        ({"quant_method": "fp8", "weight_block_size": [128, 128]}, {"bits": 8, "block": [128, 128]}),
        ({"quant_method": "fp8", "routed_experts_quant_method": "MXFP4"}, {"experts": "mxfp4"}),
        ({"quant_method": "compressed_tensors", **GROUPS}, {"method": "compressed-tensors", "group_size": 64}),
        ({"quant_method": "novel", "kv_cache_scheme": {"num_bits": 8}}, {"bits": None, "cache": "fp8"}),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, {"method": "modelopt_fp8"}),
        ({"quant_algo": "NVFP4_AWQ", "kv_cache_quant_algo": "FP8"}, {"method": "modelopt_fp4", "cache": "fp8"}),
        ({"quant_algo": "MXFP8"}, {"method": "mxfp8", "block": [1, 32]}),
        (mixed("W4A16_NVFP4"), {"method": "modelopt_mixed"}),
        (mixed("W4A8_AWQ"), {"method": "w4afp8"}),
    ],
)
def test_quantization_formats_wherever_they_are_written(describe, settings, details):
    specs = [
        describe({"compression_config": settings}),
        describe({"llm_config": {**SHAPE, "quantization_config": settings}}),
    ]
    if "quant_algo" in settings:
        specs.append(describe(files={"hf_quant_config.json": {"quantization": settings}}))
    for facts in (spec.to_dict() for spec in specs):
        assert details.items() <= facts["quantization_details"].items() and facts["dtype"] == "bfloat16"


def test_the_quantization_option_must_agree_with_the_checkpoint(describe):
    assert describe(quantization="FP8").quantization.at_load
    for asked, held in (("awq_marlin", "awq"), ("w8a8_int8", "compressed-tensors"), ("modelopt_fp4", "modelopt")):
        assert describe({"quantization_config": {"quant_method": held}}, quantization=asked).quantization.method == held
    with pytest.raises(ConfigError, match=r"'fp8', but .* 'awq'"):
        describe({"quantization_config": {"quant_method": "awq"}}, quantization="fp8")
    with pytest.raises(ConfigError, match="Unknown quantization 'int3'"):
        describe(quantization="int3")


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_as_people_save_it_reads_like_a_clean_one(describe, tmp_path, encoding):
    clean = {**SPARSE, **WINDOW, "local_layer_ids": [1], "rope_scaling": YARN, "eos_token_id": [1, 2], "num_experts": 4}
    clean |= {"quantization_config": {"quant_method": "gptq", "bits": 4}, "use_mla": True, "model_type": "gemma3_text"}
    expected = describe(clean).to_dict()
    quoted = json.loads((tmp_path / "config.json").read_text(), parse_int=str) | {"use_mla": "true"}
    nulls = dict.fromkeys(("text_config", "layer_types", "dtype", "seq_length", "sliding_window_pattern", "auto_map"))
    text = json.dumps({**quoted, **nulls, "time_step_limit": [0, math.inf]}, indent=1)
    (tmp_path / "config.json").write_text(f"\n{text}\n\n", encoding, newline="\r\n")
    assert ModelSpec.from_pretrained(tmp_path).to_dict() == expected


@pytest.mark.parametrize(
    "changes",
    [
        {"architectures": []},
        {"text_config": "none"},
        {"num_hidden_layers": 2.5},
        {"max_position_embeddings": -1},
        {"sliding_window": "wide"},
        {"layer_types": ["hybrid"] * 6},
        {"hybrid_override_pattern": "M*"},
        {"hybrid_layer_pattern": [2] * 6},
        {"local_layer_ids": [1, 1]},
        {"local_layer_ids": [6]},
        {"num_key_value_heads": 3},
        {"attention_projection_layout": "split"},
        {**SPARSE, "cli_factor": 0},
        {**SPARSE, "index_skip_topk_offset": 0},
        {"quantization_config": "fp8"},
    ],
    ids=lambda changes: list(changes)[-1],
)
def test_a_broken_config_is_named_with_its_key(describe, changes):
    with pytest.raises(ConfigError, match=r"config\.json") as refusal:
        describe(changes)
    assert repr(list(changes)[-1]) in str(refusal.value)


@pytest.mark.parametrize("name", ["hf_quant_config.json", "generation_config.json", "modules.json"])
def test_an_unreadable_side_file_is_an_error(describe, tmp_path, name):
    (tmp_path / name).write_text('{"quantization": ')
    with pytest.raises(ConfigError, match=f"{name} is not readable"):
        describe()


def test_other_config_files_can_be_described(describe, tmp_path):
    expected = describe().to_dict()
    (tmp_path / "model.gguf").touch()
    assert ModelSpec.from_pretrained(tmp_path / "model.gguf").to_dict() == expected
    assert ModelSpec.from_pretrained((tmp_path / "config.json").rename(tmp_path / "other.json")).to_dict() == expected
    (tmp_path / "params.json").write_text('{"dim": 64, "n_layers": 6, "n_heads": 8, "n_kv_heads": 2}')
    assert ModelSpec.from_pretrained(tmp_path).kv_bytes_per_token == expected["kv_bytes_per_token"]
    with pytest.raises(ConfigError, match="a folder, which has no revisions"):
        ModelSpec.from_pretrained(tmp_path, revision="main")
