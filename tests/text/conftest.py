import json

import pytest
import transformers
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models, pre_tokenizers

from plait.config.source import ModelSource
from tests.support.checkpoints import byte_tokenizer
from tests.support.tokenizers import tokenizer_from


@pytest.fixture(scope="session")
def load(tmp_path_factory):
    """Saves one of transformers' tokenizers, with these settings added, and loads it as plait does."""

    def run(published, **settings):
        folder = tmp_path_factory.mktemp("tokenizer")
        published.save_pretrained(folder)
        path = folder / "tokenizer_config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | settings))
        return tokenizer_from(ModelSource(str(folder), folder, on_hub=False), context_length=1024)

    return run


@pytest.fixture(scope="session")
def byte_level(load):
    """Of the kind that Llama 3 and Qwen have."""
    return load(byte_tokenizer())


@pytest.fixture(scope="session")
def pieces(load):
    """Of the kind that Llama 2 and Mistral have: words carry their space, and the rest falls back to bytes."""
    words = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", "a", "b", "▁a", "▁b", "\ufffd"]
    vocabulary = {word: index for index, word in enumerate(words)}
    backend = Backend(models.BPE(vocabulary, [("▁", "a"), ("▁", "b")], byte_fallback=True))
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.decoder = decoders.Sequence(steps)
    published = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    return load(published, add_bos_token=True)
