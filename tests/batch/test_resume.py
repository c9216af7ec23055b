"""However a job ends, running it again gives every row once; and it harms no file that is not its own."""

import resource
import signal
import subprocess
import sys
import threading

import psutil
import pytest

from plait.batch import worker
from plait.batch.output import Output, open_output
from plait.batch.rows import Source
from plait.engine.core import Core
from tests.batch.jobs import GREEDY, chats, model_flags, replies, write_lines
from tests.server.harness import eventually, has_ended

PROMPTS = [f"prompt {number}" for number in range(250)]


@pytest.fixture
def paths(tmp_path):
    return write_lines(tmp_path / "in", PROMPTS[:40]), tmp_path / "out"


def assert_resumes(batch, engine, paths, rows, *flags, tokens=6):
    before = paths[1].read_bytes()
    kept = before[: before.rfind(b"\n") + 1]
    assert 0 < (done := kept.count(b"\n")) < rows
    status, said = batch(*paths, *GREEDY, *flags)
    assert status == 0 and f"{done} of {rows} rows were written before" in said
    assert paths[1].read_bytes().startswith(kept)  # a line made again would have another id in its body
    assert replies(paths[1]) == [(str(n), text) for n, text in enumerate(chats(engine, PROMPTS[:rows], tokens), 1)]


def test_after_sigkill_and_never_beside_another_job(batch, engine, tiny, paths):
    write_lines(paths[0], PROMPTS)
    words = [*paths, *GREEDY, *model_flags(tiny().folder), "--max-running-requests", 1]
    with subprocess.Popen([sys.executable, "-m", "plait", "batch", *map(str, words)]) as job:
        try:
            eventually(lambda: job.poll() is not None or (paths[1].exists() and b"\n" in paths[1].read_bytes()))
            job.send_signal(signal.SIGSTOP)
            children = psutil.Process(job.pid).children()
            status, said = batch(*paths, *GREEDY)
        finally:
            job.kill()
    assert job.returncode == -signal.SIGKILL and status == 1 and "Another job is writing" in said
    assert children and eventually(lambda: all(map(has_ended, children)))
    assert_resumes(batch, engine, paths, len(PROMPTS))


def test_after_a_write_cut_at_any_byte(batch, tiny, paths):
    write_lines(paths[0], [5, "é"])
    assert batch(*paths, "--max-tokens", 2)[0] == 0
    first, second = paths[1].read_bytes().splitlines(keepends=True)
    cuts = [(b"", first[:end]) for end in range(len(first))] + [(first, second[:end]) for end in range(len(second))]
    for whole, part in [*cuts, (first, bytes(500)), (first, second[:9] + bytes(500))]:
        paths[1].write_bytes(whole + part)
        with open_output(paths[1]) as output:
            output.resume(iter(Source(paths[0], str(tiny().folder), {"max_tokens": 2})))
        assert paths[1].read_bytes() == whole and output.rows == output.failed == bool(whole)


def test_after_a_full_disk(batch, engine, paths, monkeypatch):
    write, limits = Output.write, resource.getrlimit(resource.RLIMIT_FSIZE)

    def cramped(output, line):
        resource.setrlimit(resource.RLIMIT_FSIZE, (5000, limits[1]))
        try:
            write(output, line)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)

    with monkeypatch.context() as patch:
        patch.setattr(Output, "write", cramped)
        status, said = batch(*paths, *GREEDY)
    assert status == 1 and "File too large" in said and "again to resume" in said
    assert paths[1].stat().st_size == 5000
    assert_resumes(batch, engine, paths, 40)


def test_after_the_engine_fails(batch, engine, paths, monkeypatch):
    step, others = Core.step, threading.enumerate()

    def failing(core):
        if threading.current_thread() not in others and paths[1].stat().st_size:
            raise RuntimeError("out of memory")
        return step(core)

    with monkeypatch.context() as patch:
        patch.setattr(Core, "step", failing)
        status, said = batch(*paths, *GREEDY, "--max-running-requests", 1)
    assert status == 1 and "out of memory" in said and "again to resume" in said
    assert_resumes(batch, engine, paths, 40)


def test_a_finished_job_loads_no_model_and_a_longer_input_goes_on(batch, engine, paths, monkeypatch):
    assert batch(*paths, *GREEDY)[0] == 0
    with monkeypatch.context() as patch:
        patch.delattr(worker, "start_engine")
        assert batch(*paths, *GREEDY) == (0, "40 rows answered, 0 failed.\n40 of 40 rows were written before.\n")
    write_lines(paths[0], PROMPTS[:45])
    assert_resumes(batch, engine, paths, 45)


def test_the_output_of_another_job_is_refused(batch, paths, tmp_path):
    assert batch(*paths, *GREEDY)[0] == 0
    before = paths[1].read_bytes()
    edited, shorter = write_lines(tmp_path / "a", [*PROMPTS[:9], "x"]), write_lines(tmp_path / "b", PROMPTS[:5])
    for source, flags, line in (
        (edited, [], 10),
        (shorter, [], 6),
        (paths[0], ["--max-tokens", 7], 1),
        (paths[0], ["--model", "another"], 1),
    ):
        status, said = batch(source, paths[1], *GREEDY, *flags)
        assert status == 1 and f"its line {line} does not answer" in said and paths[1].read_bytes() == before
    paths[1].write_bytes(damaged := before.replace(b'"custom_id":"3"', b"\0\0"))
    status, said = batch(*paths, *GREEDY)
    assert status == 1 and "Line 3 of" in said and paths[1].read_bytes() == damaged


@pytest.mark.parametrize("data", [b"notes", b"\n", b'{"id":"batch_req_abc"}\n', b"\0" * 99, None])
def test_an_unrelated_file_is_left_alone(batch, paths, data):
    if data is None:
        paths[1].symlink_to(paths[0])
    else:
        paths[1].write_bytes(data)
    before = paths[1].read_bytes()
    status, said = batch(*paths)
    assert status == 1 and "another file" in said and paths[1].read_bytes() == before
