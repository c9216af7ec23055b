"""Choosing, compiling and keeping the CPU's kernels."""

import os
import platform
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from pathlib import Path

import pytest
import torch

import plait
from plait.ops import ops_for
from plait.ops.cpu import build, cpu_ops
from plait.ops.reference import REFERENCE
from tests.support.checkpoints import greedy, random_ids
from tests.support.cores import OpenEngine
from tests.support.kernels import GPU

pytestmark = pytest.mark.only("reference")
CPU = torch.device("cpu")


@pytest.fixture
def compilations(tmp_path, monkeypatch):
    """Counts them, with an empty cache and a source that compiles at once."""
    (sources := tmp_path / "sources").mkdir()
    (sources / "one.c").write_text("int answer(void) { return 42; }")
    (compiler := tmp_path / "my cc").write_text(f'#!/bin/sh\necho "$*" >> {tmp_path}/calls\nsleep 0.1\nexec cc "$@"')
    compiler.chmod(0o700)
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setenv("CC", f"'{compiler}'")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: (tmp_path / "calls").read_text().count("-shared")


def test_processes_that_start_at_once_compile_once(compilations, tmp_path):
    script = (
        "import pathlib, runpy, sys; own = runpy.run_path(sys.argv[1])['load_library'];"
        "own.__globals__['SOURCES'] = pathlib.Path(sys.argv[2]); print(own('portable').answer())"
    )
    command = [sys.executable, "-c", script, build.__file__, build.SOURCES]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(subprocess.check_output, [command] * 4)) == [b"42\n"] * 4
    assert compilations() == 1 and len(list((tmp_path / "cache" / "plait").iterdir())) == 2  # with the lock


def test_a_changed_source_or_a_damaged_library_is_compiled_again(compilations, tmp_path):
    assert build.load_library("portable").answer() == 42
    [library] = (tmp_path / "cache" / "plait").glob("*.so")
    half = library.read_bytes()[:4000]
    library.unlink(), library.write_bytes(half)
    assert build.load_library("portable").answer() == 42 and compilations() == 2
    (build.SOURCES / "one.c").write_text("int answer(void) { return 43; }")
    assert build.load_library("portable").answer() == 43 and compilations() == 3


def test_a_library_in_a_cache_that_cannot_be_written_is_used(compilations, tmp_path):
    build.load_library("portable")
    (lock := tmp_path / "cache" / "plait" / "lock").unlink()
    lock.mkdir()
    assert build.load_library("portable").answer() == 42 and compilations() == 1


def test_the_users_flags_cannot_change_the_rounding(compilations, monkeypatch):
    monkeypatch.setenv("CFLAGS", "-ffast-math")
    (build.SOURCES / "one.c").write_text("int answer(int x) { return 10 * (x / 4.f + 12582912.f - 12582912.f); }")
    assert build.load_library("portable").answer(9) == 20


def test_tiles_that_the_compiler_lacks_give_way_to_the_next(monkeypatch):
    monkeypatch.setitem(build._TILES, "novel", (("no_such_instruction",), "avx2.h", 8))
    assert cpu_ops("novel", "portable").name == "cpu"


def test_a_cache_that_cannot_be_written_is_not_needed(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file")
    assert build.load_library("portable").answer() == 42


@pytest.mark.parametrize(
    ("compiler", "cause"),
    [("no-such-cc", "no C compiler named 'no-such-cc'"), ("cc --no-such-flag", "no-such-flag"), ("'", "CC or CFLAGS")],
)
def test_without_a_working_compiler_it_says_so_once_and_serves(tiny, tmp_path, monkeypatch, caplog, compiler, cause):
    monkeypatch.setenv("CC", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("plait.ops.cpu.cpu_ops", cache(cpu_ops.__wrapped__))
    engine, prompt = OpenEngine(tiny().folder, device="cpu"), random_ids(9)
    tiny().assert_greedy(prompt, engine.generate(prompt, greedy(4)))
    assert engine.runner.ops is ops_for(CPU) is REFERENCE
    [warning] = [message for message in caplog.messages if "PyTorch's ops" in message]
    assert cause in warning


def test_the_variable_forces_each_kind_and_refuses_others(monkeypatch):
    for tiles in (*build.runnable_tiles(), "reference"):
        monkeypatch.setenv("PLAIT_CPU_KERNELS", tiles)
        assert ops_for(CPU) is (REFERENCE if tiles == "reference" else cpu_ops(tiles))
    monkeypatch.setattr(build, "runnable_tiles", lambda: ["avx2", "portable"])
    for value, message in (("avx512", "this CPU cannot run; use avx2 or portable"), ("neon", "Unknown value of PLAIT")):
        monkeypatch.setenv("PLAIT_CPU_KERNELS", value)
        with pytest.raises(plait.ConfigError, match=message):
            ops_for(CPU)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86")
@pytest.mark.parametrize("tiles", [tiles for tiles in build._TILES if tiles not in build.runnable_tiles()])
def test_the_tiles_that_this_cpu_cannot_run_still_compile_without_warnings(tiles):
    subprocess.run([*build._command(tiles), "-Werror", "-S", "-o", os.devnull, build.SOURCES / "linear.c"], check=True)


@pytest.mark.skipif(GPU or sys.platform != "linux" or not shutil.which("gcc"), reason="runs GCC's build on the CPU")
def test_the_kernel_tests_are_clean_under_address_sanitizer():
    """With the best tiles that this CPU has, and several threads."""
    runtime = subprocess.check_output(["gcc", "-print-file-name=libasan.so"], text=True).strip()
    libraries = f"{runtime} {subprocess.check_output(['gcc', '-print-file-name=libstdc++.so.6'], text=True).strip()}"
    env = {name: value for name, value in os.environ.items() if not name.startswith("PYTEST")}
    flags = "-O1 -fsanitize=address --param=asan-instrumentation-with-call-threshold=0"  # inlined checks compile slowly
    env |= {"CC": "gcc", "CFLAGS": flags, "OMP_NUM_THREADS": "2", "GOMP_SPINCOUNT": "0"}
    env |= {"PLAIT_CPU_KERNELS": (tiles := build.runnable_tiles()[0])}
    compiling = [sys.executable, "-c", f"import runpy; runpy.run_path({build.__file__!r})['load_library']({tiles!r})"]
    subprocess.run(compiling, env=env, capture_output=True)  # it cannot load the result, but need not run preloaded
    env |= {"LD_PRELOAD": libraries, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [sys.executable, "-m", "pytest", "-xqs", "-k", f"{tiles}- or {tiles}]", Path(__file__).parent]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0 and " passed" in done.stdout, done.stdout[-3000:] + done.stderr[-5000:]
