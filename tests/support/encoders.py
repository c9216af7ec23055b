"""Tiny random encoders, written by transformers, with a tokenizer that marks the two texts of a pair."""

import json
import random
import string

import torch
import transformers

from tests.support.checkpoints import unsettled

WORDS = ["[CLS]", "[PAD]", "[SEP]", "[UNK]", "[MASK]", *string.ascii_lowercase]
_SHAPE = {"vocab_size": len(WORDS), "hidden_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}
_SHAPE |= {"max_position_embeddings": 66, "pad_token_id": 1, "initializer_range": 0.2}


def text_of(words, seed=0):
    return " ".join(random.Random(seed).choices(string.ascii_lowercase, k=words))


def write_encoder(folder, architecture, **changes):
    torch.manual_seed(0)
    kind = getattr(transformers, architecture)
    inner = "hidden_dim" if "Distil" in architecture else "intermediate_size"
    model = unsettled(kind(kind.config_class(**{**_SHAPE, inner: 56, **changes}))).eval()
    model.save_pretrained(folder)
    inputs = ["input_ids", "attention_mask", *(["token_type_ids"] if architecture.startswith("Bert") else [])]
    tokenizer = transformers.BertTokenizer({word: index for index, word in enumerate(WORDS)}, model_input_names=inputs)
    tokenizer.save_pretrained(folder)
    return model.requires_grad_(False), tokenizer


def write_modules(folder, pooling, *more):
    """In the older of sentence-transformers' two forms."""
    names = ["Transformer", "Pooling", *more]
    modules = [
        {"idx": index, "name": str(index), "path": f"{index}_{name}" if index else ""}
        | {"type": f"sentence_transformers.models.{name}"}
        for index, name in enumerate(names)
    ]
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "1_Pooling").mkdir(exist_ok=True)
    (folder / "1_Pooling" / "config.json").write_text(json.dumps({"word_embedding_dimension": 48, **pooling}))
    return folder


def vectors(results):
    return torch.tensor([result["embedding"] for result in results])


def assert_same(actual, expected, atol=1e-4):
    torch.testing.assert_close(torch.as_tensor(actual).float(), torch.as_tensor(expected).cpu(), atol=atol, rtol=0)
