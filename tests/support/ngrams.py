"""LongCat's n-gram embedding, token by token in Python's integers, in front of transformers' LongCat-Flash."""

import json

import torch
from safetensors.torch import load_file, save_file

NAME = "model.ngram_embeddings"
SETTINGS = {"ngram_vocab_size_ratio": 1.5, "emb_neighbor_num": 4, "emb_split_num": 2}


def plain_rows(ids, vocabulary, heights, each, eos):
    """For each token, its row in each table."""
    rows, context = [], []
    for token in ids:
        context = [token, *context]
        orders = (context[: 2 + table // each] for table in range(len(heights)))
        numbers = (sum(earlier * vocabulary**back for back, earlier in enumerate(gram)) for gram in orders)
        rows.append([number % height for number, height in zip(numbers, heights, strict=True)])
        context = [] if token == eos else context[:8]
    return rows


class PlainNgrams(torch.nn.Module):
    def __init__(self, words, tensors, config):
        super().__init__()
        count = config["emb_split_num"] * (config["emb_neighbor_num"] - 1)
        self.words, self.each, self.eos = words, config["emb_split_num"], config["eos_token_id"]
        self.tables, self.projections = (
            [tensors[f"{NAME}.{part}.{table}.weight"] for table in range(count)] for part in ("embedders", "post_projs")
        )

    def forward(self, ids):
        rows = plain_rows(ids[0].tolist(), self.words.num_embeddings, list(map(len, self.tables)), self.each, self.eos)
        parts = zip(self.tables, self.projections, torch.tensor(rows).T, strict=True)
        return (self.words(ids) + sum(table[own] @ up.T for table, up, own in parts)) / (len(self.tables) + 1)


def with_ngrams(model, folder):
    """Adds tables to a saved model. The id 7 is its EOS, which `narrowed` requests often write."""
    config = json.loads((folder / "config.json").read_text()) | SETTINGS | {"eos_token_id": 7}
    (folder / "config.json").write_text(json.dumps(config | {"architectures": ["LongcatFlashNgramForCausalLM"]}))
    tensors = load_file(folder / "model.safetensors")
    for table in range(6):
        tensors[f"{NAME}.embedders.{table}.weight"] = torch.randn(451 + 2 * table, 12)
        tensors[f"{NAME}.post_projs.{table}.weight"] = torch.randn(72, 12) * 0.3
    save_file(tensors, folder / "model.safetensors")
    model.model.embed_tokens = PlainNgrams(model.model.embed_tokens, tensors, config)
    return model
