"""/health and /generate."""

import json
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.server.harness import Server
from tests.support.checkpoints import greedy, random_ids


def test_it_listens_on_loopback_and_is_healthy(server):
    assert "at http://127.0.0.1:" in server.announcement and "float32 on cpu" in server.announcement
    response = server.http.get("/health")
    assert (response.status_code, response.content) == (200, b"")


def test_results_are_the_librarys(server, engine):
    texts, params = ["one", "twö"], [greedy(3), {"seed": 5, "max_new_tokens": 6, "n": 2}]
    keywords = {"rid": "mine", "return_logprob": True, "logprob_start_len": 0, "top_logprobs_num": 2}
    keywords |= {"token_ids_logprob": [7], "return_text_in_logprobs": True}

    def comparable(results):
        for result in results:
            assert result["meta_info"].pop("e2e_latency") > 0
        return json.dumps(results)

    served = comparable(server.post("/generate", text=texts, sampling_params=params, **keywords))
    direct = comparable(engine.generate(texts, params, **keywords))
    assert json.loads(served) == json.loads(direct, parse_float=lambda text: pytest.approx(float(text), abs=1e-4))


def test_embeddings_reach_the_engines_process_and_count_against_the_quota(server, tiny):
    prompt = random_ids(900)
    embeds = tiny().model.get_input_embeddings().weight[prompt].tolist()
    tiny().assert_greedy(prompt[:9], server.post("/generate", input_embeds=embeds[:9], sampling_params=greedy(3)))
    response = server.http.post("/generate", json={"input_embeds": embeds, "sampling_params": greedy(1, n=1000)})
    assert response.status_code == 400 and "64,000,000 numbers in input_embeds" in response.text


def test_a_stream_is_cumulative(server, tiny):
    prompt = random_ids(20)
    events = server.events("/generate", input_ids=prompt, sampling_params=greedy(8), return_logprob=True)
    tiny().assert_greedy(prompt, events[-1])
    assert [event["output_ids"] for event in events] == [events[-1]["output_ids"][:count] for count in range(1, 9)]
    assert [event["meta_info"]["finish_reason"] for event in events] == [None] * 7 + [{"type": "length", "length": 8}]


def test_a_streamed_batch_names_each_result(server, tiny):
    prompts = [random_ids(9, 1), random_ids(70, 2)]
    last = {event["index"]: event for event in server.events("/generate", input_ids=prompts, sampling_params=greedy(4))}
    for index, prompt in enumerate(prompts):
        tiny().assert_greedy(prompt, last[index])


def test_many_clients_get_their_own_answers_beside_bad_requests(server, tiny):
    def call(seed):
        prompt = random_ids(10 + 7 * seed, seed)
        asked = {"sampling_params": greedy(24), "return_logprob": seed % 3 == 0}
        if seed % 4 == 3:
            return prompt, server.send("/generate", input_ids=[*prompt, 300], **asked)
        if seed % 2:
            return prompt, server.events("/generate", input_ids=prompt, **asked)[-1]
        return prompt, server.post("/generate", input_ids=prompt, **asked)

    with ThreadPoolExecutor(12) as pool:
        for seed, (prompt, result) in enumerate(pool.map(call, range(24))):
            if seed % 4 == 3:
                assert result.status_code == 400
            else:
                assert len(result["output_ids"]) == 24
                tiny().assert_greedy(prompt, result)


def test_a_drafter_reaches_the_engines_process(tiny):
    options = {"dtype": "float32", "max_total_tokens": 256, "speculative_num_steps": 3}
    with Server(tiny().folder, speculative_draft_model=tiny().folder, **options) as server:
        events = server.ready().events("/generate", input_ids=[5, 6], sampling_params=greedy(9))
    tiny().assert_greedy([5, 6], events[-1])
    counts = [(len(event["output_ids"]), event["meta_info"]["spec_num_correct_drafts"]) for event in events]
    assert counts == [(1, 0), (5, 3), (9, 6)]
