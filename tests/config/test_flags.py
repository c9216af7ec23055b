"""The other engines' options in the library, and what the honoured ones do."""

import json
import logging
import shutil

import pytest

import plait
from plait.config.blueprint import draw_up
from plait.config.engine import EngineConfig
from plait.config.sizing import choose_limits, usable_bytes
from tests.support.checkpoints import greedy, random_ids
from tests.support.cores import OpenEngine, preset_of
from tests.support.kernels import GPU

GIB = 1 << 30
SMALL = {"device": "cpu", "dtype": "float32", "skip_tokenizer_init": True, "max_total_tokens": "1K"}
GRAPH_OPTIONS = [  # and whether steps without prompts, and with them, are captured
    ({}, True, True),
    ({"disable_decode_cuda_graph": True}, False, True),
    ({"disable_prefill_cuda_graph": True}, True, False),
    ({"enforce_eager": True}, False, False),
]


def test_an_engine_takes_both_engines_names(tiny, caplog):
    options = {"max_model_len": "0.5K", "max_num_seqs": 3, "runner": "pooling"}
    options |= {"tensor_parallel_size": 1, "dp_size": 1, "enable_metrics": True}
    options |= {"attention_backend": "fa3", "port": 1, "watchdog_timeout": 5}
    with plait.Engine(model=tiny().folder, skip_tokenizer_init=True, gpu_memory_utilization=0.5, **options) as engine:
        info = engine.get_server_info()
        assert (info["context_length"], info["max_running_requests"]) == (512, 3)
        assert engine.encode(input_ids=[1, 2, 3])["embedding"]
    assert caplog.messages == ["Ignored, since plait has no use for them: attention_backend, port, watchdog_timeout."]


def test_vllm_names_act_on_requests(tiny):
    options = {"override_generation_config": {"max_new_tokens": 3, "ignore_eos": True}, "seed": 7}
    outputs = []
    for caching in (True, False):
        with plait.Engine(tiny().folder, **SMALL, **options, enable_prefix_caching=caching) as engine:
            first, second = (engine.generate(input_ids=list(range(1, 41))) for _ in range(2))
        assert second["meta_info"]["cached_tokens"] == 32 * caching
        outputs.append(first["output_ids"])
    assert outputs[0] == outputs[1] and len(outputs[0]) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"max_model_length": 5}, "did you mean 'max_model_len'"),
        ({"max_model_len": 5, "context_length": 6}, "give only one"),
        ({"enable_prefix_caching": "no"}, "enable_prefix_caching cannot be 'no'"),
        ({"lora_paths": ["a"]}, "no adapters"),
        ({"dp_size": 2}, "`plait serve --dp-size` runs several; give 1"),
        ({"data_parallel_size": 2}, "an engine is one replica"),
        ({"api_key": "k"}, "an Engine opens none"),
        ({"quantization": "awq"}, "Quantizing to 'awq' at load is not supported; use fp8, int8 or int4"),
        ({"kv_cache_dtype": "bf16", "dtype": "half"}, "cannot be bf16 where the model's dtype is float16"),
        ({"base_gpu_id": 98}, "cuda:98 was asked for"),
        ({"gpu_memory_utilization": 1e-6}, "within gpu_memory_utilization; raise that"),
        ({"generation_config": "absent"}, "auto, vllm or a folder"),
    ],
)
def test_refusals(tiny, options, message):
    with pytest.raises(plait.ConfigError, match=message):
        plait.Engine(tiny().folder, skip_tokenizer_init=True, **options)


def test_loading_is_silent_unless_a_level_asks_for_progress(tiny, caplog, monkeypatch):
    monkeypatch.setattr("plait.config.logs._METER_SECONDS", 0)
    plait.Engine(tiny().folder, **SMALL).shutdown()
    assert not caplog.messages
    plait.Engine(tiny().folder, **SMALL, log_level="info").shutdown()
    first, *rest = caplog.messages
    shares = [int(line.removeprefix("Reading weights: ").removesuffix("%")) for line in rest]
    assert first.startswith("Loading") and shares == sorted(shares) and shares[0] < 50 < shares[-1] < 100
    assert {record.levelno for record in caplog.records} == {logging.INFO}


def test_generation_config_chooses_the_sampling_defaults(tiny, tmp_path):
    for name, top_k in (("model", 7), ("other", 9)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "generation_config.json").write_text(json.dumps({"top_k": top_k}))
    shutil.copy(tiny().folder / "config.json", tmp_path / "model")
    for wanted, defaults in (("auto", {"top_k": 7}), ("vllm", {}), (tmp_path / "other", {"top_k": 9})):
        config = EngineConfig.parse({"model": tmp_path / "model", "generation_config": wanted})
        assert draw_up(config).target.spec.sampling_defaults == defaults


@pytest.mark.parametrize(("free", "taken"), [(79, 40), (50, 40), (30, 30)])
def test_gpu_memory_utilization_is_a_share_of_the_whole_card_and_covers_working_space(free, taken):
    blueprint = preset_of("llama-3.2-1b", gpu_memory_utilization=0.5)
    usable = usable_bytes(blueprint.config, free * GIB, 80 * GIB)
    memory = choose_limits(blueprint, gpu=True, free=usable, weights=2 * GIB).memory
    assert memory.weights + memory.working + memory.cache == pytest.approx(taken * GIB, rel=1e-4)


@pytest.mark.parametrize(("options", "decodes", "prompts"), GRAPH_OPTIONS)
def test_the_kinds_of_step_that_may_be_captured(options, decodes, prompts):
    kinds = choose_limits(preset_of("llama-3.2-1b", **options), gpu=True, free=80 * GIB, weights=GIB).graphed_kinds
    assert (False in kinds, True in kinds) == (decodes, prompts)


@pytest.mark.parametrize("drafter", [False, True])
@pytest.mark.parametrize(("options", "decodes", "prompts"), GRAPH_OPTIONS)
def test_only_those_kinds_are_replayed(tiny, options, decodes, prompts, drafter):
    drafting = {"speculative_draft_model_path": tiny().folder, "speculative_num_steps": 2} if drafter else {}
    engine, prompt = OpenEngine(tiny().folder, max_running_requests=2, **options, **drafting), random_ids(9)
    tiny().assert_greedy(prompt, engine.generate(prompt, greedy(8)))
    prompts &= GPU  # a CPU has no tapes for them
    firsts, tails = engine.runner.passes.replays
    assert (firsts - prompts > 0, tails) == (decodes, prompts)
    if drafter:
        own = engine.runner.drafter
        assert (own._follower._catch_up.replays > 0, own._prompts.replays) == (decodes, prompts)
