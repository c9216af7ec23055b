"""Streamed text against what transformers decodes from the same ids."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from plait.text.detokenizer import Detokenizer
from tests.support.checkpoints import BOS, TURN, byte_tokenizer
from tests.support.fuzzing import fuzzed, words


def deltas(tokenizer, ids, prompt=(), step=1, skip_special=True):
    """The text of each step, and last that of the flush."""
    detokenizer = Detokenizer(tokenizer, prompt, skip_special)
    return [detokenizer.push(ids[start : start + step]) for start in range(0, len(ids), step)] + [detokenizer.flush()]


@pytest.fixture(params=["byte_level", "pieces"])
def tokenizer(request):
    return request.getfixturevalue(request.param)


def test_bytes_wait_until_their_character_is_whole(tokenizer):
    assert deltas(tokenizer, tokenizer.encode("a中🙂")) == ["a", "", "", "中", "", "", "", "🙂", ""]


def test_a_broken_tail_is_flushed_as_one_replacement_character(tokenizer):
    assert deltas(tokenizer, tokenizer.encode("a中文")[:-1]) == ["a", "", "", "中", "", "", "\ufffd"]


@pytest.mark.parametrize("step", [1, 2, 3, 100])
def test_deltas_join_to_the_text_however_the_tokens_arrive(tokenizer, step):
    text = "a  b\n é 中文\ufffd 👩\u200d🎨 a"
    assert "".join(deltas(tokenizer, tokenizer.encode(text), step=step)) == text


@fuzzed(100)
@given(st.lists(st.integers(0, 299), max_size=30), st.integers(1, 5), st.booleans())
def test_any_ids_decode_as_transformers_decodes_them(byte_level, ids, step, skip_special):
    expected = byte_tokenizer().decode(ids, skip_special_tokens=skip_special)
    assert "".join(deltas(byte_level, ids, step=step, skip_special=skip_special)) == expected


@fuzzed(100)
@given(st.lists(words | st.sampled_from(["<s>", "</s>", " a"])), st.integers(1, 5), st.booleans())
def test_any_text_in_pieces_decodes_as_the_backend_decodes_it(pieces, texts, step, skip_special):
    ids = pieces.encode("".join(texts))
    expected = pieces.backend.decode(ids, skip_special_tokens=skip_special)
    assert "".join(deltas(pieces, ids, step=step, skip_special=skip_special)) == expected


def test_a_long_run_of_tokens_that_all_end_inside_a_character_stays_whole(load):
    published = byte_tokenizer()
    published.add_tokens(["¸Ńä"])  # the last two bytes of 中, and its first
    tokenizer = load(published)
    first, *rest = tokenizer.encode("中")
    ids = [first, *[len(published) - 1] * 50, *rest]
    assert "".join(deltas(tokenizer, ids)) == published.decode(ids) == "中" * 51


@pytest.mark.parametrize("prompt", ["a", "中文", "a</s></s></s></s></s>"])
def test_the_first_word_keeps_the_space_that_parts_it_from_the_prompt(pieces, prompt):
    assert "".join(deltas(pieces, pieces.encode("b a"), pieces.encode_raw(prompt))) == " b a"


def test_the_first_word_of_a_text_has_no_space(pieces):
    assert "".join(deltas(pieces, pieces.encode("b a"), pieces.encode_raw(""))) == "b a"


def test_special_tokens_show_only_on_request(byte_level):
    ids = [BOS, *byte_level.encode("a"), TURN]
    assert "".join(deltas(byte_level, ids)) == "a"
    assert "".join(deltas(byte_level, ids, skip_special=False)) == "<s>a<|turn|>"
