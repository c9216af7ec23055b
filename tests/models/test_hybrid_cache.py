"""The prefix cache and the arena on models with windows and recurrent state. Every output is checked by an oracle."""

import pytest

import plait
from plait.bench.run import converse, reused_share
from plait.bench.workloads import WORKLOADS
from plait.config.memory import PAGE
from plait.config.states import Recurrent, Windowed
from tests.support.checkpoints import HYBRIDS, VOCABULARY, greedy, random_ids
from tests.support.cores import OpenEngine, meta

RECURRENT = ["qwen3.5", "jet-nemotron"]
BOTH_KINDS = ["gemma4", *RECURRENT]


def run(checkpoint, engine, prompts, tokens=6, **keywords):
    results = engine.generate(prompts, greedy(tokens), return_logprob=True, **keywords)
    for prompt, result in zip(prompts, results, strict=True):
        checkpoint.assert_greedy(prompt, result)
    return results


def hit(checkpoint, engine, prompt):
    return run(checkpoint, engine, [prompt])[0]["meta_info"]["cached_tokens"]


def assert_nothing_leaked(engine):
    engine.cache.flush()
    assert engine.cache.pool.free_slabs == engine.cache.pool.slabs


@pytest.mark.parametrize("name", HYBRIDS)
def test_a_second_turn_reuses_the_first_prompt_and_equals_a_cold_run(tiny, name):
    def check(call, first, next_turn):
        reply = call(first)
        warm, cold = call(next_turn(reply)), call(next_turn(reply), cache_salt="cold")
        assert reply["meta_info"]["prompt_tokens"] >= 320 and cold["meta_info"]["cached_tokens"] == 0
        assert warm["meta_info"]["cached_tokens"] >= reply["meta_info"]["prompt_tokens"] - 32
        assert warm["output_ids"] == cold["output_ids"]

    with plait.Engine(tiny(name).folder, dtype="float32", max_total_tokens=1024) as engine:
        for length in (320, 335):
            ids = random_ids(length, seed=length)
            check(
                lambda prompt, **more: engine.generate(input_ids=prompt, sampling_params=greedy(20), **more),
                ids,
                lambda reply, ids=ids: ids + reply["output_ids"] + random_ids(30),
            )
            chat = [{"role": "user", "content": f"{length} " + "x" * length}]
            check(
                lambda messages, **more: engine.chat(messages, greedy(20), **more),
                chat,
                lambda reply, chat=chat: [*chat, {"role": "assistant", "content": reply["text"]}, *chat],
            )


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_a_long_generation_suffix_can_be_resumed_on_either_side(tiny, name):
    chat, opening = [{"role": "user", "content": "x" * 320}], {"opening": "<think>" * 6}
    with plait.Engine(tiny(name).folder, dtype="float32", max_total_tokens=1024) as engine:
        length = engine.chat(chat, greedy(1), chat_template_kwargs=opening)["meta_info"]["prompt_tokens"]
        kept, dropped = (
            engine.chat([*chat, {"role": "assistant", "content": text}, *chat], greedy(1))["meta_info"]["cached_tokens"]
            for text in (opening["opening"] + "Yes", "Yes")
        )
    assert kept >= length - 32 and dropped == 320


@pytest.mark.parametrize(("shared", "chunk"), [(1500, 512), (1500, 77), (400, 100)])
@pytest.mark.parametrize("name", BOTH_KINDS)
def test_a_shared_beginning_is_a_hit_by_the_third_request(tiny, name, shared, chunk):
    longer = {"max_position_embeddings": 2048}
    engine = OpenEngine(tiny(name).folder, chunked_prefill_size=chunk, json_model_override_args=longer)
    hits = [hit(tiny(name), engine, random_ids(shared) + random_ids(70, seed)) for seed in (1, 2, 3)]
    assert hits[0] == 0 and hits[2] == shared // PAGE * PAGE


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_a_template_that_drops_old_thoughts_resumes_at_the_last_user_message(tiny, name):
    """The arena has no room for the state after every tool call."""
    template = tiny(name).tokenizer.chat_template.replace(
        "{{ message.content }}",
        "{% if messages[loop.index:] | selectattr('role', 'eq', 'user') | list %}"
        "{{ message.content.split('</think>')[-1] }}{% else %}{{ message.content }}{% endif %}",
    )
    options = {"max_total_tokens": 1000, "chunked_prefill_size": 32, "chat_template": template}
    with plait.Engine(tiny(name).folder, dtype="float32", **options) as engine:
        chat = [{"role": "system", "content": "s" * 270}, {"role": "user", "content": "u" * 40}]
        opened = engine.chat(chat, greedy(1))["meta_info"]["prompt_tokens"]
        for call in range(12):
            chat += [{"role": "assistant", "content": f"hm {call}</think>go"}, {"role": "tool", "content": "t" * 15}]
            assert engine.chat(chat, greedy(1))["meta_info"]["cached_tokens"] > 0
        chat += [{"role": "assistant", "content": "so</think>done"}, {"role": "user", "content": "next"}]
        warm, cold = (engine.chat(chat, greedy(8), cache_salt=salt) for salt in ("", "cold"))
    assert warm["meta_info"]["cached_tokens"] >= opened - 32 and warm["output_ids"] == cold["output_ids"]


@pytest.mark.parametrize("steps", [2, 3, 4, 30], ids=["in a chunk", "at the snapshot", "at its end", "decoding"])
@pytest.mark.parametrize("name", BOTH_KINDS)
def test_state_left_by_a_request_cancelled_in_mid_step_is_good(tiny, name, steps):
    engine, prompt = OpenEngine(tiny(name).folder, chunked_prefill_size=128), random_ids(330)
    [reply] = engine.submit([prompt], greedy(99)).replies
    for _ in range(steps):
        engine.core.step()
    [cancelled] = engine.core.scheduler.running
    assert [runs for _, runs in engine.core.scheduler._unseen] == [[cancelled]]
    engine.core.scheduler.abort([reply.request.key])
    engine.core.drain()
    assert hit(tiny(name), engine, cancelled.sequence.tokens + random_ids(5)) >= (320 if steps > 2 else 0)
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_one_token_of_a_prompt_is_not_taken_for_a_decode(tiny, name):
    """Each takes the memory that the one before left, beside a request that is decoding."""
    checkpoint, engine = tiny(name), OpenEngine(tiny(name).folder, max_running_requests=2)
    prompts = [random_ids(321), random_ids(3), [7], [8], random_ids(2), random_ids(5), random_ids(321)]
    results = engine.generate(prompts, [greedy(40), *[greedy(3)] * 6], return_logprob=True)
    for prompt, result in zip(prompts, results, strict=True):
        checkpoint.assert_greedy(prompt, result)
    assert meta(results, "cached_tokens") == [0] * 6 + [320]


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_memory_that_turns_to_nan_between_requests_is_never_read(tiny, name):
    engine = OpenEngine(tiny(name).folder, max_total_tokens=512)
    for lengths in ([9] * 12, [400], [1, 30, 330]):
        run(tiny(name), engine, [random_ids(length, seed) for seed, length in enumerate(lengths)])
        engine.cache.flush()
        engine.runner.arena.bytes.fill_(0xFF)


@pytest.mark.parametrize("name", BOTH_KINDS)
def test_a_request_at_the_memorys_limit_finishes_and_one_past_it_is_refused(tiny, name):
    longer = {"max_position_embeddings": 1 << 16}
    options = {"max_total_tokens": 300, "chunked_prefill_size": 128, "json_model_override_args": longer}
    engine = OpenEngine(tiny(name).folder, **options)
    most = engine.runner.limits.request_tokens
    assert 300 <= most < 3000
    with pytest.raises(plait.RequestError, match=f"maximum context length is {most} tokens"):
        engine.generate([random_ids(most - 5)], greedy(6))
    run(tiny(name), engine, [random_ids(290, seed=1), random_ids(most - 6), random_ids(9), random_ids(most - 6)])
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("name", RECURRENT)
def test_requests_wait_when_states_run_out_though_pages_do_not(tiny, name):
    engine, batches = OpenEngine(tiny(name).folder, max_total_tokens=200), []
    schedule = engine.core.scheduler.schedule
    engine.core.scheduler.schedule = lambda: batches.append(len(engine.core.scheduler.running)) or schedule()
    run(tiny(name), engine, [random_ids(2, seed) for seed in range(40)], 3)
    [states] = [g.pages_per_slab for g in engine.runner.arena.plan.groups if isinstance(g.state, Recurrent)]
    assert 0 < max(batches) <= states * engine.runner.limits.slabs < 40
    assert_nothing_leaked(engine)


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "jet-nemotron"])
def test_memory_behind_a_window_is_freed(tiny, name):
    engine = OpenEngine(tiny(name).folder, chunked_prefill_size=32)
    [index] = [i for i, group in enumerate(engine.runner.arena.plan.groups) if isinstance(group.state, Windowed)]
    engine.submit([random_ids(800)], greedy(100))
    pages, held, cached = engine.cache.pool._groups[index], [], []
    while engine.core.scheduler.busy:
        engine.core.step()
        held.append(len(pages.users))
        cached.append(len(pages.cached))
    assert 0 < max(held) <= 6 and max(cached) <= 4  # of 57: a window and two chunks; two kept windows


@pytest.mark.parametrize("name", ["gemma4", "qwen3.5", "jet-nemotron"])
def test_the_agent_workload_reuses_nine_tenths(tiny, name):
    """A quarter of its conversations in a quarter of the memory. The scheduler's tests run all of them."""
    options = {"skip_tokenizer_init": True, "json_model_override_args": {"max_position_embeddings": 8192}}
    workload = WORKLOADS["agent"](4)
    turns = workload.fresh_turns(0, VOCABULARY)
    for turn in turns:
        turn.outputs[:] = [2] * len(turn.outputs)  # to be quick
    with plait.Engine(tiny(name).folder, dtype="float32", max_total_tokens=75_000, **options) as engine:
        assert reused_share(converse(engine, turns, workload.temperature)) >= 0.9
