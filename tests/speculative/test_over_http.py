"""Chats with a thinking model, whose rounds bring five tokens to each streamed chunk."""

import shutil

import pytest

from plait.engine.link import ThreadLink
from tests.server.harness import serving
from tests.support.checkpoints import EOS
from tests.support.dialects import SAMPLES
from tests.support.drafters import drafted_by

ROUTE, HELLO = "/v1/chat/completions", [{"role": "user", "content": "Hello"}]
TOKENIZER = SAMPLES["qwen3_coder"].tokenizer()  # its prompts end inside a thought
[LETTER] = TOKENIZER.encode("a", add_special_tokens=False)


@pytest.fixture(scope="module")
def server(tiny, tmp_path_factory):
    folder = shutil.copytree(tiny().folder, tmp_path_factory.mktemp("thinker") / "model")
    TOKENIZER.save_pretrained(folder)
    options = {"max_total_tokens": 512, "max_running_requests": 2, **drafted_by(folder)}
    with serving(ThreadLink(), model_path=folder, **options) as (_, caller):
        yield caller


def ask(server, **fields):
    """The whole reply's choice, the streamed pieces, and the usage, which is the same for both."""
    fields |= {"messages": HELLO, "temperature": 0}
    whole = server.post(ROUTE, **fields)
    *chunks, last = server.events(ROUTE, **fields, stream_options={"include_usage": True})
    for key in ("completion_tokens", "completion_tokens_details"):
        assert last["usage"][key] == whole["usage"][key]
    return whole["choices"][0], [chunk["choices"][0] for chunk in chunks], whole["usage"]


def thoughts(pieces):
    return [text for piece in pieces if (text := piece["delta"].get("reasoning_content"))]


def test_each_token_of_a_chunk_has_its_own_alternatives(server, tiny):
    whole, pieces, _ = ask(server, max_tokens=11, ignore_eos=True, logprobs=True, top_logprobs=3)
    ids = TOKENIZER.apply_chat_template(HELLO, add_generation_prompt=True, return_dict=False)
    streamed = [piece["logprobs"]["content"] for piece in pieces if piece["logprobs"]]
    assert max(map(len, streamed)) >= 5 and len(whole["logprobs"]["content"]) == 11
    for entries in zip(whole["logprobs"]["content"], (entry for chunk in streamed for entry in chunk), strict=True):
        best = tiny().logprobs(ids)[-1].topk(3)
        ids.append(int(best.indices[0]))
        for entry in entries:
            assert [top["logprob"] for top in entry["top_logprobs"]] == pytest.approx(best.values.tolist(), abs=1e-3)


@pytest.mark.parametrize(
    ("fields", "reason", "thought", "tokens"),
    [
        ({"stop": "a" * 8, "max_tokens": 10}, "stop", "", 8),
        ({"min_tokens": 7, "logit_bias": {LETTER: 90, EOS: 100}, "max_tokens": 10}, "stop", "a" * 7, 8),
        ({"stop": "a" * 8, "max_tokens": 7}, "length", "a" * 7, 7),
    ],
    ids=["stop", "eos", "limit"],
)
def test_nothing_past_the_end_inside_a_round_is_sent_or_counted_as_reasoning(server, fields, reason, thought, tokens):
    whole, pieces, usage = ask(server, **{"logit_bias": {LETTER: 100}} | fields)
    assert whole["finish_reason"] == pieces[-1]["finish_reason"] == reason
    assert whole["message"].get("reasoning_content", "") == "".join(thoughts(pieces)) == thought
    assert usage["completion_tokens"] == usage["completion_tokens_details"]["reasoning_tokens"] == tokens
    assert usage["completion_tokens_details"]["accepted_prediction_tokens"] >= 4


def test_text_held_for_a_stop_is_released_through_the_parser(server):
    """The last two letters could always begin the stop. Each round releases those before; the limit, the last."""
    whole, pieces, _ = ask(server, logit_bias={LETTER: 100}, stop="aab", max_tokens=11)
    assert list(map(len, thoughts(pieces))) == [4, 7] and whole["message"]["reasoning_content"] == "a" * 11
    assert not whole["message"]["content"] and not any(piece["delta"].get("content") for piece in pieces)
