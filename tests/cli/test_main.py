"""Help, and bad input to every command."""

import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import plait
from plait.cli.main import app

DOCS = Path(__file__).parents[2] / "docs"
COMMANDS = typer.main.get_command(app).commands


def assert_one_line(outcome, words, status=1):
    assert outcome[:2] == (status, "")
    assert re.fullmatch(r"error: [^\n\x1b]+\n", outcome[2]) and words in outcome[2]


def test_version_and_help(command):
    assert command("--version") == (0, f"plait {plait.__version__}\n", "")
    assert list(COMMANDS) == ["serve", "generate", "chat", "batch", "inspect", "bench"]
    for words in ([], ["--help"]):
        status, output, _ = command(*words)
        assert status == 0 and all(name in output for name in COMMANDS)


@pytest.mark.parametrize("name", COMMANDS)
def test_every_flag_has_help_and_is_in_the_manual(command, name):
    status, output, _ = command(name, "--help")
    assert status == 0 and "usage" in output.lower()
    manual = "".join((DOCS / f"{page}.md").read_text() for page in ("commands", "flags", "inspect", "batch"))
    for parameter in COMMANDS[name].params:
        assert parameter.help
        assert all(f"`{flag}" in manual for flag in parameter.opts if flag.startswith("--")), parameter.opts


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("sreve", "No such command"),
        ("generate MODEL --temprature 0 hi", "--temperature"),
        ("generate MODEL", "Missing argument"),
        ("serve MODEL --port", "--port"),
        ("bench MODEL --repeats 0", "--repeats"),
    ],
)
def test_a_wrong_command_line(command, line, words):
    assert_one_line(command(*line.split()), words, status=2)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        *[(line, "--model-path") for line in ("serve", "generate hi", "chat", "bench")],
        *[
            (f"{line} --model /no/such/folder", "no folder")
            for line in ("serve --port 0", "generate hi", "chat", "bench")
        ],
        ("generate --model \x1b[2J.gguf hi", "GGUF"),
        ("generate MODEL --dtype int3 hi", "dtype"),
        ("generate MODEL --temperature -1 hi", "temperature"),
        ("generate MODEL --max-tokens 5000 hi", "maximum context length"),
        ("generate MODEL --raw --system x hi", "--system"),
        ("generate MODEL --json-model-override-args { hi", "JSON"),
        ("generate MODEL \udcff", "Unicode"),
        ("serve MODEL other", "Two models"),
        ("serve MODEL --port 70000", "--port"),
        ("serve MODEL --host=", "--host"),
        ("serve MODEL --watchdog-timeout nan", "--watchdog-timeout"),
        ("bench MODEL --preset qwen3-0.6b", "either"),
        ("bench --preset qwen3-06b", "did you mean 'qwen3-0.6b'"),
        ("bench --preset qwen3-0.6b --load-format safetensors", "--load-format"),
        ("bench MODEL --workload decoding", "did you mean 'decode'"),
        ("bench MODEL --workload decode --workload prefill", "prefill workload needs 4097 tokens"),
    ],
)
def test_bad_input(command, line, words):
    handler = signal.getsignal(signal.SIGTERM)
    assert_one_line(command(*line.split()), words)
    assert signal.getsignal(signal.SIGTERM) == handler


@pytest.mark.parametrize("words", [["generate", "-"], ["chat"]])
def test_input_that_is_not_text(command, words):
    assert_one_line(command(*words, "MODEL", piped=b"caf\xe9\n"), "not UTF-8")


def test_a_port_that_is_taken(command):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert_one_line(command("serve", "MODEL", "--port", port), f"Cannot listen on 127.0.0.1:{port}")


@pytest.mark.parametrize("module", ["ray", "other"])
def test_after_ray_the_interpreter_is_not_torn_down_but_cleans_up(module):
    script = f"""
import atexit, os, sys
from plait.cli import main
class Last:
    def __del__(self, write=os.write):
        write(1, b"torn down")
def run(arguments):
    sys.modules[{module!r}] = Last()
    atexit.register(print, "cleaned")
    return 3
main.run = run
main.main()
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "cleaned\n" + "torn down" * (module != "ray"))
