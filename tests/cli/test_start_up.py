"""What a real `plait serve` prints as it starts."""

import re
import subprocess
import sys

import pytest


@pytest.mark.parametrize("level", ["info", "warning"])
def test_progress_and_then_a_summary_that_ends_with_the_url(tiny, level):
    line = f"""--port 0 --device cpu --dtype float --skip-tokenizer-init --max-total-tokens 2K --max-num-seqs 3
        --max-model-len 512 --served-model-name one two --api-key hunter2 --page-size 1 --log-level {level}"""
    command = [sys.executable, "-m", "plait", "serve", str(tiny().folder), *line.split()]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as server:
        summary = ""
        try:
            while "http://" not in summary and (text := server.stdout.readline()):
                summary += text
        finally:
            server.terminate()
        rest, log = server.communicate()
    assert (server.returncode, rest) == (0, ""), log
    assert f"{tiny().folder}, float32 on cpu" in summary
    assert re.search(r"[\d.]+ [KM]iB weights \+ .* working space \+ [\d.]+ [KM]iB cache", summary)
    assert "2,048 tokens" in summary and "3 at once, of up to 512 tokens" in summary
    assert re.search(r"one, two at http://127\.0\.0\.1:[1-9]\d* \(needs an API key\)\n$", summary)
    assert log.count("--page-size") == 1 and log.count("of weights from") == (level == "info")
    assert "hunter2" not in summary + log and "\r" not in log
