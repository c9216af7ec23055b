"""Texts/s from text to vectors or scores: plait beside sentence-transformers, taking turns in one process.

    python benchmarks/embeddings.py sentence-transformers/all-MiniLM-L12-v2 cross-encoder/ms-marco-MiniLM-L6-v2
    python benchmarks/embeddings.py minilm-l12 bert-large --dtype float32 bfloat16 --batch-sizes 32 128 512

A model is a hub id, a folder, or a shape below with random weights. Both sides run it in the same type.
"""

import argparse
import random
import statistics
import time
from collections.abc import Callable
from functools import partial
from itertools import islice, product
from string import ascii_lowercase
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

import plait

SHAPES = {"minilm-l12": (12, 384, 12), "bert-large": (24, 1024, 16)}  # layers, width, heads
FEWEST_WORDS, MOST_WORDS = 4, 300


def write_random(shape: str, folder: str) -> str:
    layers, width, heads = SHAPES[shape]
    words = [
        "[PAD]",
        "[UNK]",
        "[CLS]",
        "[SEP]",
        "[MASK]",
        *map("".join, islice(product(ascii_lowercase, repeat=4), 30517)),
    ]
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "num_attention_heads": heads}
    transformers.BertModel(transformers.BertConfig(**sizes, intermediate_size=4 * width)).save_pretrained(folder)
    transformers.BertTokenizer({word: index for index, word in enumerate(words)}).save_pretrained(folder)
    SentenceTransformer(folder, device="cpu").save(f"{folder}/pooled", create_model_card=False)  # by the mean
    return f"{folder}/pooled"


def mixed_texts(vocabulary: dict[str, int], count: int) -> list[str]:
    """Of the tokenizer's whole words. The logarithms of their lengths are spread evenly."""
    draw, words = random.Random(0), sorted(word for word in vocabulary if word.isascii() and word.isalpha())
    lengths = (round(FEWEST_WORDS * (MOST_WORDS / FEWEST_WORDS) ** draw.random()) for _ in range(count))
    return [" ".join(draw.choices(words, k=length)) for length in lengths]


def compare(name: str, model: str, dtype: str, given: argparse.Namespace) -> None:
    crosses = plait.ModelSpec.from_pretrained(model).task == "classify"
    peer = (CrossEncoder if crosses else SentenceTransformer)(model, model_kwargs={"dtype": getattr(torch, dtype)})
    query, *texts = mixed_texts(peer.tokenizer.get_vocab(), 1 + given.texts)
    query = " ".join(query.split()[:10])

    def ours(texts: list[str]) -> list[Any]:
        if crosses:
            return [entry["score"] for entry in sorted(engine.rerank(query, texts), key=lambda entry: entry["index"])]
        return [result["embedding"] for result in engine.encode(texts)]

    def theirs(texts: list[str], batch_size: int) -> Any:
        if crosses:
            return peer.predict([(query, text) for text in texts], batch_size=batch_size)
        return peer.encode(texts, batch_size=batch_size)

    runs: dict[str, Callable[[list[str]], Any]] = {"plait": ours}
    runs |= {f"batches of {size}": partial(theirs, batch_size=size) for size in given.batch_sizes}
    seconds: dict[str, list[float]] = {side: [] for side in runs}
    results = {}
    with plait.Engine(model, dtype=dtype) as engine:
        for run in runs.values():
            run(texts if torch.cuda.is_available() else texts[:64])
        for _, (side, run) in product(range(given.repeats), runs.items()):
            started = time.perf_counter()
            results[side] = run(texts)
            seconds[side].append(time.perf_counter() - started)
    first, *others = (np.asarray(result, np.float32) for result in results.values())
    print(f"{name} in {dtype} on {peer.device}: results differ by {np.abs(first - others[0]).max():.1e} at most")
    for side, times in seconds.items():
        rates = [len(texts) / time for time in times]
        print(
            f"  {side:<16}{statistics.median(rates):>10,.1f} texts/s ({min(rates):,.1f} to {max(rates):,.1f})",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--dtype", nargs="+", default=["float32"])
    parser.add_argument("--batch-sizes", type=int, nargs="+", default=[32], help="For sentence-transformers.")
    parser.add_argument("--texts", type=int, default=2000)
    parser.add_argument("--repeats", type=int, default=3)
    given = parser.parse_args()
    transformers.logging.disable_progress_bar()
    for name in given.models:
        with TemporaryDirectory() as folder:
            model = write_random(name, folder) if name in SHAPES else name
            for dtype in given.dtype:
                compare(name, model, dtype, given)


if __name__ == "__main__":
    main()
