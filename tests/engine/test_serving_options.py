"""The options that shape requests: each is seen to act."""

import shutil

import pytest

import plait
from tests.support.checkpoints import greedy, random_ids
from tests.support.cores import OpenEngine
from tests.support.dialects import SAMPLES

USER = [{"role": "user", "content": "hi"}]


def start(folder, **options):
    return plait.Engine(model_path=folder, dtype="float32", max_total_tokens=2048, **options)


def test_a_random_seed_repeats_the_requests_that_bring_none(tiny):
    def run(seed):
        with start(tiny().folder, random_seed=seed) as engine:
            return [engine.generate("a", {"max_new_tokens": 6})["output_ids"] for _ in range(2)]

    first = run(1)
    assert first == run(1) != run(2) and first[0] != first[1]


def test_preferred_parameters_are_defaults(tiny):
    with start(tiny().folder, preferred_sampling_params='{"max_tokens": 3, "ignore_eos": true}') as engine:
        assert len(engine.generate("a")["output_ids"]) == len(engine.chat(USER)["output_ids"]) == 3
        assert len(engine.generate("a", {"max_new_tokens": 5})["output_ids"]) == 5
    with start(tiny().folder, preferred_sampling_params={"n": 2, "min_new_tokens": 4}) as engine:
        assert len(engine.score("a", ["b", "c"], [5]).scores) == 2
        assert [len(result["output_ids"]) for result in engine.generate("a", {"max_new_tokens": 1})] == [1, 1]
    with pytest.raises(plait.ConfigError, match=r"preferred_sampling_params.*temperature"):
        start(tiny().folder, preferred_sampling_params={"temperature": -1})


def test_auto_truncation_cuts_the_output_and_then_the_prompt(tiny):
    with start(tiny().folder, context_length=40, allow_auto_truncate=True) as engine:
        prompt = random_ids(50)
        assert len(engine.generate(input_ids=prompt[:30], sampling_params=greedy(99))["output_ids"]) == 10
        tiny().assert_greedy(prompt[:39], engine.generate(input_ids=prompt, sampling_params=greedy(99)))
        assert engine.generate("x" * 100_000)["meta_info"]["prompt_tokens"] == 39
        assert engine.encode("x" * 100_000)["meta_info"]["prompt_tokens"] == 40
        with pytest.raises(plait.RequestError, match="maximum context length"):  # or the item would be cut off
            engine.score("x" * 50, ["a"], [5])


@pytest.mark.parametrize("stream", [True, False])
def test_only_a_stream_shortens_the_steps_of_a_prompt_beside_it(tiny, stream):
    engine = OpenEngine(tiny().folder, device="cpu")
    engine.submit([[1]], greedy(20), stream=stream)
    engine.core.step()
    engine.submit([random_ids(600)], greedy(1))
    assert sum(engine.core.scheduler.schedule().counts) == (128 if stream else 512)


def test_a_stream_interval(tiny):
    with start(tiny().folder, stream_interval=4) as engine:
        assert [len(result["output_ids"]) for result in engine.generate("a", greedy(11), stream=True)] == [1, 5, 9, 11]


@pytest.mark.parametrize(("low_first", "order"), [(False, [2, 0, 1]), (True, [1, 0, 2])])
def test_the_order_of_priorities(tiny, low_first, order):
    with start(tiny().folder, max_running_requests=1, schedule_low_priority_values_first=low_first) as engine:
        results = engine.generate(["a", "b", "c"], greedy(1), priority=[0, -1, 1], stream=True)
        assert [result["index"] for result in results] == order


def test_a_tokenizer_from_elsewhere_brings_its_formats(tiny, tmp_path):
    SAMPLES["hermes"].tokenizer().save_pretrained(tokenizer := tmp_path / "tokenizer")
    bare = shutil.copytree(tiny().folder, tmp_path / "model", ignore=shutil.ignore_patterns("tokenizer*", "*.jinja"))
    with start(bare, tokenizer_path=tokenizer) as engine:
        info = engine.get_server_info()
        assert (info["tool_call_parser"], info["reasoning_parser"]) == ("hermes", "qwen3")
        assert engine.get_model_info()["tokenizer_path"] == str(tokenizer)
        tools = [{"type": "function", "function": {"name": "now"}}]
        asked = {"tool_choice": "required", "parallel_tool_calls": False, "reasoning_effort": "none"}
        [call] = engine.chat(USER, {"seed": 0}, tools, **asked)["message"]["tool_calls"]
        assert call["function"] == {"name": "now", "arguments": "{}"}
