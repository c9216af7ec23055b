"""How soon a new process gives its first token, and how fast weights load.

    python benchmarks/start_up.py write /tmp/model --preset qwen3-0.6b
    python benchmarks/start_up.py first-token /tmp/model
    python benchmarks/start_up.py weights /tmp/model

Weights are random, and so are the merges of a tokenizer of the model's vocabulary size. torch is imported only where
it is needed, since importing it is a part of what is measured.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from tempfile import TemporaryDirectory
from types import FrameType
from typing import Any

SHARD_BYTES = 4 << 30
LIBRARIES = ("torch._dynamo", "triton", "torch", "transformers")  # the first counts, where one imports another
TEMPLATE = "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"


def write(folder: Path, preset: str) -> None:
    import torch
    from safetensors.torch import save_file

    from plait.bench.run import preset_folder
    from plait.checkpoint.loader import survey_model

    folder.mkdir(parents=True)
    with preset_folder(preset) as given:
        config = json.loads(Path(given, "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16", "transformers_version": "5.0.0"}))
    write_tokenizer(folder, config["vocab_size"])
    device, shards = "cuda" if torch.cuda.is_available() else "cpu", [{}]
    for name, weight in survey_model(blueprint_of(folder).target.spec)[0].weights.items():
        if sum(tensor.nbytes for tensor in shards[-1].values()) > SHARD_BYTES:
            shards.append({})
        tensor = shards[-1][name] = torch.empty(weight.shape, dtype=torch.bfloat16, device=device)
        tensor.normal_(0, weight.deviation) if weight.neutral is None else tensor.fill_(weight.neutral)
    with ThreadPoolExecutor() as pool:
        list(pool.map(save_file, shards, (folder / f"model-{index}.safetensors" for index in range(len(shards)))))


def write_tokenizer(folder: Path, size: int) -> None:
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    draw, special = random.Random(0), ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
    pieces, merges = sorted(pre_tokenizers.ByteLevel.alphabet()), {}
    while len(pieces) < size - len(special):
        pair = draw.choice(pieces), draw.choice(pieces[:94])
        if (piece := "".join(pair)) not in merges:
            pieces.append(piece)
            merges[piece] = pair
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, list(merges.values())))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(False), decoders.ByteLevel()
    tokenizer.add_special_tokens(special)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": special[-1], "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def blueprint_of(folder: Path) -> Any:
    from plait.config.blueprint import draw_up
    from plait.config.engine import EngineConfig

    return draw_up(EngineConfig.parse({"model_path": folder}))


def first_token(folder: Path, warm: int) -> None:
    with TemporaryDirectory() as cache:
        for name in ["empty"] + ["warm"] * warm:
            print(f"Triton's cache {name}:", flush=True)
            command = [sys.executable, __file__, "start", str(folder), f"--began={time.time()}"]
            subprocess.run(command, env=os.environ | {"TRITON_CACHE_DIR": cache}, check=True)
            print(f"  {len(list(Path(cache).glob('*/*.cubin')))} kernels in the cache", flush=True)


def start(folder: Path, began: float) -> None:
    """Phases are found by looking at the threads' stacks. One that waits for the interpreter's lock counts too."""
    phases: dict[tuple[str, str], list[float]] = {}

    def watch() -> None:
        now = time.time()
        while True:
            time.sleep(0.02)
            before, now, frames = now, time.time(), sys._current_frames()
            for thread in threading.enumerate():
                if "_" not in thread.name and (phase := phase_of(frames.get(thread.ident))):  # not a pool's
                    phases.setdefault((thread.name, phase), [before - began, 0])[1] += now - before

    threading.Thread(target=watch, daemon=True).start()
    import plait

    engine = plait.Engine(folder)
    ready = time.time() - began
    engine.generate("The capital of France is", {"max_new_tokens": 1})
    print(f"  ready after {ready:.2f} s, first token after {time.time() - began:.2f} s")
    for (thread, phase), (first, seconds) in list(phases.items()):
        if seconds >= 0.05:
            print(f"  {seconds:6.2f} s from {first:5.2f}  {thread:<14}{phase}", flush=True)
    os._exit(0)


def phase_of(frame: FrameType | None) -> str | None:
    """The slow library that is being imported, or else the innermost line of plait above the model."""
    stack = []
    while frame:
        stack.append((frame.f_globals.get("__name__", ""), frame.f_code.co_name, frame.f_lineno))
        frame = frame.f_back
    for library in LIBRARIES:
        if any(name == "<module>" and f"{module}.".startswith(f"{library}.") for module, name, _ in stack):
            return f"import {library}"
    for module, name, line in stack:
        if name == "<module>" and module.startswith("plait"):
            return "import plait"
        if module.startswith("plait.") and module.split(".")[1] not in ("ops", "layers", "models") and name[0] != "<":
            return f"{module[6:]}.{name}" + (f":{line}" if name in ("__init__", "dry_run", "result") else "")
    return None


def weights(folder: Path) -> None:
    """Plain reads have as many threads as loading, and buffers that are ready. Only the first load pins its own."""
    import psutil
    import torch

    from plait.checkpoint.loader import NativeLoader
    from plait.checkpoint.reader import PIECE_BYTES, THREADS
    from plait.layers.kit import Kit
    from plait.ops import ops_for
    from plait.runner.device import choose_device
    from plait.state.ranks import ALONE

    blueprint, device, process = blueprint_of(folder), choose_device("auto"), psutil.Process()
    part, ops = blueprint.target, ops_for(device)
    files = [os.open(path, os.O_RDONLY) for path in folder.glob("*.safetensors")]
    loader = NativeLoader(part, blueprint.memory, ALONE, False, device.type == "cuda")
    size = sum(os.fstat(file).st_size for file in files)
    buffers: SimpleQueue[bytearray] = SimpleQueue()
    for _ in range(THREADS):
        buffers.put(bytearray(PIECE_BYTES))

    def read_piece(file: int, offset: int) -> None:
        os.preadv(file, [buffer := buffers.get()], offset)
        buffers.put(buffer)

    def read() -> None:
        pieces = [(file, offset) for file in files for offset in range(0, os.fstat(file).st_size, PIECE_BYTES)]
        with ThreadPoolExecutor(THREADS) as pool:
            list(pool.map(read_piece, *zip(*pieces, strict=True)))

    def load() -> None:
        loader.build(Kit(part.spec, blueprint.memory, loader.open(device), ops, ALONE, device))
        torch.ones(1, device=device).item()

    def rate(job: Callable[[], None], cached: bool) -> float:
        for file in () if cached else files:
            os.fsync(file)
            os.posix_fadvise(file, 0, 0, os.POSIX_FADV_DONTNEED)
        torch.cuda.empty_cache()
        started = time.perf_counter()
        job()
        return size / (time.perf_counter() - started) / 1e9

    def watch() -> None:
        while True:
            held.append(process.memory_info().rss)
            time.sleep(0.05)

    torch.ones(1, device=device).item()
    held = [process.memory_info().rss]
    threading.Thread(target=watch, daemon=True).start()
    read()
    for cached in (True, True, False):
        plain, loaded = rate(read, cached), rate(load, cached)
        rates = f"{THREADS} threads read {plain:.2f} GB/s, loading {loaded:.2f} GB/s, {loaded / plain:.0%}"
        print(f"{size / 1e9:.1f} GB {'cached' if cached else 'uncached'}: {rates}", flush=True)
    print(f"Host memory: {held[0] / 1e9:.2f} GB before, {max(held) / 1e9:.2f} GB at most")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(required=True)
    options = {write: {"preset": "qwen3-0.6b"}, first_token: {"warm": 2}, start: {"began": time.time()}, weights: {}}
    for job, defaults in options.items():
        command = commands.add_parser(job.__name__.replace("_", "-"))
        command.set_defaults(job=job)
        command.add_argument("folder", type=Path)
        for name, default in defaults.items():
            command.add_argument(f"--{name}", type=type(default), default=default)
    arguments = vars(parser.parse_args())
    arguments.pop("job")(**arguments)


if __name__ == "__main__":
    main()
