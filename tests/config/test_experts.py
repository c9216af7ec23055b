"""Describing models with experts and latent attention, and their built-in drafters."""

import json
import shutil

import pytest

from plait import ConfigError
from plait.config.blueprint import draw_up
from plait.config.cost import Cost
from plait.config.engine import EngineConfig
from plait.config.rope import latent_sharpening
from plait.config.states import Paged
from tests.support.checkpoints import greedy
from tests.support.cores import OpenEngine, preset_of
from tests.support.drafters import NEXTN, drafted_by, rewrite_config
from tests.support.prediction import PlainPrediction


def blueprint_of(folder, **options):
    return draw_up(EngineConfig.parse({"model_path": folder, **options}))


@pytest.mark.parametrize(("preset", "size"), [("longcat-flash-lite", 32256), ("deepseek-v2-lite", 31104)])
def test_a_token_stores_one_latent_for_each_attention(preset, size):
    [group] = preset_of(preset, json_model_override_args={"num_hidden_layers": 27}).memory.groups
    assert group.state == Paged(1, 576, planes=1) and group.page_bytes == 16 * size


@pytest.mark.parametrize(("weight", "scale"), [(1.0, 0.135234), (0.707, 0.114721), (None, 192**-0.5)])
def test_yarn_sharpens_latent_attention(weight, scale):
    yarn = {"type": "yarn", "factor": 40, "original_max_position_embeddings": 4096, "mscale_all_dim": weight}
    spec = preset_of("deepseek-v2-lite", json_model_override_args={"rope_scaling": yarn}).target.spec
    assert latent_sharpening(spec.fields) * 192**-0.5 == pytest.approx(scale, abs=1e-6)


def test_a_steps_cost_counts_the_experts_that_it_reads():
    cost = Cost(preset_of("qwen3-30b-a3b", json_model_override_args={"num_hidden_layers": 1}).target.spec)
    dense, expert = 151936 * 2048 + 2048 * (2 * 4096 + 2 * 512 + 128), 3 * 2048 * 768
    assert cost.decode_flops == cost.weight_bytes(1) == 2 * (dense + 8 * expert)
    assert cost.weight_bytes(2) == 2 * (dense + 15.5 * expert)
    assert cost.weight_bytes(4096) == pytest.approx(2 * (dense + 128 * expert))


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("deepseek-v3", {"architectures": ["DeepseekV32ForCausalLM"], "index_topk": 2048}, "'index_topk' .* sparse"),
        ("longcat", {"index_n_heads": 4}, "'index_n_heads' .* sparse attention"),
        ("longcat", {"zero_expert_type": "copy"}, "'zero_expert_type'"),
        ("longcat-lite", {"oe_ignore_tokens": [1]}, "'oe_ignore_tokens' .* skip ids"),
        ("longcat-lite", {"eos_token_id": None}, "'eos_token_id'"),
        ("longcat-lite", {"ngram_vocab_size_ratio": 1e9}, r"fewer than 2\*\*31 rows"),
        ("longcat-lite", {"eos_token_id": 300}, "'eos_token_id' of the vocabulary"),
        ("deepseek-v2", {"norm_topk_prob": True}, "'norm_topk_prob' .* no agreed meaning"),
        ("deepseek-v3", {"n_group": 5}, "keeps 2 of 5 groups"),
        ("deepseek-v3", {"topk_group": 4}, "keeps 4 of 3 groups"),
        ("deepseek-v3", {"num_experts_per_tok": 9}, "choose 9 experts, but only 8"),
        ("deepseek-v3", {"scoring_func": "relu"}, "'scoring_func'"),
        ("deepseek-v3", {"sliding_window": 64}, "latent attention a sliding window"),
        ("deepseek-v3", {"qk_rope_head_dim": 7}, "do not make pairs"),
        ("deepseek-v2-lite", {"attention_bias": True}, "needs a 'q_lora_rank'"),
        ("mixtral", {"num_local_experts": 10**6}, "'num_local_experts'"),
        ("gpt-oss", {"quantization_config": {"quant_method": "quark"}}, "quantized with 'quark'"),
    ],
)
def test_what_cannot_be_served_is_refused_by_name(tiny, tmp_path, name, changes, message):
    shutil.copy(tiny(name).folder / "config.json", tmp_path)
    with pytest.raises(ConfigError, match=message):
        OpenEngine(rewrite_config(tmp_path, **changes), load_format="dummy")


def test_an_override_clears_a_nested_key_that_would_be_refused(tiny, tmp_path):
    shutil.copy(tiny("qwen3.5-moe-multimodal").folder / "config.json", tmp_path)
    with pytest.raises(ConfigError, match="dual-chunk attention"):
        blueprint_of(rewrite_config(tmp_path, {"dual_chunk_attention_config": {"chunk_size": 8}}))
    assert blueprint_of(tmp_path, json_model_override_args={"dual_chunk_attention_config": None}).target.spec.routing


def test_every_way_to_name_the_built_in_drafter(tiny):
    folder = PlainPrediction(tiny("deepseek-v3"), "deepseek-v3").folder
    vllm = {"speculative_config": json.dumps({"method": "deepseek_mtp", "num_speculative_tokens": 1})}
    for options in (NEXTN, {"speculative_algorithm": "eagle"}, NEXTN | drafted_by(folder), vllm):
        blueprint = blueprint_of(folder, **options)
        assert blueprint.speculation.algorithm == "NEXTN" and blueprint.drafter.source.folder == folder
        assert [group.layers for group in blueprint.memory.groups] == [3]
    assert blueprint_of(folder, **drafted_by(folder)).speculation.algorithm == "STANDALONE"
    changed = blueprint_of(folder, **NEXTN, **drafted_by(f"{folder}/"), json_model_override_args={"n_group": 2})
    assert changed.drafter.spec.routing.groups == 2


def test_the_layer_may_come_from_another_checkpoint(tiny):
    checkpoint = tiny("glm4-moe")
    engine = OpenEngine(
        checkpoint.folder, device="cpu", **NEXTN, **drafted_by(PlainPrediction(checkpoint, "glm").folder)
    )
    result = engine.generate([1, 2], greedy(9))
    checkpoint.assert_greedy([1, 2], result)
    assert result["meta_info"]["spec_num_proposed_drafts"] > 0


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("mixtral", {}, "no multi-token prediction layer of a MixtralForCausalLM"),
        ("deepseek-v3", {"num_nextn_predict_layers": 0}, "says that it has no multi-token prediction layer"),
        ("deepseek-v3", {}, "no multi-token prediction layer among its tensors"),
        ("qwen3-next", {}, "no multi-token prediction layer among its tensors"),
    ],
)
def test_a_checkpoint_without_the_layer_is_refused(tiny, name, overrides, message):
    with pytest.raises(ConfigError, match=message):
        OpenEngine(tiny(name).folder, json_model_override_args=overrides, **NEXTN)
