"""What each format of the weights or the cache costs in perplexity, on prose and on code that come with Python.

    python benchmarks/perplexity.py HuggingFaceTB/SmolLM2-135M-Instruct --formats float32 int8

These texts change between Python's versions, so compare figures from one version only, or give --file.
"""

import argparse
import inspect
import math
import platform
import statistics
import textwrap
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any
from unittest.mock import patch

from torch import Tensor
from transformers import AutoTokenizer

import plait
from plait.config.formats import Format
from plait.ops.reference import REFERENCE
from plait.ops.reference.quantized import dequantize, quantize
from plait.ops.types import Norm, Quantized

FORMATS = {
    "float32": {"dtype": "float32"},
    "bf16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int4": {"quantization": "int4"},
    "fp8": {"quantization": "fp8"},
    "fp8-inputs": {"quantization": "fp8"},  # on a CPU, with inputs rounded as a GPU rounds those of many rows
    "fp8-cache": {"kv_cache_dtype": "fp8"},
}


def with_fp8_inputs(
    x: Tensor, weight: Any, bias: Tensor | None = None, norm: Norm | None = None, **more: Any
) -> Tensor:
    if isinstance(weight, Quantized):
        x, norm = dequantize(quantize(REFERENCE.norm(x, norm) if norm else x, Format("fp8"))).to(x.dtype), None
    return REFERENCE.linear(x, weight, bias, norm=norm, **more)


def start(model: str, device: str, form: str) -> plait.Engine:
    simulated = patch("plait.runner.load.ops_for", lambda device: replace(REFERENCE, linear=with_fp8_inputs))
    with simulated if form == "fp8-inputs" else nullcontext():
        return plait.Engine(model_path=model, device=device, **FORMATS[form])


def perplexity(engine: plait.Engine, ids: list[int]) -> float:
    params = {"max_new_tokens": 0}
    result = engine.generate(input_ids=ids, sampling_params=params, return_logprob=True, logprob_start_len=0)
    scores = result["meta_info"]["input_token_logprobs"][1:]  # nothing predicts the first token
    assert len(scores) == len(ids) - 1
    return math.exp(-statistics.fmean(logprob for logprob, _, _ in scores))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="+")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS), help="the first is the base")
    parser.add_argument("--file", type=Path, help="UTF-8 text to score instead")
    parser.add_argument("--tokens", type=int, default=2048, help="how many of each text to score, in one context")
    parser.add_argument("--device", default="cpu")
    given = parser.parse_args()
    # The reference's hard line breaks would be scored too, and they are no part of the language.
    prose = "\n\n".join(" ".join(part.split()) for part in (topics["objects"] + topics["execmodel"]).split("\n\n"))
    texts = {"prose": prose, "code": inspect.getsource(textwrap)}
    if given.file:
        texts = {given.file.name: given.file.read_text(encoding="utf-8")}
    print(f"Perplexity on {given.tokens:,} tokens of each text, with Python {platform.python_version()}.\n")
    print(f"| model | format | {' | '.join(texts)} |\n|---|---|{'--:|' * len(texts)}")
    for model in given.models:
        encoded = AutoTokenizer.from_pretrained(model)(list(texts.values()), verbose=False)["input_ids"]
        if not 0 < given.tokens <= (most := min(map(len, encoded)) - 1):
            parser.error(f"--tokens must be at least 1, and the shortest text has only {most} to score")
        base: list[float] = []
        for form in given.formats:
            with start(model, given.device, form) as engine:
                values = [perplexity(engine, ids[: given.tokens + 1]) for ids in encoded]
            base = base or values
            cells = [f"{value:.3f} ({value / first - 1:+.1%})" for value, first in zip(values, base, strict=True)]
            print(f"| {Path(model).name} | {form} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
