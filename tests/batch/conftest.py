import gc

import pytest

from plait.batch import worker
from plait.cli.main import run
from plait.engine.link import ThreadLink
from tests.batch.jobs import model_flags


@pytest.fixture
def in_a_thread(tiny, monkeypatch):
    """Spares each engine torch's import, and the collection at its end a walk through transformers."""
    monkeypatch.setattr(worker, "ProcessLink", lambda _: ThreadLink())
    tiny()
    gc.freeze()


@pytest.fixture
def batch(tiny, capsys, in_a_thread):
    """Runs `plait batch` in this process; gives its status and all that it printed."""

    def call(*words):
        capsys.readouterr()
        status = run(["batch", *model_flags(tiny().folder), *map(str, words)])
        return status, "".join(capsys.readouterr())

    return call
