"""The process that loads a tokenizer. These tests need an interpreter that has not imported transformers."""

import json
import shutil
import subprocess
import sys

from tokenizers import Tokenizer as Backend

from tests.support.checkpoints import BOS, byte_tokenizer

SCRIPT = """
import json, os, signal, sys, tempfile
import psutil
import plait
from plait.config.source import find_model
from plait.text.published import loading

try:
    with loading(find_model(sys.argv[1])) as published:
        [helper] = psutil.Process().children()
        helper.suspend()
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.5)
        published()
except KeyboardInterrupt:
    assert not helper.is_running() and not os.listdir(tempfile.gettempdir())

with plait.Engine(sys.argv[1], dtype="float32", device="cpu", max_total_tokens=64) as engine:
    engine.chat([{"role": "user", "content": "Hi"}], {"max_new_tokens": 1})
    assert "transformers" not in sys.modules and not psutil.Process().children()
    published = engine._frontend.intake.tokenizer.published
    print(json.dumps(vars(published) | {"backend": published.backend.to_str()}))

signal.signal(signal.SIGCHLD, signal.SIG_IGN)
try:
    plait.Engine(sys.argv[1], tokenizer_path=sys.argv[2], device="cpu", log_level="info")
except plait.ConfigError as error:
    print(error)
"""


def test_a_script_without_a_guard_gets_transformers_tokenizer_and_never_imports_it(tiny, tmp_path, monkeypatch):
    (script := tmp_path / "script.py").write_text(SCRIPT)
    (broken := shutil.copytree(tiny().folder, tmp_path / "broken") / "tokenizer.json").write_text("{}")
    (temporary := tmp_path / "temporary").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    run = subprocess.run([sys.executable, script, tiny().folder, broken.parent], capture_output=True, text=True)
    assert (run.returncode, run.stderr) == (0, "")  # so no weights were read for the broken one
    answer, refusal = run.stdout.splitlines()
    found, expected = json.loads(answer), tiny().tokenizer
    assert Backend.from_str(found.pop("backend")).to_str() == expected.backend_tokenizer.to_str()
    assert found == {name: getattr(expected, name) for name in found} | {"add_bos_token": False}
    assert str(broken.parent) in refusal and "settings.json" not in refusal


def test_a_setting_that_the_backends_json_leaves_out(load):
    assert load(byte_tokenizer()).encode("<s>") == [BOS]
    assert BOS not in load(byte_tokenizer(), split_special_tokens=True).encode("<s>")
