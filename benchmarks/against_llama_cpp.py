"""`plait serve` beside `llama-server` on a CPU: the same threads and one HTTP client, interleaved round by round.

    python benchmarks/against_llama_cpp.py --peer A/llama-server B/llama-server --gguf FOLDER --json speed.json
    python benchmarks/against_llama_cpp.py --peer A/llama-server --gguf FOLDER --winners speed.json
    python benchmarks/against_llama_cpp.py --formats int8 --workloads one

The first finds the peer's fastest build and flags for each cell in short trials, and the second reuses that choice.
The third times plait alone. FOLDER holds files named like SmolLM2-135M-Instruct-Q8_0.gguf.
"""

import argparse
import asyncio
import json
import os
import platform
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, aclosing, contextmanager, suppress
from dataclasses import dataclass, replace
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import psutil

from plait.bench.client import Client, Completion, Target, TimedOut

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"]
FORMATS = {"bf16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
# The peer's default sampler chain runs even when greedy, and it would copy each finished prompt's cache aside.
# --special gives every token a text, by which the client sees it come.
ALWAYS = "--samplers top_k --top-k 1 --cache-ram 0 --special --no-webui --offline --log-verbosity 1"


@dataclass(frozen=True)
class Load:
    streams: int
    prompt: int
    output: int
    primed: bool = False  # every request has the same prompt, so that only the first one computes it


# The load, its shorter form for trials and warming up, and the peer's flags to try in turn. A float32 cache,
# smaller batches and loading without mmap gained nothing, and a build with OpenMP ignores --poll.
WORKLOADS = {
    "prompt": (Load(1, 512, 1), Load(1, 512, 1), ["-fa on", "-fa off"]),
    "one": (Load(1, 32, 128), Load(1, 32, 24), ["-fa off", "-fa on"]),
    "sixteen": (Load(16, 32, 64), Load(16, 8, 10), ["-fa on", "-fa on -kvu", "-fa off -kvu"]),
    "long": (Load(1, 4096, 32, primed=True), Load(1, 1024, 12, primed=True), ["-fa off", "-fa on"]),
}


@dataclass(frozen=True)
class Server:
    port: int
    process: psutil.Process

    def cpu_seconds(self) -> float:
        return sum(sum(each.cpu_times()[:2]) for each in (self.process, *self.process.children(recursive=True)))


def ready(port: int) -> bool:
    with suppress(OSError):
        connection = HTTPConnection("127.0.0.1", port, timeout=5)
        connection.request("GET", "/health", headers={"Connection": "close"})
        with connection.getresponse() as response:
            return response.status == 200
    return False


@contextmanager
def serve(command: list[str], environment: dict[str, str]) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command, deadline = [*command, "--host", "127.0.0.1", "--port", str(port)], time.monotonic() + 600
    with TemporaryFile() as log, subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process:
        try:
            while not ready(port):
                if process.poll() is not None or time.monotonic() > deadline:
                    raise RuntimeError("The server did not start.")
                time.sleep(0.05)
            yield Server(port, psutil.Process(process.pid))
        except Exception:
            log.seek(0)
            print(*command, "\n" + log.read()[-2000:].decode(errors="replace"), file=sys.stderr)
            raise
        finally:
            process.terminate()
            with suppress(subprocess.TimeoutExpired):
                process.wait(10)
            process.kill()


def serve_plait(model: str, form: str, threads: int) -> AbstractContextManager[Server]:
    command = [sys.executable, "-m", "plait", "serve", model, "--device", "cpu", "--log-level", "warning"]
    command += ["--dtype", "bfloat16"] if form == "bf16" else ["--quantization", form]
    return serve(command, {**os.environ, "OMP_NUM_THREADS": str(threads)})


def serve_peer(binary: str, flags: str, file: Path, load: Load, threads: int) -> AbstractContextManager[Server]:
    room = load.streams * 256 * ((load.prompt + load.output) // 256 + 1)
    sizes = f"--threads {threads} --parallel {load.streams} --ctx-size {room} --threads-http {load.streams + 2}"
    # OpenMP settings that suit plait could slow the peer.
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("OMP_", "GOMP_"))}
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(threads))
    return serve([binary, "--model", str(file), *f"{sizes} {ALWAYS} {flags}".split()], environment)


async def complete(server: Server, load: Load, seed: str, timeout: float = 600) -> list[tuple[float, Completion]]:
    """Each stream, and when it was sent. Ids start past the special tokens and the bytes."""
    draw = random.Random(load.prompt if load.primed else f"{load} {seed}")
    prompts = [[draw.randrange(1000, 10_000) for _ in range(load.prompt)] for _ in range(load.streams)]
    fields = {"max_tokens": load.output, "temperature": 0, "ignore_eos": True}

    async def stream(prompt: list[int]) -> tuple[float, Completion]:
        return time.perf_counter(), await client.complete({"prompt": prompt, **fields})

    async with aclosing(Client(Target(f"http://127.0.0.1:{server.port}", timeout=timeout))) as client:
        return await asyncio.gather(*map(stream, prompts))


def measure(server: Server, load: Load, seed: str, timeout: float = 600) -> float:
    """Tokens a second. Decoding counts only while every stream is past its prompt and none has ended."""
    streams = asyncio.run(complete(server, load, seed, timeout))
    for _, reply in streams:
        assert (reply.prompt_tokens, reply.output_tokens) == (load.prompt, load.output), reply
        assert load.primed or (reply.cached_tokens or 0) <= 1, "a prompt came from the cache"  # one may by chance
    if load.output == 1:
        return load.prompt / streams[0][1].seconds
    arrivals = [[(sent + seconds, count) for seconds, count in reply.chunks] for sent, reply in streams]
    start, end = max(chunks[0][0] for chunks in arrivals), min(chunks[-1][0] for chunks in arrivals)
    spans = [[(when, count) for when, count in chunks if start <= when <= end] for chunks in arrivals]
    assert all(span and span[-1][0] > span[0][0] for span in spans), "the streams did not run side by side"
    return sum(sum(count for _, count in span[1:]) / (span[-1][0] - span[0][0]) for span in spans)


def fastest(binaries: list[str], choices: list[str], file: Path, load: Load, threads: int) -> tuple[str, str]:
    """Noise only slows a sample, so a setting's better one counts. A build that is far behind is tried no more."""
    if len(binaries) == len(choices) == 1:
        return binaries[0], choices[0]
    rates: dict[tuple[str, str], float] = {}
    patience = 600.0  # some builds decode ten times slower than others, and would take most of the run
    for flags in choices:
        for binary in binaries:
            rate = 0.0
            with serve_peer(binary, flags, file, load, threads) as server, suppress(TimedOut):
                started = time.perf_counter()
                rate = measure(server, load, "trial", patience)
                patience = min(patience, 2 * (time.perf_counter() - started))
                rate = max(rate, measure(server, load, "second trial"))
            rates[binary, flags] = rate
            print(f"  trial of {binary} {flags}: {round(rate, 1) or 'too slow'}", file=sys.stderr)
        leader = max(rates[binary, flags] for binary in binaries)
        binaries = [binary for binary in binaries if rates[binary, flags] >= 0.5 * leader]
    return max(rates, key=rates.__getitem__)


def interleave(servers: dict[str, Server], load: Load, short: Load, rounds: int) -> dict[str, list[float]]:
    rates: dict[str, list[float]] = {name: [] for name in servers}
    for server in servers.values():
        asyncio.run(complete(server, replace(load, output=short.output), "warm-up"))
    for turn in range(rounds):
        for name in list(servers)[:: -1 if turn % 2 else 1]:
            time.sleep(0.2)  # the threads of the last one spin for a while
            idle = [server for other, server in servers.items() if other != name]
            before, started = sum(map(Server.cpu_seconds, idle)), time.perf_counter()
            rates[name].append(measure(servers[name], load, str(turn)))
            if (used := sum(map(Server.cpu_seconds, idle)) - before) > 0.02 * (1 + time.perf_counter() - started):
                print(f"Warning: the idle server took {used:.2f} s of CPU while {name} was timed.", file=sys.stderr)
    return rates


def run_cells(model: str, form: str, given: argparse.Namespace, winners: dict[Any, Any]) -> Iterator[dict[str, Any]]:
    with serve_plait(model, form, given.threads) as plait:
        for name in given.workloads:
            (load, short, choices), cell = WORKLOADS[name], [Path(model).name, form, name]
            print(*cell, file=sys.stderr)
            with ExitStack() as stack:
                servers, setting = {"plait": plait}, None
                if given.peer:
                    file, choices = gguf_file(given.gguf, model, form), given.flags or choices
                    setting = winners.get(tuple(cell)) or fastest(given.peer, choices, file, short, given.threads)
                    servers["llama.cpp"] = stack.enter_context(serve_peer(*setting, file, load, given.threads))
                yield {"cell": cell, "setting": setting, "rates": interleave(servers, load, short, given.rounds)}


def gguf_file(folder: Path, model: str, form: str) -> Path:
    return folder / f"{Path(model).name}-{FORMATS[form]}.gguf"


def cpu_name() -> str:
    """With its widest instructions, since a virtual machine's name says little."""
    text = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
    name = found[1] if (found := re.search(r"model name\s*: (.*)", text)) else platform.machine()
    flags = [flag for flag in ("avx2", "avx512f", "avx512_vnni", "avx512_bf16", "amx_tile") if flag in text.split()]
    return f"{name} ({', '.join(flags)})" if flags else name


def version(binary: str) -> str:
    output = subprocess.check_output([binary, "--version"], stderr=subprocess.STDOUT, text=True)
    return found[1] if (found := re.search(r"version: (.*)", output)) else "unknown"


def print_table(report: dict[str, Any]) -> None:
    builds = list(report["builds"])
    print(f"{report['cpu']}, {report['threads']} threads. Tokens/s, the median of {report['rounds']} rounds.\n")
    print("| model | format | workload | plait | llama.cpp | ratio | its build and flags |")
    print("|---|---|---|--:|--:|--:|---|")
    for row in report["rows"]:
        ours, *theirs = map(statistics.median, row["rates"].values())
        peer = ["-"] * 3
        if theirs:
            binary, flags = row["setting"]
            peer = [f"{theirs[0]:,.1f}", f"{ours / theirs[0]:.2f}", f"{builds.index(binary) + 1}, `{flags}`"]
        print("|", " | ".join([*row["cell"], f"{ours:,.1f}", *peer]), "|")
    for number, binary in enumerate(builds, 1):
        print(f"\nBuild {number} is `{binary}`, version {report['builds'][binary]}, always with `{ALWAYS}`.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--peer", nargs="+", default=[], metavar="BINARY", help="llama-server builds, likeliest first")
    parser.add_argument("--gguf", type=Path, default=Path(), metavar="FOLDER")
    parser.add_argument("--flags", action="append", help="a setting to try in place of the usual: --flags='-fa on'")
    parser.add_argument("--winners", type=Path, help="an earlier run's --json, whose settings need no trial")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=list(FORMATS))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--json", type=Path)
    given = parser.parse_args()
    pairs = [(model, form) for model in given.models for form in dict.fromkeys(given.formats)]
    if min(given.threads, given.rounds) < 1 or len(set(given.workloads)) < len(given.workloads):
        parser.error("--threads and --rounds must be at least 1, and a workload may be named only once")
    if missing := [str(file) for pair in pairs if given.peer and not (file := gguf_file(given.gguf, *pair)).exists()]:
        parser.error(f"--gguf lacks {', '.join(missing)}")
    earlier = json.loads(given.winners.read_text())["rows"] if given.winners else []
    winners = {tuple(row["cell"]): row["setting"] for row in earlier if row["setting"]}
    winners = {cell: setting for cell, setting in winners.items() if setting[0] in given.peer and not given.flags}
    report = {"cpu": cpu_name(), "threads": given.threads, "rounds": given.rounds, "rows": []}
    report["builds"] = {binary: version(binary) for binary in given.peer}
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the servers are stopped then too
    try:
        for pair in pairs:
            report["rows"] += run_cells(*pair, given, winners)
    finally:  # the cells that finished are still worth having
        print_table(report)
        if given.json and report["rows"]:
            given.json.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
