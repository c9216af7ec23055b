"""What HTTP and grammars cost: the offline workload through `Engine`, and then from 256 streaming clients.

    python benchmarks/serving.py --preset llama-3.2-1b

Weights are random. The tokenizer is a byte-level BPE of the model's vocabulary size, trained here on Python sources.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers

from plait.bench.client import Target
from plait.bench.load import measure_load, warm_up
from plait.bench.run import preset_folder, run_benchmark
from plait.bench.workloads import offline

WORDS = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
END = "<|end|>"


def records(text: dict[str, Any]) -> dict[str, Any]:
    """More of them than any reply has room for, so that each request makes as many tokens as without a schema."""
    fields = {
        "name": text,
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "role": {"enum": ["admin", "editor", "viewer"]},
        "active": {"type": "boolean"},
        "tags": {"type": "array", "items": text, "maxItems": 3},
    }
    record = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    schema = {"type": "array", "items": record, "minItems": 200}
    return {"response_format": {"type": "json_schema", "json_schema": {"name": "people", "schema": schema}}}


# A random model stays in a free string for hundreds of tokens, and runs a bounded one right up to its bound, where
# masks are dearest. Without strings it writes nothing but structure.
CASES = {
    "plain": {},
    "schema, free strings": records({"type": "string"}),
    "schema, no strings": records({"enum": ["Ada", "Alan", "Grace", "Edsger", "Barbara"]}),
    "schema, bounded strings": records({"type": "string", "maxLength": 40}),
}


def write_model(preset: str, folder: Path) -> None:
    with preset_folder(preset) as given:
        config = json.loads(Path(given, "config.json").read_text())
    tokenizer = Tokenizer(models.BPE())
    split = [pre_tokenizers.Split(Regex(WORDS), "isolated"), pre_tokenizers.ByteLevel(False, use_regex=False)]
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence(split), decoders.ByteLevel()
    roots = [Path(find_spec(name).origin).parent for name in ("torch", "transformers", "numpy", "os")]
    paths = [path for root in roots for path in sorted(root.glob("*.py" if root == roots[-1] else "**/*.py"))]
    size, alphabet = config["vocab_size"], pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=size, special_tokens=[END], initial_alphabet=alphabet, show_progress=False)
    tokenizer.train_from_iterator((path.read_text(errors="ignore") for path in paths), trainer)
    assert tokenizer.get_vocab_size() == size, "the sources were too few for this vocabulary"
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text(json.dumps(config | {"eos_token_id": 0, "transformers_version": "5.0.0"}))


@contextmanager
def server(folder: Path) -> Iterator[str]:
    command = [sys.executable, "-m", "plait", "serve", str(folder), "--load-format=dummy", "--port=0"]
    with subprocess.Popen([*command, "--log-level=warning"], stdout=subprocess.PIPE, text=True) as process:
        try:
            yield next(url[0] for line in process.stdout if (url := re.search(r"http://\S+", line)))
        finally:
            process.terminate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--preset", default="llama-3.2-1b")
    parser.add_argument("--requests", type=int, default=256)
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    with TemporaryDirectory() as name:
        write_model(arguments.preset, folder := Path(name))
        options = {"model_path": name, "load_format": "dummy"}
        report = run_benchmark(options, ["offline"], arguments.repeats, arguments.requests)
        engine = report.measurements[0].tokens_per_second
        print(f"{report.hardware.name}\n{'Engine':<24}{engine:>9,.0f} tokens/s", flush=True)
        with server(folder) as url:
            target, workload, points = warm_up(Target(url)), offline(arguments.requests), {case: [] for case in CASES}
            for case in [*CASES] * (1 + arguments.repeats):  # interleaved
                points[case].append(point := measure_load(replace(target, extra_body=CASES[case]), workload))
                assert point.output_tokens == workload.tokens, point
                print(f"{case}: {point.tokens_per_second:,.0f}", file=sys.stderr)
    for case, runs in points.items():
        rates = [point.tokens_per_second for point in runs[1:]]  # the first round only warms up
        rate, gaps = statistics.median(rates), runs[-1].inter_token_ms
        print(
            f"{case:<24}{rate:>9,.0f} tokens/s ({min(rates):,.0f} to {max(rates):,.0f}), {rate / engine:.1%}; "
            f"ms between tokens: {gaps['p50']:.1f} median, {gaps['p99']:.1f} p99"
        )


if __name__ == "__main__":
    main()
