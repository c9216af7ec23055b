"""/v1/chat/completions and /v1/models, through the official client."""

import openai
import pytest
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from tests.support.checkpoints import EOS, greedy

HELLO = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Héllo"}]


def rendered(checkpoint, messages, **options):
    options = {"add_generation_prompt": True, **options}
    return checkpoint.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def ask(server, messages=HELLO, stream=False, **fields):
    """Also checks the reply against the client's own types."""
    reply = server.openai.chat.completions.create(model="any", messages=messages, stream=stream, extra_body=fields)
    if stream:
        return [ChatCompletionChunk.model_validate(chunk.to_dict()) for chunk in reply]
    return ChatCompletion.model_validate(reply.to_dict())


def test_text_and_logprobs_equal_transformers(server, tiny):
    prompt, fields = rendered(tiny(), HELLO), {"temperature": 0, "ignore_eos": True, "max_tokens": 12}
    result = server.post("/generate", input_ids=prompt, sampling_params=greedy(12))
    tiny().assert_greedy(prompt, result)
    best = tiny().logprobs(prompt + result["output_ids"])[len(prompt) - 1 : -1].topk(3).values.tolist()

    reply = ask(server, **fields, logprobs=True, top_logprobs=3)
    [choice] = reply.choices
    assert choice.message.content == tiny().tokenizer.decode(result["output_ids"], skip_special_tokens=True)
    assert (choice.finish_reason, reply.usage.prompt_tokens, reply.usage.completion_tokens) == (
        "length",
        len(prompt),
        12,
    )
    assert reply.usage.completion_tokens_details.reasoning_tokens == 0
    pieces = [chunk.choices[0] for chunk in ask(server, stream=True, **fields, logprobs=True, top_logprobs=3)]
    assert "".join(piece.delta.content or "" for piece in pieces) == choice.message.content
    streamed = [entry for piece in pieces if piece.logprobs for entry in piece.logprobs.content]
    assert [entry.bytes for entry in streamed] == [entry.bytes for entry in choice.logprobs.content]
    assert b"".join(bytes(entry.bytes) for entry in streamed).decode(errors="replace") == choice.message.content
    for entries in (choice.logprobs.content, streamed):
        for entry, values in zip(entries, best, strict=True):
            assert [top.logprob for top in entry.top_logprobs] == pytest.approx(values, abs=1e-3)
            assert (entry.logprob, entry.token) == (entry.top_logprobs[0].logprob, entry.top_logprobs[0].token)


@pytest.mark.parametrize("limit", [0, 5])
def test_each_streamed_choice_opens_with_its_role_and_ends_once(server, limit):
    fields = {"n": 3, "seed": 1, "max_tokens": limit, "ignore_eos": True}
    *chunks, last = ask(server, stream=True, stream_options={"include_usage": True}, **fields)
    assert len({chunk.id for chunk in [*chunks, last]}) == 1 and all(chunk.usage is None for chunk in chunks)
    assert (last.choices, last.usage.completion_tokens) == ([], 3 * limit)
    for whole in ask(server, **fields).choices:
        own = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == whole.index]
        assert [piece.delta.role for piece in own] == ["assistant"] + [None] * (len(own) - 1)
        assert [piece.finish_reason for piece in own] == [None] * (len(own) - 1) + ["length"]
        assert "".join(piece.delta.content or "" for piece in own) == whole.message.content


def test_every_chunk_has_its_own_choices_usage(server):
    options = {"continuous_usage_stats": True}
    chunks = ask(server, stream=True, n=2, max_tokens=6, ignore_eos=True, stream_options=options)
    counts = [chunk.usage.completion_tokens for chunk in chunks if chunk.choices[0].index == 1]
    assert counts == sorted(counts) and counts[0] >= 1 and counts[-1] == 6


def test_a_seed_gives_the_same_samples_on_every_route_and_in_the_library(server, tiny, engine):
    prompt, fields = rendered(tiny(), HELLO), {"n": 4, "seed": -17, "max_tokens": 12, "top_p": 0.9}
    texts = [result["text"] for result in engine.chat(HELLO, fields)]
    assert len(set(texts)) == 4
    assert [choice.message.content for choice in ask(server, **fields).choices] == texts
    assert [choice["text"] for choice in server.post("/v1/completions", prompt=prompt, **fields)["choices"]] == texts
    assert [result["text"] for result in server.post("/generate", input_ids=prompt, sampling_params=fields)] == texts
    assert len({ask(server, max_tokens=12, ignore_eos=True).choices[0].message.content for _ in range(3)}) == 3


def test_limits(server):
    assert ask(server, max_tokens=9, max_completion_tokens=2, ignore_eos=True).usage.completion_tokens == 2
    unlimited = ask(server, [{"role": "user", "content": "x" * 980}], ignore_eos=True)
    assert (unlimited.usage.total_tokens, unlimited.choices[0].finish_reason) == (1024, "length")
    [ended] = ask(server, logit_bias={EOS: 100}).choices
    assert (ended.message.content, ended.finish_reason, ended.matched_stop) == ("", "stop", EOS)


@pytest.mark.parametrize(
    ("messages", "fields", "plain", "options"),
    [
        ([{"role": "developer", "content": [{"type": "text", "text": "Be brief."}]}, HELLO[1]], {}, HELLO, {}),
        ([{"role": "user", "content": None}], {}, [{"role": "user", "content": ""}], {}),
        (HELLO, {"chat_template_kwargs": {"opening": "Well,"}}, HELLO, {"opening": "Well,"}),
        (HELLO, {"add_generation_prompt": False}, HELLO, {"add_generation_prompt": False}),
        (
            HELLO,
            {"continue_final_message": True},
            HELLO,
            {"continue_final_message": True, "add_generation_prompt": False},
        ),
    ],
)
def test_prompts_are_rendered_as_transformers_renders_them(server, tiny, messages, fields, plain, options):
    prompt = rendered(tiny(), plain, **options)
    reply = ask(server, messages, max_tokens=1, temperature=0, logprobs=True, **fields)
    assert reply.usage.prompt_tokens == len(prompt)
    assert reply.choices[0].logprobs.content[0].logprob == pytest.approx(
        tiny().logprobs(prompt)[-1].max().item(), abs=1e-3
    )


def test_a_second_turn_reuses_the_first(server):
    first = [{"role": "user", "content": "remember " * 12}]
    reply = ask(server, first, max_tokens=4)
    second = ask(server, [*first, reply.choices[0].message, HELLO[1]], max_tokens=1)
    assert second.usage.prompt_tokens_details.cached_tokens >= reply.usage.prompt_tokens // 16 * 16 > 0


def test_a_request_id_names_the_reply_and_stays_out_of_the_headers(server):
    rid = "mine\r\nX-Added: 1\x1b[2J"
    response = server.send("/v1/chat/completions", messages=HELLO, max_tokens=1, rid=rid, model=rid)
    assert response.json()["id"] == rid and "mine" not in str(response.headers.raw)


def test_models(server, tiny):
    [card] = server.openai.models.list()
    openai.types.Model.model_validate(card.to_dict())
    assert (card.id, card.root, card.max_model_len) == ("tiny/llama é", str(tiny().folder), 1024)
    assert server.openai.models.retrieve(card.id) == card
    with pytest.raises(openai.NotFoundError, match="other/model") as caught:
        server.openai.models.retrieve("other/model")
    assert caught.value.code == "model_not_found"
