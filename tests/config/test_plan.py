"""The plan, which is counted from the config, against what the engine allocates."""

import pytest

from plait import ModelSpec
from plait.checkpoint.loader import survey_model
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.families import all_presets
from plait.config.gpus import find_gpu
from plait.config.plan import make_plan
from plait.config.sizing import choose_limits
from tests.support.checkpoints import REFERENCES, VARIANTS, greedy, random_ids
from tests.support.cores import OpenEngine, preset_of, spec_of
from tests.support.drafters import drafted_by
from tests.support.encoders import write_encoder

CONFIG = preset_of("qwen3-0.6b").config
PRESETS = list(all_presets())


def plan_of(blueprint, gpu=None, ranks=1):
    return make_plan(blueprint.target.spec, blueprint.config, ranks, gpu and find_gpu(gpu))


def assert_weights_are_counted(spec, memory=None):
    survey, _ = survey_model(spec, memory)
    assert make_plan(spec, CONFIG, 1, None).weight_bytes == pytest.approx(survey.bytes + survey.table_bytes, rel=0.02)


@pytest.mark.parametrize("name", VARIANTS)
def test_the_weights_and_state_of_every_family(tiny, name):
    folder = tiny(name).folder
    assert_weights_are_counted(spec_of(folder))
    engine, planned = (
        OpenEngine(folder, device="cpu"),
        make_plan(spec_of(folder, dtype="float32", context_length=100), CONFIG, 1, None),
    )
    engine.submit(random_ids(97), greedy(3))
    for _ in range(3):
        engine.core.step()
    assert planned.sequence_bytes == pytest.approx(engine.cache.pool.held_bytes, rel=0.02)


@pytest.mark.parametrize("name", PRESETS)
def test_the_weights_at_real_shapes(name):
    layers = {"num_hidden_layers": 4, "num_layers": 1} if "-a" in name or "lite" in name or "oss" in name else {}
    assert_weights_are_counted(preset_of(name, json_model_override_args=layers).target.spec)  # experts survey slowly


@pytest.mark.parametrize("architecture", ["BertModel", "RobertaForSequenceClassification", "DistilBertModel"])
def test_the_weights_of_encoders(tmp_path, architecture):
    write_encoder(tmp_path, architecture)
    assert_weights_are_counted(spec_of(tmp_path, dtype="float32"))


def test_the_weights_of_an_assistant():
    options = {"model_path": REFERENCES / "gemma4", "dtype": "float32", **drafted_by(REFERENCES / "gemma4-assistant")}
    blueprint = draw_up(EngineConfig.parse(options))
    assert_weights_are_counted(blueprint.drafter.spec, blueprint.memory.for_drafter)


def test_llama_8b_on_an_h100_by_hand():
    blueprint = preset_of("llama-3.1-8b", context_length=8192)
    plan = plan_of(blueprint, "NVIDIA H100 80GB HBM3")
    assert plan.parameters == pytest.approx(8_030_261_248, rel=1e-5) and plan.sequence_bytes == 1 << 30
    limits = choose_limits(blueprint, gpu=True, free=(81559 - 600) << 20, weights=plan.weight_bytes)
    assert plan.fit.fits and 55 < plan.fit.sequences == limits.slabs // 512 < 64
    read = 2 * (8_030_261_248 - 128256 * 4096)
    assert (plan.first_token_bytes, plan.last_token_bytes) == pytest.approx((read, read + (1 << 30)), rel=1e-4)
    assert plan.batched_token_bytes == pytest.approx(read / plan.fit.sequences + (1 << 30), rel=1e-4)


def test_ranks_and_quantization_make_a_model_fit():
    blueprint = preset_of("llama-3.1-8b")
    whole, halved = plan_of(blueprint, "24GB"), plan_of(blueprint, "24GB", ranks=2)
    assert (whole.fit.fits, whole.fit.sequences, halved.fit.fits) == (False, 0, True) and whole.fit.longest > 30_000
    assert (halved.weight_bytes, halved.sequence_bytes) == pytest.approx((whole.weight_bytes / 2, 8 << 30), rel=1e-3)
    assert plan_of(blueprint, ranks=16).sequence_bytes == plan_of(blueprint, ranks=8).sequence_bytes
    assert plan_of(blueprint, "12").fit.longest == 0


@pytest.mark.parametrize(
    ("settings", "attention", "mlp"),
    [
        ({"quant_method": "fp8"}, 1, 1),
        ({"quant_method": "awq"}, 0.5 + 4 / 128, 0.5 + 4 / 128),
        ({"quant_method": "mxfp4", "modules_to_not_convert": ["model.layers.*.self_attn"]}, 2, 0.5 + 1 / 32),
        ({"quant_algo": "FP8", "exclude_modules": ["model.language_model.layers.*.self_attn*", "mtp*"]}, 2, 1),
        ({"quant_method": "fp8", "ignore": ["re:.*mlp\\.(gate|down)_proj$", "mlp.gate"]}, 1, 2),
    ],
)
def test_quantized_weights_leave_out_the_vocabulary_and_what_is_skipped(tiny, settings, attention, mlp):
    spec = ModelSpec.from_pretrained(tiny().folder, json_model_override_args={"quantization_config": settings})
    layer = attention * 72 * (2 * 72 + 2 * 24) + mlp * 3 * 72 * 104 + 2 * 2 * 72
    assert make_plan(spec, CONFIG, 1, None).weight_bytes == round(2 * layer + 2 * 2 * 300 * 72)


def test_lookup_tables_go_to_the_host_where_the_engine_puts_them():
    plan = plan_of(preset_of("longcat-flash-lite", context_length=4096), "h100")
    assert plan.fit.fits and plan.fit.host_bytes == pytest.approx(63e9, rel=0.01)


@pytest.mark.parametrize(
    ("preset", "options", "tokens"),
    [
        ("qwen3-0.6b", {}, 8192),
        ("qwen3-0.6b", {"disable_cuda_graph": True}, 1536),
        ("llama-3.2-1b", {}, 2048),
        ("llama-3.1-8b", {}, 1536),
    ],
)
def test_long_steps_have_graphs_where_launching_takes_longer_than_padding(preset, options, tokens):
    assert choose_limits(preset_of(preset, **options), gpu=True, free=80 << 30, weights=0).graphed_tokens == tokens
