"""Stops, echoes and characters of several tokens, streamed or not, on a model that recites known lines."""

import itertools
import re

import pytest
import torch

from plait.engine.link import ThreadLink
from tests.server.harness import serving
from tests.support.checkpoints import Checkpoint

ROUTE, CHAT = "/v1/completions", "/v1/chat/completions"
LINES = [">x中yzw", "!🙂\u2028", "?ABCDEFG"]  # no byte occurs twice


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its layers add nothing, and its head maps each byte of a line to the next."""
    checkpoint = Checkpoint("llama", tmp_path_factory.mktemp("reciter"))
    model = checkpoint.model.requires_grad_(False)
    for layer in model.model.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    for line in LINES:
        for token, following in itertools.pairwise(checkpoint.tokenizer.encode(line, add_special_tokens=False)):
            model.lm_head.weight[following] = model.model.embed_tokens(torch.tensor(token))
    model.save_pretrained(checkpoint.folder)
    with serving(ThreadLink(), model_path=checkpoint.folder, max_total_tokens=512) as (_, caller):
        yield caller


def joined(chunks):
    """The choices of a stream, as an unstreamed reply has them."""
    choices = {}
    for piece in (choice for chunk in chunks for choice in chunk["choices"]):
        whole = choices.setdefault(piece["index"], piece)
        if whole is not piece:
            assert whole["finish_reason"] is None
            logprobs = piece["logprobs"] and {
                key: whole["logprobs"][key] + new for key, new in piece["logprobs"].items()
            }
            whole.update(piece, text=whole["text"] + piece["text"], logprobs=logprobs)
    return [choices[index] for index in range(len(choices))]


@pytest.mark.parametrize(
    ("echo", "logprobs", "stop", "limit"), list(itertools.product([False, True], [None, 0, 2], [None, "中y"], [0, 7]))
)
def test_options_combine_alike_streamed_or_not(server, echo, logprobs, stop, limit):
    prompts = ["ü>", ">"]
    asked = {"temperature": 0, "prompt": prompts, "n": 2, "max_tokens": limit}
    asked |= {"echo": echo, "logprobs": logprobs, "stop": stop}
    reply, chunks = server.post(ROUTE, **asked), server.events(ROUTE, **asked, stream_options={"include_usage": True})
    text, tokens, reason = ("", 0, "length") if not limit else ("x", 5, "stop") if stop else ("x中yzw", 7, "length")
    assert chunks[-1]["choices"] == [] and chunks[-1]["usage"] == reply["usage"]
    assert (reply["usage"]["prompt_tokens"], reply["usage"]["completion_tokens"]) == (6, 4 * tokens)
    for whole, streamed in zip(reply["choices"], joined(chunks), strict=True):
        prompt = whole["index"] // 2
        echoed = prompts[prompt] if echo else ""
        assert (whole["text"], whole["finish_reason"]) == (echoed + text, reason)
        scores, streamed_scores = whole.pop("logprobs"), streamed.pop("logprobs")
        assert whole == streamed
        if logprobs is None:
            assert scores is streamed_scores is None
            continue
        offsets = [[0, 0, 0, 1], [0, 0]][prompt] if echo else []
        offsets += [len(echoed) + offset for offset in (0, 1, 1, 1, 2, 3, 4)[:tokens]]
        assert scores["text_offset"] == streamed_scores["text_offset"] == offsets
        assert scores["tokens"] == streamed_scores["tokens"]
        assert scores["token_logprobs"] == pytest.approx(streamed_scores["token_logprobs"], abs=1e-4)
        for top, streamed_top in zip(scores["top_logprobs"], streamed_scores["top_logprobs"], strict=True):
            assert top == pytest.approx(streamed_top, abs=1e-4)
        assert len(scores["top_logprobs"]) == len(scores["tokens"]) == len(offsets)


@pytest.mark.parametrize(
    ("route", "logprobs", "stop", "limit"),
    list(itertools.product([ROUTE, CHAT], [False, True], [None, "中y"], [0, 3, 99])),
)
def test_a_grammar_combines_with_them_too(server, route, logprobs, stop, limit):
    asked = {"regex": "x中yz|x中yw", "n": 2, "seed": 0, "max_tokens": limit, "stop": stop, "return_token_ids": True}
    if route == CHAT:
        asked |= {"messages": [{"role": "user", "content": "hi"}], "logprobs": logprobs}
    else:
        asked |= {"prompt": "ü", "echo": True, "logprobs": 1 if logprobs else None}
    reply = server.post(route, **asked, cache_salt="whole")
    *chunks, last = server.events(route, **asked, cache_salt="streamed", stream_options={"include_usage": True})
    tokens = min(limit, 5 if stop else 7)
    assert (
        reply["usage"]["total_tokens"] == last["usage"]["total_tokens"] == reply["usage"]["prompt_tokens"] + 2 * tokens
    )
    for whole in reply["choices"]:
        parts = [part for chunk in chunks for part in chunk["choices"] if part["index"] == whole["index"]]
        text = whole["message"]["content"] if route == CHAT else whole["text"]
        assert text == "".join(part["delta"].get("content", "") if route == CHAT else part["text"] for part in parts)
        assert re.fullmatch("ü" * (route == ROUTE) + {0: "", 3: "x\ufffd", 5: "x", 7: "x中y[zw]"}[tokens], text)
        assert whole["finish_reason"] == parts[-1]["finish_reason"] == ("stop" if limit == 99 else "length")
        assert whole["token_ids"] == [token for part in parts for token in part.get("token_ids", [])]
        if logprobs:
            key, echoed = ("content", 0) if route == CHAT else ("text_offset", 3)
            streamed = [entry for part in parts if part["logprobs"] for entry in part["logprobs"][key]]
            assert len(streamed) == len(whole["logprobs"][key]) == echoed + len(whole["token_ids"]) == echoed + tokens
            assert route == CHAT or streamed == whole["logprobs"][key] == [0, 0, 0, 1, 2, 2, 2, 3, 4, 5][: 3 + tokens]


@pytest.mark.parametrize("prompt", ["plain", "<s>written", "a</s>b", "中\r\n", ""])
def test_echo_repeats_the_text_as_given(server, prompt):
    assert server.post(ROUTE, prompt=prompt, echo=True, max_tokens=0)["choices"][0]["text"] == prompt


def test_a_character_is_streamed_whole(server):
    asked = {"prompt": "!", "temperature": 0, "max_tokens": 7}
    assert "".join(chunk["choices"][0]["text"] for chunk in server.events(ROUTE, **asked)) == "🙂\u2028"
    [cut] = joined(server.events(ROUTE, **asked | {"max_tokens": 5}, logprobs=0))
    assert cut["text"] == "🙂\ufffd" and cut["logprobs"]["tokens"][0] == "bytes:\\xf0"


@pytest.mark.parametrize(
    ("fields", "text", "matched", "tokens"),
    [
        ({"stop": "CDE"}, "AB", "CDE", 5),
        ({"stop": ["EF", "D"]}, "ABC", "D", 4),
        ({"stop": "EFGH"}, "ABCDEFG", None, 7),
        ({"stop": "CD", "include_stop_str_in_output": True}, "ABCD", "CD", 4),
        ({"stop_regex": "[D-F]"}, "ABC", "D", 4),
        ({"stop_token_ids": [34]}, "AB", 34, 3),
        ({"stop": "B", "min_tokens": 4}, "ABCDEFG", None, 7),
        ({"max_completion_tokens": 2}, "AB", None, 2),
    ],
)
def test_stops(server, fields, text, matched, tokens):
    asked = {"prompt": "?", "temperature": 0, "max_tokens": 7, **fields}
    reply = server.post(ROUTE, **asked)
    reason = "stop" if matched else "length"
    expected = [{"index": 0, "text": text, "logprobs": None, "finish_reason": reason, "matched_stop": matched}]
    assert reply["choices"] == joined(server.events(ROUTE, **asked)) == expected
    assert reply["usage"]["completion_tokens"] == tokens
