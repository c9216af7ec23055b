"""Where output ends, on a model whose weights make it recite known texts."""

import shutil
from itertools import pairwise
from string import ascii_uppercase

import pytest
import torch
from safetensors.torch import load_file, save_file

import plait
from plait.engine.reply import Reply
from plait.protocol.params import SamplingParams
from plait.protocol.request import Logprob, LogprobOptions, Output, Request
from plait.text.stops import StopFinder
from tests.support.checkpoints import EOS, TURN, byte_tokenizer
from tests.support.cores import meta

TOKENIZER = byte_tokenizer()
IS_A = TOKENIZER.convert_tokens_to_ids("ĠisĠa")


def spell(text):
    return TOKENIZER.encode(text, add_special_tokens=False)


RECITALS = {  # by prompt; no token may have two successors
    "@": spell(ascii_uppercase),
    "1": spell("a中🙂文"),
    "2": [*spell("it"), IS_A, *spell("xy")],
    "3": [*spell("cde"), EOS],
    "4": [*spell("k"), TURN, EOS],
}


@pytest.fixture(scope="module")
def reciter(tiny, tmp_path_factory):
    """Its layers add nothing, and a token's output row is the embedding of the token before it."""
    folder = shutil.copytree(tiny().folder, tmp_path_factory.mktemp("reciter") / "model")
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    embedding = torch.nn.functional.normalize(tensors["model.embed_tokens.weight"])
    tensors = {name: torch.zeros_like(tensor) for name, tensor in tensors.items()}
    tensors |= {"model.embed_tokens.weight": embedding, "model.norm.weight": torch.ones(embedding.shape[1])}
    for prompt, tokens in RECITALS.items():
        for token, following in pairwise(spell(prompt) + tokens):
            tensors["lm_head.weight"][following] += embedding[token]
    save_file(tensors, folder / "model.safetensors")
    with plait.Engine(folder, dtype="float32", max_total_tokens=512) as engine:
        yield engine


@pytest.fixture
def recite(reciter):
    def run(prompt, **params):
        """The text after each token of a stream, and the finish reason. An unstreamed call must end the same."""
        params = {"temperature": 0, "max_new_tokens": len(RECITALS[prompt]), **params}
        whole = reciter.generate(prompt, params, return_logprob=True)
        chunks, info = list(reciter.generate(prompt, params, stream=True)), whole["meta_info"]
        assert whole["output_ids"] == chunks[-1]["output_ids"] == RECITALS[prompt][: len(chunks)]
        assert info["completion_tokens"] == len(info["output_token_logprobs"]) == len(chunks)
        assert (whole["text"], info["finish_reason"]) == (chunks[-1]["text"], meta(chunks, "finish_reason")[-1])
        return [chunk["text"] for chunk in chunks], info["finish_reason"]

    return run


def stopped(matched):
    return {"type": "stop", "matched": matched}


def cut(length):
    return {"type": "length", "length": length}


def test_a_character_of_several_tokens_arrives_whole_and_a_broken_tail_is_flushed(recite):
    assert recite("1", max_new_tokens=10) == (["a"] * 3 + ["a中"] * 4 + ["a中🙂"] * 2 + ["a中🙂\ufffd"], cut(10))
    assert recite("1", stop="🙂") == (["a"] * 3 + ["a中"] * 5, stopped("🙂"))


@pytest.mark.parametrize("stop", [{"stop": "DEFGHIJ"}, {"stop": ["XY", "DEFGHIJ"]}, {"stop_regex": "D[E-I]+J"}])
def test_no_piece_of_a_stop_is_streamed(recite, stop):
    assert recite("@", **stop) == (["A", "AB"] + ["ABC"] * 8, stopped("DEFGHIJ"))


def test_held_text_is_released_when_the_match_fails_or_the_output_ends(recite):
    assert recite("@", stop="BCX", max_new_tokens=5) == (["A", "A", "A", "ABCD", "ABCDE"], cut(5))
    assert recite("@", stop="BCD", max_new_tokens=3) == (["A", "A", "ABC"], cut(3))
    assert recite("3", stop="def") == (["c", "c", "c", "cde"], stopped(EOS))


@pytest.mark.parametrize("stop", [["a", "is"], ["is", "a"]])
def test_of_two_stops_in_one_token_the_first_to_complete_wins(recite, stop):
    assert recite("2", stop=stop) == (["", "it", "it "], stopped("is"))
    assert recite("2", stop=stop, no_stop_trim=True) == (["", "it", "it is"], stopped("is"))


def test_a_step_of_several_tokens_is_cut_at_the_stop(reciter):
    tokens = spell("It is a")
    request = Request(key=0, prompt=[5], params=SamplingParams(), max_tokens=7, logprobs=LogprobOptions())
    reply = Reply(request, "r", reciter._frontend.intake.tokenizer, StopFinder(["a", "is"], [], False))
    text, _ = reply.update(Output(0, tokens, [Logprob(token, 0.0, [], []) for token in tokens], [], 0, 0, "length"))
    assert (text, reply.tokens, reply.finish) == ("It ", tokens[:5], "stop")
    assert [entry.token for entry in reply.logprobs] == tokens[:5]


def test_a_stop_that_the_last_token_completes_is_the_reason(recite):
    assert recite("@", stop="B", max_new_tokens=2) == (["A", "A"], stopped("B"))


def test_the_prompt_is_not_searched_for_stops(recite):
    assert recite("@", stop=["@", "@A"], max_new_tokens=2) == (["A", "AB"], cut(2))


def test_a_stop_token_is_counted_but_not_shown(recite):
    [stop] = spell("B")
    assert recite("@", stop_token_ids=[stop], ignore_eos=True) == (["A", "A"], stopped(stop))
    assert recite("@", stop_token_ids=[stop], no_stop_trim=True) == (["A", "AB"], stopped(stop))


def test_stop_strings_spare_the_first_min_new_tokens(recite):
    assert recite("@", stop=["A", "B", "C"], min_new_tokens=2) == (["A", "AB", "AB"], stopped("C"))


def test_a_stop_string_may_be_a_special_token(recite):
    assert recite("4", stop="<|turn|>") == (["k", "k"], stopped(TURN))
    assert recite("4", stop="<|turn|>", skip_special_tokens=False) == (["k", "k"], stopped("<|turn|>"))


def test_special_tokens_are_shown_on_request(recite):
    assert recite("4") == recite("4", no_stop_trim=True) == (["k"] * 3, stopped(EOS))
    assert recite("4", skip_special_tokens=False)[0][-1] == "k<|turn|>"
    assert recite("4", skip_special_tokens=False, no_stop_trim=True)[0][-1] == "k<|turn|></s>"


def test_the_end_tokens_of_every_file_stop_output_and_wait_for_min_new_tokens(tiny, tmp_path):
    folder = shutil.copytree(tiny().folder, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"eos_token_id": [0, 106]}')
    with plait.Engine(folder, max_total_tokens=512, json_model_override_args={"eos_token_id": 50}) as engine:
        for end in (0, 106, 50, EOS):  # the last is only the tokenizer's
            params = {"temperature": 0, "max_new_tokens": 4, "logit_bias": {end: 200, 5: 100}}
            results = engine.generate(["?"] * 3, [params, params | {"min_tokens": 2}, params | {"ignore_eos": True}])
            assert [result["output_ids"] for result in results] == [[end], [5, 5, end], [end] * 4]
            assert meta(results, "finish_reason") == [stopped(end), stopped(end), cut(4)]
