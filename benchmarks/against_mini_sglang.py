"""plait beside mini-sglang on one Hopper GPU: the workloads of `plait bench`, each engine in a process of its own.

    python benchmarks/against_mini_sglang.py qwen3-0.6b llama-3.2-1b llama-3.1-8b --json speed.json
    python benchmarks/against_mini_sglang.py --json speed.json --plot docs/speed.png

The first needs mini-sglang 0.1.0 and FlashInfer 0.6.4 installed. The second draws saved figures, and needs no GPU.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from math import isnan, nan
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

from plait.bench.workloads import USUAL, Workload, named_workload

PEER = "mini-sglang"
PRESETS = {"qwen3-0.6b": "Qwen3-0.6B", "llama-3.2-1b": "Llama-3.2-1B", "llama-3.1-8b": "Llama-3.1-8B"}
TITLES = {
    "decode": "One request, output tokens/s",
    "offline": "Offline, 256 requests, output tokens/s",
    "prefill": "Prefill, prompt tokens/s",
}

Row = dict[str, Any]  # what one engine did on one preset and workload


def with_plait(preset: str, names: list[str], repeats: int) -> list[Row]:
    from plait.bench.run import preset_folder, run_benchmark

    with preset_folder(preset) as folder:
        report = run_benchmark({"model_path": folder, "load_format": "dummy"}, names, repeats, None)
    hardware = asdict(report.hardware)
    return [record("plait", preset, **asdict(each), hardware=hardware) for each in report.measurements]


def with_peer(preset: str, names: list[str], repeats: int) -> list[Row]:
    llm, rows = start_peer(preset), []
    for name in names:
        load = named_workload(name, None)
        seconds = [time_peer(llm, load, repeat) for repeat in range(1 + repeats)][1:]
        rate = load.tokens / statistics.median(seconds)
        rows.append(record(PEER, preset, workload=name, tokens_per_second=rate, seconds=seconds))
    llm.shutdown()
    return rows


def start_peer(preset: str) -> Any:
    """With the settings of its own offline benchmark, and its faster kernel wherever there is a choice."""
    os.environ.setdefault("MINISGL_FLASHINFER_USE_TENSOR_CORES", "1")
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    import torch
    from minisgl.llm import LLM

    from plait.bench.run import preset_folder

    tokenizer = SimpleNamespace(eos_token_id=None, decode=lambda ids: "")  # plait makes no text here either
    with preset_folder(preset) as folder, patch("minisgl.scheduler.scheduler.load_tokenizer", lambda path: tokenizer):
        file = Path(folder, "config.json")
        config = json.loads(file.read_text())
        model_type = config["architectures"][0].removesuffix("ForCausalLM").lower()
        file.write_text(json.dumps({**config, "model_type": model_type}))
        llm = LLM(
            folder,
            use_dummy_weight=True,
            attention_backend="fi",
            max_seq_len_override=8192,  # its benchmark's 4,096 would drop the prompts of `prefill`
            max_extend_tokens=16384,
            cuda_graph_max_bs=256,
            page_size=256,
        )
    # On Hopper it would prefill with sgl-kernel's FA3. FlashInfer's stands in, where `fi` alone takes the slower FA2.
    llm.engine.attn_backend.prefill_wrapper._backend = "fa3"
    # The numbers decide the power drawn, and so the clock: give it weights like plait's, not of deviation 1.
    for weight in llm.engine.model.state_dict().values():
        weight.fill_(1) if weight.ndim == 1 else weight.normal_(0, 0.02)
    torch.cuda.synchronize()
    return llm


def time_peer(llm: Any, load: Workload, repeat: int) -> float:
    from minisgl.core import SamplingParams

    (turn,) = load.fresh_turns(repeat, llm.engine.sampler.vocab_size)
    # It has no flush. Like plait, it should neither reuse an earlier run's pages nor pay to evict them.
    cache = llm.cache_manager.prefix_cache
    llm.cache_manager._free(cache.evict(cache.size_info.evictable_size))
    started = time.perf_counter()
    params = [SamplingParams(temperature=load.temperature, ignore_eos=True, max_tokens=count) for count in turn.outputs]
    outputs = [result["token_ids"] for result in llm.generate(turn.texts, params)]
    seconds = time.perf_counter() - started
    assert [len(output) for output in outputs] == turn.outputs
    assert not load.temperature or len({output[-1] for output in outputs}) > 1, "its logits are not numbers"
    return seconds


def record(engine: str, preset: str, **figures: Any) -> Row:
    seconds = " ".join(f"{each:.3f}" for each in figures["seconds"])
    print(f"{preset} {figures['workload']}, {engine}: {figures['tokens_per_second']:,.1f} ({seconds} s)", flush=True)
    return {"engine": engine, "preset": preset, **figures}


def compare(rows: list[Row], preset: str, workload: str) -> tuple[float, float, float]:
    """plait's rate, the peer's and the limit; NaN where there is none."""
    found = {row["engine"]: row for row in rows if (row["preset"], row["workload"]) == (preset, workload)}
    ours, theirs = found.get("plait", {}), found.get(PEER, {})
    return ours.get("tokens_per_second", nan), theirs.get("tokens_per_second", nan), ours.get("limit", nan)


def distinct(rows: list[Row], key: str) -> list[str]:
    return list(dict.fromkeys(row[key] for row in rows))


def print_table(rows: list[Row]) -> None:
    print(f"{'workload':<10}{'preset':<14}{'plait':>12}{PEER:>12}{'ratio':>12}{'limit':>12}")
    for workload in distinct(rows, "workload"):
        for preset in distinct(rows, "preset"):
            ours, theirs, limit = compare(rows, preset, workload)
            cells = (f"{ours:,.1f}", f"{theirs:,.1f}", f"{ours / theirs:.2f}", f"{limit:,.1f}")
            print(f"{workload:<10}{preset:<14}" + "".join(f"{cell.replace('nan', '-'):>12}" for cell in cells))


def plot(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    def short(rate: float) -> str:
        if isnan(rate):
            return ""
        return f"{rate:,.0f}" if rate < 10_000 else f"{rate / 1000:.{int(rate < 100_000)}f}k"

    presets, workloads = distinct(rows, "preset"), distinct(rows, "workload")
    places = range(len(presets))
    figure = Figure(figsize=(11, 3.2), dpi=150, layout="constrained")
    grid = figure.subplots(1, len(workloads), squeeze=False, gridspec_kw={"wspace": 0.08})
    for workload, chart in zip(workloads, grid.flat, strict=True):
        ours, theirs, limits = zip(*(compare(rows, preset, workload) for preset in presets), strict=True)
        lefts, rights = [place - 0.4 for place in places], [place + 0.4 for place in places]
        marks = [chart.hlines(limits, lefts, rights, "0.45", "--", label="hardware limit", linewidth=1)]
        for rates, shift, shade, name in ((theirs, 0.2, "#aeb7c2", f"{PEER} 0.1.0"), (ours, -0.2, "#1d4f91", "plait")):
            marks.insert(0, chart.bar([place + shift for place in places], rates, 0.38, color=shade, label=name))
            for place, rate, limit in zip(places, rates, limits, strict=True):
                # A label goes over the limit's line where there is no room under it.
                top = limit if limit - rate < 0.08 * max(*limits, rate) else rate
                where = {"xytext": (0, 2), "textcoords": "offset points", "ha": "center", "va": "bottom"}
                chart.annotate(short(rate), (place + shift, top), fontsize=9, **where)
        chart.set_title(TITLES[workload], fontsize=10, fontweight="bold")
        chart.set_xticks(places, [PRESETS[preset] for preset in presets], fontsize=9)
        chart.set(yticks=[], xlim=(-0.55, len(presets) - 0.45), ylim=(0, 1.03 * chart.get_ylim()[1]))
        chart.tick_params(length=0)
        chart.spines[["top", "left", "right"]].set_visible(False)
    figure.legend(handles=marks, loc="outside lower center", ncols=3, frameon=False)
    figure.savefig(path)


def main() -> None:
    engines = {"plait": with_plait, PEER: with_peer}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("presets", nargs="*", help=f"of {', '.join(PRESETS)}; with none, --json is read")
    parser.add_argument("--only", choices=engines)
    parser.add_argument("--workload", action="append", choices=USUAL)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--json", type=Path)
    parser.add_argument("--plot", type=Path)
    arguments = parser.parse_args()
    if set(arguments.presets) - set(PRESETS) or not (arguments.presets or arguments.json):
        parser.error(f"name presets out of {', '.join(PRESETS)}, or saved figures with --json")
    if arguments.repeats < 1:
        parser.error("--repeats must be at least 1")
    rows: list[Row] = [] if arguments.presets else json.loads(arguments.json.read_text())
    context, failed = multiprocessing.get_context("forkserver"), []
    context.set_forkserver_preload(["torch"])  # imported once, with CUDA untouched
    for preset in arguments.presets:
        for engine in [arguments.only] if arguments.only else engines:
            try:
                with ProcessPoolExecutor(1, context) as child:
                    job = child.submit(engines[engine], preset, arguments.workload or USUAL, arguments.repeats)
                    rows += job.result()
            except Exception:  # the other figures are still worth having
                traceback.print_exc()
                failed.append(f"{engine} on {preset}")
            if arguments.json:
                arguments.json.write_text(json.dumps(rows, indent=1) + "\n")
    print_table(rows)
    if arguments.plot and rows:
        plot(rows, arguments.plot)
    if failed:
        raise SystemExit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
