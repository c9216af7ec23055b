"""/v1/completions, against transformers."""

import openai
import pytest
import torch

from tests.support.checkpoints import BOS, EOS, random_ids

pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # the client says so of this route

ROUTE = "/v1/completions"
FIXED = {"temperature": 0, "ignore_eos": True}


def continuation(checkpoint, prompt, tokens):
    ids = list(prompt)
    for _ in range(tokens):
        ids.append(int(checkpoint.logprobs(ids)[-1].argmax()))
    return ids[len(prompt) :]


def test_the_official_client_gets_what_transformers_writes(server, tiny):
    prompt = tiny().tokenizer.encode("Once upon")
    expected = tiny().tokenizer.decode(continuation(tiny(), prompt, 16), skip_special_tokens=True)
    asked = {"model": "any", "prompt": "Once upon", "temperature": 0, "extra_body": {"ignore_eos": True}}
    reply = server.openai.completions.create(**asked)
    openai.types.Completion.model_validate(reply.to_dict())
    assert (reply.choices[0].text, reply.choices[0].finish_reason) == (expected, "length")
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("tiny/llama é", 10, 26)
    chunks = list(server.lenient_openai.completions.create(**asked, stream=True))
    assert "".join(chunk.choices[0].text for chunk in chunks) == expected
    assert len({chunk.id for chunk in chunks}) == 1


def test_choices_come_prompt_by_prompt_and_ids_get_no_bos(server, tiny):
    prompts = [random_ids(5, 1), random_ids(90, 2), random_ids(1, 3)]
    reply = server.post(ROUTE, prompt=prompts, n=2, max_tokens=6, **FIXED)
    texts = [tiny().tokenizer.decode(continuation(tiny(), ids, 6), skip_special_tokens=True) for ids in prompts]
    assert [(choice["index"], choice["text"]) for choice in reply["choices"]] == [(i, texts[i // 2]) for i in range(6)]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (96, 36)
    assert server.post(ROUTE, prompt=prompts[0], max_tokens=6, **FIXED)["choices"][0]["text"] == texts[0]


def test_log_likelihoods_as_an_evaluation_harness_asks(server, tiny):
    prompts = [random_ids(150, 4), [BOS, *random_ids(8, 5)]]
    prompts[1] += continuation(tiny(), prompts[1], 3)
    for _ in range(2):  # the second time, the prompts are in the cache
        asked = {"echo": True, "logprobs": 1, "max_tokens": 1, "temperature": 0, "seed": 1234}
        client = server.lenient_openai
        reply = client.completions.create(model="any", prompt=prompts, logit_bias={str(EOS): 100}, **asked)
        for prompt, choice in zip(prompts, reply.choices, strict=True):
            values, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
            table, targets = tiny().logprobs(prompt), torch.tensor([*prompt[1:], EOS])
            assert values[0] is None and tops[0] is None and choice.finish_reason == "stop"
            assert values[1:] == pytest.approx(table.gather(1, targets[:, None])[:, 0].tolist(), abs=1e-3)
            greedy = [value == max(top.values()) for value, top in zip(values[1:], tops[1:], strict=True)]
            assert greedy == (table.argmax(-1) == targets).tolist()


@pytest.mark.parametrize("narrow", [{"temperature": 0.01}, {"top_k": 1}, {"logit_bias": {"5": -1e38}}])
def test_logprobs_are_the_models_before_any_filter(server, tiny, narrow):
    prompt = random_ids(7)
    [choice] = server.post(ROUTE, prompt=prompt, max_tokens=1, logprobs=5, **narrow)["choices"]
    best = list(choice["logprobs"]["top_logprobs"][0].values())[:5]
    assert best == pytest.approx(tiny().logprobs(prompt)[-1].topk(5).values.tolist(), abs=1e-3)


def test_cached_tokens_are_counted_within_a_salt(server):
    def cached(salt):
        usage = server.post(ROUTE, prompt=random_ids(100, 6), max_tokens=1, cache_salt=salt)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached("one"), cached("one"), cached("two")] == [0, 96, 0]
