"""Each option acts, or is refused."""

import pytest
import torch

import plait
from plait.runner.runner import Runner
from tests.support.checkpoints import greedy, random_ids
from tests.support.cores import meta

LONG = random_ids(330)


@pytest.fixture
def start(tiny):
    def run(name="llama", **options):
        defaults = {"dtype": "float32", "max_total_tokens": 512, "skip_tokenizer_init": True}
        return plait.Engine(model_path=tiny(name).folder, **defaults | options)

    return run


def cached(engine, **keywords):
    return engine.generate(input_ids=LONG, sampling_params=greedy(1), **keywords)["meta_info"]["cached_tokens"]


def test_the_defaults_are_reported_resolved(tiny):
    with plait.Engine(str(tiny().folder), device="cpu", context_length=None) as engine:
        info = engine.get_server_info()
        assert len(engine.generate("Hello", greedy(2))["output_ids"]) == 2
    expected = {"dtype": "bfloat16", "device": "cpu", "context_length": 1024, "version": plait.__version__}
    assert info.items() >= (expected | {"max_running_requests": 64, "chunked_prefill_size": 512}).items()
    assert info["max_total_num_tokens"] >= 1024


def test_prefixes_are_reused_within_a_salt_until_the_cache_is_flushed(start):
    with start(max_total_tokens=1024) as engine:
        assert [cached(engine), cached(engine)] == [0, 320]
        assert [cached(engine, cache_salt="other"), cached(engine, cache_salt="other")] == [0, 320]
        assert engine.flush_cache().success is True
        assert [cached(engine), cached(engine)] == [0, 320]


def test_disable_radix_cache(start):
    with start(disable_radix_cache=True) as engine:
        assert [cached(engine), cached(engine)] == [0, 0]


def test_context_length(start):
    with start(context_length=20) as engine:
        assert len(engine.generate(None, greedy(None), [5] * 15)["output_ids"]) == 5
        with pytest.raises(plait.RequestError, match="maximum context length is 20 tokens"):
            engine.generate(None, greedy(6), [5] * 15)


def test_a_longer_context_is_served_after_the_opt_in(start, tiny, monkeypatch):
    monkeypatch.setenv("PLAIT_ALLOW_LONGER_CONTEXT", "1")
    prompt = random_ids(1300)
    with start(context_length=1400, max_total_tokens=1400) as engine:
        tiny().assert_greedy(prompt, engine.generate(None, greedy(3), prompt, return_logprob=True))


def test_one_running_request_at_a_time_goes_by_priority(start):
    with start(max_running_requests=1) as engine:
        chunks = engine.generate(None, greedy(2), [[5], [6], [7]], stream=True, priority=[0, 0, 9])
        assert [chunk["index"] for chunk in chunks] == [2, 2, 0, 0, 1, 1]


@pytest.mark.parametrize(("size", "steps"), [(16, [16, 16, 8]), (-1, [40])])
def test_chunked_prefill_size(start, tiny, monkeypatch, size, steps):
    counts, forward, prompt = [], Runner.forward, random_ids(40)
    with start(chunked_prefill_size=size) as engine:
        monkeypatch.setattr(Runner, "forward", lambda self, plan: counts.extend(plan.counts) or forward(self, plan))
        tiny().assert_greedy(prompt, engine.generate(None, greedy(1), prompt))
    assert counts == steps


def test_mem_fraction_static(start, monkeypatch):
    monkeypatch.setattr("plait.runner.device.free_bytes", lambda device: 10**9)
    with start(max_total_tokens=None, mem_fraction_static=0.01) as engine:
        assert 9.5e6 < engine.get_server_info()["max_total_num_tokens"] * 384 < 1e7  # bytes a token


def test_skip_tokenizer_init_serves_ids_and_refuses_text(start, tiny):
    with start() as engine:
        result = engine.generate(None, greedy(4), [5, 6])
        for call in (
            lambda: engine.generate("Hello"),
            lambda: engine.chat([{"role": "user", "content": "Hello"}]),
            lambda: engine.generate(None, {"stop": "a"}, [5]),
            lambda: engine.generate(input_ids=[5], return_logprob=True, return_text_in_logprobs=True),
        ):
            with pytest.raises(plait.RequestError, match=r"skip_tokenizer_init.*token ids only"):
                call()
    tiny().assert_greedy([5, 6], result)
    assert result["text"] == ""


@pytest.mark.parametrize("name", ["llama", "qwen2-mixed"])
def test_a_request_that_just_fits_the_memory_finishes_and_a_longer_one_is_refused(start, tiny, name):
    prompts = [random_ids(500), random_ids(508, seed=1), [5]]
    with start(name, chunked_prefill_size=16) as engine:
        with pytest.raises(plait.RequestError, match=r"maximum context length is 5\d\d tokens.*raise max_total_tokens"):
            engine.generate(None, greedy(100), prompts[0])
        results = engine.generate(None, [greedy(12), greedy(None), greedy(3)], prompts)
    assert meta(results, "completion_tokens") == [12, 4, 3]
    for prompt, result in zip(prompts, results, strict=True):
        tiny(name).assert_greedy(prompt, result)


def test_a_crowd_in_tiny_memory_is_preempted_unchanged_and_leaks_nothing(start, tiny):
    prompts = [random_ids(9 + seed, seed) for seed in range(12)]
    with start("qwen2-mixed", chunked_prefill_size=16) as engine:
        results = engine.generate(None, greedy(60), prompts, return_logprob=True)
        assert engine.flush_cache() and engine._frontend.client.load.held_bytes == 0
    assert sum(meta(results, "num_retractions")) > 0
    for prompt, result in zip(prompts, results, strict=True):
        tiny("qwen2-mixed").assert_greedy(prompt, result)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model_path": None}, "No model was named"),
        ({"model_path": 5}, "model_path cannot be 5"),
        ({"max_total_token": 5}, "Unknown option 'max_total_token'; did you mean 'max_total_tokens'"),
        ({"pp_size": 2}, "pp_size 2 is not supported: an engine runs on one machine"),
        ({"dtype": "int8"}, "Unknown dtype 'int8'"),
        ({"dtype": torch.float16}, "dtype cannot be torch.float16: Expected `str"),
        ({"device": "tpu"}, "use auto, cpu, cuda or cuda:N"),
        ({"device": "cuda:99"}, r"cuda:99 was asked for.*sees \d GPUs"),
        ({"load_format": "gguf"}, "Unknown load_format 'gguf'; use one of auto, dummy, safetensors"),
        ({"context_length": 2048}, "more than the 1024 tokens"),
        ({"max_total_tokens": 0}, "max_total_tokens cannot be 0"),
        ({"max_total_tokens": 2**31 - 1}, "max_total_tokens=2147483647 needs .* lower it"),
        ({"max_running_requests": "8"}, "max_running_requests cannot be '8'"),
        ({"mem_fraction_static": 85}, "mem_fraction_static cannot be 85"),
        ({"chunked_prefill_size": 0}, "or -1 for no chunks"),
        ({"chunked_prefill_size": 10**9}, "does not fit.*lower chunked_prefill_size"),
        ({"disable_radix_cache": "no"}, "disable_radix_cache cannot be 'no'"),
        ({"json_model_override_args": "[]"}, "must be a JSON object"),
    ],
)
def test_bad_options_are_refused(tiny, monkeypatch, options, message):
    monkeypatch.setattr("plait.runner.device.free_bytes", lambda device: 8 << 30)
    with pytest.raises(plait.ConfigError, match=message):
        plait.Engine(**{"model_path": tiny().folder, "skip_tokenizer_init": True, **options})
