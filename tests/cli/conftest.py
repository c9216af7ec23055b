import io
import sys

import pytest

from plait.cli.main import run


@pytest.fixture
def command(tiny, capsys, monkeypatch, tmp_path):
    """Runs `plait` in this process; gives its status, output and errors. The word MODEL is the tiny checkpoint."""
    model = ["--model-path", str(tiny().folder), "--dtype", "float32", "--max-total-tokens", "1024"]

    def call(*words, piped=b"", typed=None):
        (tmp_path / "input").write_bytes(piped)
        capsys.readouterr()
        with (tmp_path / "input").open() as pipe:
            monkeypatch.setattr(sys, "stdin", pipe if typed is None else Keyboard(typed))
            status = run([part for word in words for part in (model if word == "MODEL" else [str(word)])])
        return status, *capsys.readouterr()

    return call


class Keyboard(io.StringIO):
    def isatty(self):
        return True
