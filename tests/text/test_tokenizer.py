import pytest
import transformers
from tokenizers import processors

from plait import ConfigError, RequestError
from plait.config.source import ModelSource, find_model
from tests.support.checkpoints import BOS, SMOL, byte_tokenizer
from tests.support.tokenizers import tokenizer_from


def test_raw_text_gets_one_bos(byte_level):
    expected = byte_tokenizer().encode("Hi")
    assert byte_level.encode_raw("Hi") == byte_level.encode_raw("<s>Hi") == expected
    assert expected.count(BOS) == 1


def test_a_bos_that_only_the_settings_ask_for_is_added_once(pieces):
    assert [pieces.encode_raw(text).count(pieces.published.bos_token_id) for text in ("a", "<s>a")] == [1, 1]


def test_a_model_that_wants_no_bos_gets_none(load):
    published = byte_tokenizer()
    published.backend_tokenizer.post_processor = processors.ByteLevel()
    assert load(published).encode_raw("Hi") == published.encode("Hi", add_special_tokens=False)


@pytest.mark.parametrize(("end", "encoding"), [("\r\n", "utf-8-sig"), ("\r", "utf-8"), ("\n", "utf-16")])
def test_a_list_of_merges_as_people_save_it(tmp_path, end, encoding):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2"}')
    (tmp_path / "vocab.json").write_text('{"Ã": 0, "©": 1, "Ã©": 2, "a": 3}', encoding)
    (tmp_path / "merges.txt").write_text("#version: 0.2\nÃ ©\n \n\n", encoding, newline=end)
    assert tokenizer_from(ModelSource("saved", tmp_path, on_hub=False), 9).encode("aé") == [3, 2]


def test_an_empty_vocabulary_is_refused(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    (tmp_path / "vocab.txt").touch()
    with pytest.raises(ConfigError, match="tokenizer of saved cannot be loaded"):
        tokenizer_from(ModelSource("saved", tmp_path, on_hub=False), 9)


def test_a_huge_text_is_refused_from_its_beginning(byte_level, monkeypatch):
    lengths, encode = [], byte_level._encode
    monkeypatch.setattr(byte_level, "_encode", lambda text, *rest: lengths.append(len(text)) or encode(text, *rest))
    with pytest.raises(RequestError, match=r"maximum context length is 1024 tokens.* 50000000 characters"):
        byte_level.encode_raw("word " * 10_000_000)
    assert sum(lengths) < 20_000


def test_a_long_text_of_few_tokens_is_taken(load):
    published = byte_tokenizer()
    published.add_tokens(["=" * 100])
    assert load(published).encode("=" * 100_000) == [len(published) - 1] * 1000


def test_a_token_that_is_part_of_a_character_has_its_own_bytes(byte_level, pieces):
    for tokenizer in (byte_level, pieces):
        assert [tokenizer.token_bytes(token) for token in tokenizer.encode("aé")[1:]] == [b"\xc3", b"\xa9"]
    assert [pieces.token_text(token) for token in pieces.encode("ab")] == [" a", "b"]


def test_transformers_chooses_the_class_by_the_models_own_name(tiny, monkeypatch):
    seen, load = [], transformers.AutoTokenizer.from_pretrained
    monkeypatch.setattr(
        transformers.AutoTokenizer, "from_pretrained", lambda *a, **k: seen.append(k["config"]) or load(*a, **k)
    )
    tokenizer_from(ModelSource("someone/model", tiny().folder, on_hub=False), 1024)
    assert [(config.name_or_path, config.model_type) for config in seen] == [("someone/model", "llama")]


@pytest.mark.hub
def test_a_published_tokenizer_encodes_and_decodes_as_in_transformers():
    tokenizer, published = tokenizer_from(find_model(SMOL), 8192), transformers.AutoTokenizer.from_pretrained(SMOL)
    text = "Il était 12345 fois ,\n\n    从前有座山 🙂<|im_end|>"
    assert tokenizer.encode_raw(text) == published.encode(text)
    assert b"".join(map(tokenizer.token_bytes, published.encode(text))).decode() == text
